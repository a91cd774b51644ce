"""What a configuration has switched on, and how to switch each thing off."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ...core.deployment import Deployment
from ...core.errors import ConfigError
from ...core.frozen import thaw
from ...core.precision import DTYPES
from ...core.spec import LLMSpec, short_name
from ...formats.checkpoints import with_checkpoint
from ...formats.quant_config import read_quant_config
from ...report.redaction import redacted

_UNSET: Any = object()
# Their keys are separate features. Any other mapping is switched off whole.
_SECTIONS = ("kv_cache_config", "build_config", "moe_config", "extended_runtime_perf_knob_config")
_REUSE = ("kv_cache_config", "enable_block_reuse")
_ENGINE_GRAPHS = ("extended_runtime_perf_knob_config", "cuda_graph_mode")
Place = tuple[str, ...]


@dataclass(frozen=True)
class Feature:
    """`fields` of the spec and `options` hold the values that switch it off."""

    name: str
    fields: Mapping[str, Any] = field(default_factory=dict)
    options: Mapping[Place, Any] = field(default_factory=dict)


def with_only(spec: LLMSpec, features: Sequence[Feature], on: Collection[str]) -> LLMSpec:
    fields, options = dict[str, Any](), thaw(spec.options)
    for feature in (feature for feature in features if feature.name not in on):
        fields |= feature.fields
        for (*section, key), value in feature.options.items():
            holder = options
            if section:
                holder = options[section[0]] = options.get(section[0]) or {}
            holder[key] = value
            if value is _UNSET:
                del holder[key]
    if spec.backend == "transformers" and options.get(_REUSE[0]) == {_REUSE[1]: False}:
        del options[_REUSE[0]]
    return replace(spec, **fields, options=options)


def features_of(deployment: Deployment) -> tuple[list[Feature], list[str]]:
    """The features, and the names of those that the model's own files keep on.

    Those that a checkpoint's files keep on go off together with it.
    """
    spec = deployment.spec
    if spec.backend == "openai":
        return list(_of_server(spec)), []
    named = [*_of_spec(spec), *_of_engine(deployment)]
    features = [*named, *_others(spec, {place for f in named for place in f.options})]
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
    stored = "kv_cache_dtype" in feature.fields and read_quant_config(weights)
    if stored and stored.kv_cache_dtype:
        return True
    also: dict[str, Any] = {"ep": 1} if "tp" in feature.fields else {}
    with suppress(ConfigError):
        loaded = with_checkpoint(replace(deployment.spec, **feature.fields, **also), weights)
        return any(getattr(loaded, name) != value for name, value in feature.fields.items())
    return True


def _layout(spec: LLMSpec) -> Iterator[Feature]:
    for name in ("tp", "pp", "ep"):
        if getattr(spec, name) > 1:
            yield Feature(f"{name}={getattr(spec, name)}", {name: 1})


def _of_spec(spec: LLMSpec) -> Iterator[Feature]:
    if spec.quantization:
        yield Feature(f"{spec.quantization} quantisation", {"quantization": None})
    if spec.kv_cache_dtype not in (None, "auto", *DTYPES):
        yield Feature(f"{spec.kv_cache_dtype} KV cache", {"kv_cache_dtype": "auto"})
    yield from _layout(spec)
    if spec.max_batch_size != 1:
        yield Feature("batching", {"max_batch_size": 1})
    chunked = spec.options.get("enable_chunked_prefill")
    if chunked:
        # Without chunks, a long prompt needs a limit that is sized for it.
        yield Feature(
            "chunked prefill", {"max_num_tokens": None}, {("enable_chunked_prefill",): _UNSET}
        )
    for name in ("max_num_tokens", "max_input_len", "max_seq_len"):
        if getattr(spec, name) and not (chunked and name == "max_num_tokens"):
            yield Feature(f"{name}={getattr(spec, name)}", {name: None})
    if spec.warmup:
        yield Feature("warm-up", {"warmup": False})


def _of_engine(deployment: Deployment) -> Iterator[Feature]:
    """From 1.0 on, TensorRT-LLM has block reuse on unless told otherwise, and in the PyTorch flow
    also CUDA graphs, the overlap scheduler and the autotuner.
    """
    spec, options = deployment.spec, deployment.spec.options
    library = spec.backend == "tensorrt-llm"
    reuses = not deployment.shape.encoder_decoder if library else _REUSE[0] in options
    if _value(options, _REUSE, reuses):
        yield Feature("block reuse", options={_REUSE: False})
    if library and spec.flow == "pytorch":
        if options.get("cuda_graph_config", {}) is not None:
            yield Feature("CUDA graphs", options={("cuda_graph_config",): None})
        if not options.get("disable_overlap_scheduler"):
            yield Feature("the overlap scheduler", options={("disable_overlap_scheduler",): True})
        if options.get("enable_autotuner", True):
            yield Feature("the autotuner", options={("enable_autotuner",): False})
    elif library and _value(options, _ENGINE_GRAPHS, False):
        yield Feature("CUDA graphs", options={_ENGINE_GRAPHS: False})
    if options.get("speculative_config"):
        yield Feature("speculation", options={("speculative_config",): _UNSET})
    for key in ("attn_backend", "attention"):
        if options.get(key):
            yield Feature(redacted(f"{options[key]} attention"), options={(key,): _UNSET})


def _value(options: Mapping[str, Any], place: Place, default: Any) -> Any:
    return (options.get(place[0]) or {}).get(place[1], default)


def _others(spec: LLMSpec, taken: Collection[Place]) -> Iterator[Feature]:
    # Left out, these would switch on what the user has switched off.
    switches = [_REUSE, ("cuda_graph_config",), ("disable_overlap_scheduler",)]
    switches += [("enable_autotuner",)]
    for key, value in spec.options.items():
        inner = key in _SECTIONS and isinstance(value, Mapping)
        for place in [(key, name) for name in value] if inner else [(key,)]:
            if place not in (*taken, *switches):
                yield Feature(redacted(f"the option {'.'.join(place)}"), options={place: _UNSET})


def _of_server(spec: LLMSpec) -> Iterator[Feature]:
    """A row only declares what a server does, except where its command takes the value."""
    command = " ".join(spec.server)
    if spec.checkpoint and "{checkpoint}" in command:
        fields = {"checkpoint": None} | (
            {} if "{quantization}" in command else {"quantization": None}
        )
        yield Feature(f"the checkpoint {short_name(spec.checkpoint)}", fields)
    if "{kv_cache_dtype}" in command and spec.kv_cache_dtype not in (None, "auto", *DTYPES):
        yield Feature(f"{spec.kv_cache_dtype} KV cache", {"kv_cache_dtype": "auto"})
    yield from (f for f in _layout(spec) if all(f"{{{name}}}" in command for name in f.fields))
    if 1 not in (spec.options.get("concurrency"), spec.max_batch_size):
        yield Feature("batching", options={("concurrency",): 1})
