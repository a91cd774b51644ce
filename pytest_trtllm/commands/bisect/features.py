"""What a configuration has switched on, and how to switch each thing off."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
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


def with_only(spec: LLMSpec, features: Sequence[Feature], on: Collection[str]) -> LLMSpec:
    fields, options = dict[str, Any](), thaw(spec.options)
    for feature in (feature for feature in features if feature.name not in on):
        fields |= feature.fields
        for (*section, key), value in feature.options.items():
            holder = options
            if section:
                holder = options[section[0]] = options.get(section[0]) or {}
            holder[key] = value
            if value is UNSET:
                del holder[key]
    return Capabilities.of(replace(spec, **fields, options=options)).simplified()


def features_of(
    deployment: Deployment, info: EngineInfo | None = None
) -> tuple[list[Feature], list[str]]:
    """The features, and the names of those that the model's own files keep on.

    Those that a checkpoint's files keep on go off together with it. `info` adds the features that
    only the loaded engine knows of.
    """
    spec = deployment.spec
    backend = Capabilities.of(spec)
    own = [replace(f, name=redacted(f.name)) for f in backend.features(deployment)]
    for name, option in info.default_features.items() if info else ():
        own.append(Feature(name, options={tuple(option.split(".")): False}))
    if backend.is_server:
        return [*_of_command(spec), *own], []
    features = [*_of_spec(spec, {name for feature in own for name in feature.fields}), *own]
    fixed = [feature for feature in features if _is_fixed(feature, deployment)]
    features = [feature for feature in features if feature not in fixed]
    if not spec.checkpoint:
        return features, [feature.name for feature in fixed]
    fields = {name: value for feature in fixed for name, value in feature.fields.items()}
    name = f"the checkpoint {short_name(spec.checkpoint)}"
    name += f" (with its {', '.join(feature.name for feature in fixed)})" if fixed else ""
    return [Feature(name, {**fields, "checkpoint": None}), *features], []


def _is_fixed(feature: Feature, deployment: Deployment) -> bool:
    weights = Path(deployment.weights_dir)
    if not feature.fields or not weights.is_dir():
        return False
    if "kv_cache_dtype" in feature.fields and deployment.weights.kv_cache_dtype:
        return True
    also: dict[str, Any] = {"ep": 1} if "tp" in feature.fields else {}
    with suppress(ConfigError):
        loaded = with_checkpoint(replace(deployment.spec, **feature.fields, **also), weights)
        return any(getattr(loaded, name) != value for name, value in feature.fields.items())
    return True


def _cache_and_layout(spec: LLMSpec) -> Iterator[Feature]:
    if spec.kv_cache_dtype not in (None, "auto", *DTYPES):
        yield Feature(f"{spec.kv_cache_dtype} KV cache", {"kv_cache_dtype": "auto"})
    for name in ("tp", "pp", "ep"):
        if getattr(spec, name) > 1:
            yield Feature(f"{name}={getattr(spec, name)}", {name: 1})


def _of_spec(spec: LLMSpec, taken: Collection[str]) -> Iterator[Feature]:
    if spec.quantization:
        yield Feature(f"{spec.quantization} quantisation", {"quantization": None})
    yield from _cache_and_layout(spec)
    if spec.max_batch_size != 1:
        yield Feature("batching", {"max_batch_size": 1})
    for name in ("max_num_tokens", "max_input_len", "max_seq_len"):
        if getattr(spec, name) and name not in taken:
            yield Feature(f"{name}={getattr(spec, name)}", {name: None})
    if spec.warmup:
        yield Feature("warm-up", {"warmup": False})


def _of_command(spec: LLMSpec) -> Iterator[Feature]:
    """A row only declares what a server does, except where its command takes the value."""
    command = " ".join(spec.server)
    if spec.checkpoint and "{checkpoint}" in command:
        also = {} if "{quantization}" in command else {"quantization": None}
        yield Feature(f"the checkpoint {short_name(spec.checkpoint)}", {"checkpoint": None, **also})
    yield from (f for f in _cache_and_layout(spec) if all(f"{{{n}}}" in command for n in f.fields))
