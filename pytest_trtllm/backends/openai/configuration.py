"""Compares what a spec declares of a server with what the server reports of itself."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from ...core.deployment import Deployment
from ...core.precision import DTYPES, Precision, canonical_format_name

# Servers name the FP8 (E4M3) KV cache by its variant or its memory layout.
_CACHE_SYNONYMS = dict.fromkeys(("fp8_e4m3", "fp8_inc", "fp8_ds_mla"), "fp8")
# A lone 4 or 8 in a format's name, as in "w4a8", but not the 4 of "e4m3".
_BIT_WIDTH = re.compile(r"(?<![\dem])[48](?!\d)")


@dataclass(frozen=True)
class Reported:
    """A setting's value according to the server, and the route that gave it."""

    value: str | int | None
    route: str


# A server's settings, by the spec's name for each. One that the server does not report has no
# entry, while a `quantization` of None says that the weights are not quantised. `checkpoint` is the
# path or hub id that the server loaded.
ServerReport = Mapping[str, Reported]


def precision_of(deployment: Deployment, report: ServerReport) -> Precision:
    """Return the declared precision, with the dtype that the server reports in place of "auto"."""
    declared = deployment.declared_precision
    if deployment.spec.dtype == "auto" and "dtype" in report:
        dtype = canonical_format_name(str(report["dtype"].value))
        if dtype in DTYPES:
            cache = deployment.spec.kv_cache_dtype
            return replace(declared, dtype=dtype, kv_cache_dtype=None if cache == "auto" else cache)
    return declared


def assumptions(deployment: Deployment, report: ServerReport) -> list[str]:
    """Return a sentence on the dtype, if neither the user nor the server has said what it is."""
    if deployment.spec.dtype != "auto" or "dtype" in report:
        return []
    return [
        f"the server does not report its dtype, so the model's own, {deployment.dtype}, is "
        "assumed; if it runs another, declare that with --trtllm-dtype or the row's `dtype`"
    ]


def contradictions(deployment: Deployment, report: ServerReport) -> list[str]:
    """Return a sentence for each declared setting that the server's report contradicts."""
    spec = deployment.spec
    sentences = []
    for setting in _contradicted_settings(deployment, report):
        reported = report[setting]
        declared = getattr(spec, setting)
        declaration = f"{setting} {declared}" if declared else f"no {setting}"
        sentences.append(
            f"you declare {declaration}, but {reported.route} reports {reported.value or 'none'}"
        )
    return sentences


def _contradicted_settings(deployment: Deployment, report: ServerReport) -> Iterator[str]:
    """Yield the name of each field of the spec for which the server reports a conflicting value."""
    spec, precision = deployment.spec, precision_of(deployment, report)
    values = {setting: reported.value for setting, reported in report.items()}
    if "checkpoint" in values and _loaded_the_original(deployment, str(values["checkpoint"])):
        yield "checkpoint"
    if "dtype" in values and canonical_format_name(str(values["dtype"])) != precision.dtype:
        yield "dtype"
    if "quantization" in values and not _same_weights(spec.quantization, values["quantization"]):
        yield "quantization"
    cache = values.get("kv_cache_dtype")
    if cache and not _same_cache(deployment, precision.dtype, str(cache)):
        yield "kv_cache_dtype"
    for setting in ("tp", "pp", "ep"):
        if setting in values and values[setting] != getattr(spec, setting):
            yield setting


def _loaded_the_original(deployment: Deployment, loaded: str) -> bool:
    """Return whether the path that the server `loaded` is the model's, not the spec's checkpoint.

    Any other path proves nothing, as the server may have the checkpoint in another place.
    """
    spec = deployment.spec
    # Trainers replace the weights of a running server, which then still reports its first path.
    if not spec.checkpoint or spec.derived:
        return False
    is_model = any(_refers_to(loaded, path) for path in (spec.model, deployment.model_dir))
    is_checkpoint = any(
        _refers_to(loaded, path) for path in (spec.checkpoint, str(deployment.weights_dir))
    )
    return is_model and not is_checkpoint


def _refers_to(loaded: str, location: str) -> bool:
    """Return whether `location`, a folder or hub id, ends with the possibly relative `loaded`."""
    parts = PurePosixPath(loaded).parts
    return bool(parts) and PurePosixPath(location.partition("@")[0]).parts[-len(parts) :] == parts


def _same_weights(declared: str | None, reported: object) -> bool:
    """Return whether the declared and the reported quantisation can describe the same weights.

    Servers name a loader ("compressed-tensors", "modelopt") more often than a number format, so
    only two things are compared: whether the weights are quantised, and any bit width in the names.
    """
    declared_plain, reported_plain = declared in (None, *DTYPES), reported is None
    if declared_plain or reported_plain:
        return declared_plain == reported_plain
    declared_bits = set(_BIT_WIDTH.findall(str(declared)))
    reported_bits = set(_BIT_WIDTH.findall(str(reported)))
    return not declared_bits or not reported_bits or not declared_bits.isdisjoint(reported_bits)


def _same_cache(deployment: Deployment, dtype: str, reported: str) -> bool:
    """Return whether the reported KV cache format fits the declared one, by default `dtype`."""
    declared = deployment.cache_dtype or dtype
    if reported == "auto":
        # The engine then takes the checkpoint's KV cache format, if it has one, after the
        # reported settings were fixed.
        return declared in (dtype, deployment.weights.kv_cache_dtype)
    actual = canonical_format_name(reported)
    return _CACHE_SYNONYMS.get(actual, actual) == _CACHE_SYNONYMS.get(declared, declared)
