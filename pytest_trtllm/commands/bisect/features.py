"""Lists the features that a configuration has switched on, and switches chosen ones off."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...core.capabilities import UNSET, Capabilities, Feature
from ...core.deployment import Deployment
from ...core.errors import ConfigError
from ...core.frozen import thaw
from ...core.llm import EngineInfo
from ...core.precision import DTYPES
from ...core.spec import LLMSpec, short_name
from ...formats.checkpoints import with_checkpoint
from ...report.redaction import redacted

# Without its checkpoint, a row runs the original model, which is not derived from anything.
_NO_CHECKPOINT: dict[str, Any] = {"checkpoint": None, "derived": False}


def with_only(spec: LLMSpec, features: Sequence[Feature], enabled: Collection[str]) -> LLMSpec:
    """Return a copy of the spec with each of the features off unless its name is in `enabled`."""
    fields: dict[str, Any] = {}
    options = thaw(spec.options)
    for feature in features:
        if feature.name in enabled:
            continue
        fields |= feature.fields
        for (*section, key), value in feature.options.items():
            target = options
            if section:
                target = options.get(section[0]) or {}
                options[section[0]] = target
            if value is UNSET:
                target.pop(key, None)
            else:
                target[key] = value
    return Capabilities.of(replace(spec, **fields, options=options)).simplified()


def features_of(
    deployment: Deployment, info: EngineInfo | None = None
) -> tuple[list[Feature], list[str]]:
    """Return the features that can be switched off, and the names of those that cannot.

    A feature cannot be switched off if the model's own files keep it on. Those that a checkpoint's
    files keep on go off together with that checkpoint. `info` adds the features that only the
    loaded engine knows of.
    """
    spec = deployment.spec
    capabilities = Capabilities.of(spec)
    backend_features = [
        replace(feature, name=redacted(feature.name))
        for feature in capabilities.features(deployment)
    ]
    if info:
        for name, option in info.default_features.items():
            backend_features.append(Feature(name, options={tuple(option.split(".")): False}))
    if capabilities.is_server:
        return [*_server_command_features(spec), *backend_features], []

    backend_fields = {name for feature in backend_features for name in feature.fields}
    features = [*_spec_features(spec, backend_fields), *backend_features]
    fixed = [feature for feature in features if _is_fixed_by_files(feature, deployment)]
    fixed_names = [feature.name for feature in fixed]
    switchable = [feature for feature in features if feature not in fixed]
    if not spec.checkpoint:
        return switchable, fixed_names
    fixed_fields = {name: value for feature in fixed for name, value in feature.fields.items()}
    name = f"the checkpoint {short_name(spec.checkpoint)}"
    if fixed:
        name += f" (with its {', '.join(fixed_names)})"
    return [Feature(name, fixed_fields | _NO_CHECKPOINT), *switchable], []


def _is_fixed_by_files(feature: Feature, deployment: Deployment) -> bool:
    """Return whether the weights' own config would undo or refuse switching the feature off."""
    weights_dir = Path(deployment.weights_dir)
    if not feature.fields or not weights_dir.is_dir():
        return False
    if "kv_cache_dtype" in feature.fields and deployment.weights.kv_cache_dtype:
        return True
    # Expert parallelism needs tensor parallelism, so it goes off with it.
    dependent_fields: dict[str, Any] = {"ep": 1} if "tp" in feature.fields else {}
    try:
        switched_off = replace(deployment.spec, **feature.fields, **dependent_fields)
        as_loaded = with_checkpoint(switched_off, weights_dir)
    except ConfigError:
        return True
    return any(getattr(as_loaded, name) != value for name, value in feature.fields.items())


def _cache_and_parallel_features(spec: LLMSpec) -> Iterator[Feature]:
    """Yield a feature for a quantised KV cache and for each kind of parallelism in the spec."""
    if spec.kv_cache_dtype not in (None, "auto", *DTYPES):
        yield Feature(f"{spec.kv_cache_dtype} KV cache", {"kv_cache_dtype": "auto"})
    for name in ("tp", "pp", "ep"):
        if getattr(spec, name) > 1:
            yield Feature(f"{name}={getattr(spec, name)}", {name: 1})


def _spec_features(spec: LLMSpec, backend_fields: Collection[str]) -> Iterator[Feature]:
    """Yield the features that the spec's own fields switch on, whatever the backend.

    A length limit in `backend_fields` is left out, as a feature of the backend already covers it.
    """
    if spec.quantization:
        yield Feature(f"{spec.quantization} quantisation", {"quantization": None})
    yield from _cache_and_parallel_features(spec)
    if spec.max_batch_size != 1:
        yield Feature("batching", {"max_batch_size": 1})
    for name in ("max_num_tokens", "max_input_len", "max_seq_len"):
        if getattr(spec, name) and name not in backend_fields:
            yield Feature(f"{name}={getattr(spec, name)}", {name: None})
    if spec.warmup:
        yield Feature("warm-up", {"warmup": False})


def _server_command_features(spec: LLMSpec) -> Iterator[Feature]:
    """Yield the features of a server that its start command takes through placeholders like {tp}.

    The spec's other fields only declare what the server does, so changing them would do nothing.
    """
    command = " ".join(spec.server)
    if spec.checkpoint and "{checkpoint}" in command:
        fields = dict(_NO_CHECKPOINT)
        if "{quantization}" not in command:
            fields["quantization"] = None
        yield Feature(f"the checkpoint {short_name(spec.checkpoint)}", fields)
    for feature in _cache_and_parallel_features(spec):
        if all(f"{{{name}}}" in command for name in feature.fields):
            yield feature
