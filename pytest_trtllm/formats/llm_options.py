"""Converting TensorRT-LLM's `extra_llm_api_options`, in the style of any release, to that
of 1.0.
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..core import validation as check
from ..core.errors import ConfigError
from ..core.spec import LIMITS, LLMSpec

# Other names for a spec's fields, in a row or among the options.
SPELLINGS = {
    **dict.fromkeys(("tensor_parallel_size", "tensor_parallel", "tp_size"), "tp"),
    **dict.fromkeys(("pipeline_parallel_size", "pipeline_parallel", "pp_size"), "pp"),
    **dict.fromkeys(("moe_expert_parallel_size", "expert_parallel_size", "moe_ep_size"), "ep"),
    **dict.fromkeys(("quant_algo", "quantisation"), "quantization"),
    "ep_size": "ep",
    "torch_dtype": "dtype",
    "kv_cache_quant_algo": "kv_cache_dtype",
}
_FIELDS = (
    "model", "revision", "device", "dtype", "quantization", "kv_cache_dtype", "tp", "pp", "ep",
    "world_size", "max_beam_width", *LIMITS, "trust_remote_code", "no_weights",
)  # fmt: skip
_FIELD_TYPES = {**check.annotations_of(LLMSpec), "world_size": check.Count}
_SPEC_FIELD_OF_OPTION = {
    **{name: name for name in _FIELDS},
    **SPELLINGS,
    "kv_cache_config.dtype": "kv_cache_dtype",
    "quant_config.quant_algo": "quantization",
    "quant_config.kv_cache_quant_algo": "kv_cache_dtype",
}
_FLOWS = {"pytorch": "pytorch", "tensorrt": "engine", "trt": "engine"}
# Wrappers around ordinary top-level options: one of releases up to 0.20, and one of Google's GPU
# recipes.
_ENVELOPES = ("pytorch_backend_config", "llm_api_args")
_SECTIONS = ("kv_cache_config", "quant_config", "moe_config", "build_config", "cuda_graph_config")
# Options of earlier releases, with the dotted key that each has in 1.0.
_MOVED = {
    "cuda_graph_batch_sizes": "cuda_graph_config.batch_sizes",
    "cuda_graph_max_batch_size": "cuda_graph_config.max_batch_size",
    "cuda_graph_padding_enabled": "cuda_graph_config.enable_padding",
    "kv_cache_free_gpu_memory_fraction": "kv_cache_config.free_gpu_memory_fraction",
    "free_gpu_memory_fraction": "kv_cache_config.free_gpu_memory_fraction",
    "moe_backend": "moe_config.backend",
    "moe_max_num_tokens": "moe_config.max_num_tokens",
    "moe_load_balancer": "moe_config.load_balancer",
    "mixed_sampler": "enable_mixed_sampler",
    "autotuner_enabled": "enable_autotuner",
}


@dataclass
class SourcedValues:
    """Settings by canonical name, which remember the key that the user wrote so that errors can
    quote it.

    `values` has the value of each name, and `keys` the key under which it was written.
    """

    values: dict[str, Any] = field(default_factory=dict)
    keys: dict[str, str] = field(default_factory=dict)

    def put(self, name: str, value: Any, key: str) -> None:
        """Set `name` to a value that the user wrote under `key`.

        If it already has a different value, raise a ConfigError, unless one of the two is "auto".
        Then the other is kept.
        """
        if name in self.values and self.values[name] != value:
            if value == "auto":
                return
            if self.values[name] != "auto":
                raise ConfigError(
                    f"{self.keys[name]} and {key} disagree: {name} cannot be both "
                    f"{self.values[name]!r} and {value!r}; keep one"
                )
        self.values[name] = value
        self.keys[name] = key


def split_options(options: Mapping[str, Any]) -> tuple[SourcedValues, dict[str, Any]]:
    """Split LLM options into those that set fields of an LLMSpec, and all the others.

    The fields are validated. The others are returned as keyword arguments for the `LLM` class of
    TensorRT-LLM 1.0, with the spellings of earlier releases converted.
    """
    fields, others = SourcedValues(), SourcedValues()
    entries = list(_flatten_options(_as_json_value(options, "options")))
    for key, value in _unify_model_keys(entries):
        if key in _SPEC_FIELD_OF_OPTION:
            if value is not None:
                name = _SPEC_FIELD_OF_OPTION[key]
                fields.put(name, checked_field(name, value, key), key)
        elif key == "backend":
            if value is not None:
                fields.put("flow", _flow_of_backend(value), key)
        elif key == "enable_overlap_scheduler":
            check.flag(key, value)
            others.put("disable_overlap_scheduler", not value, key)
        elif key in ("use_cuda_graph", "cuda_graph_config"):
            check.flag(key, value)
            others.put("use_cuda_graph", value, key)
        elif key not in _MOVED:
            others.put(key, value, key)
        elif value is not None:
            others.put(_MOVED[key], value, key)
    for name in (*LIMITS, "max_beam_width"):
        # If a limit is also given at the top level, that one lowers it at run time, and the one in
        # build_config stays where it is.
        key = f"build_config.{name}"
        if name not in fields.values and others.values.get(key) is not None:
            fields.put(name, checked_field(name, others.values.pop(key), key), key)
    return fields, _nest_options(others.values)


def merged_options(options_by_source: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Merge options that `split_options` has returned, key by key within their sections.

    Raise ConfigError, which names both sources, if two give one key different values.
    """
    merged = SourcedValues()
    for source, options in options_by_source.items():
        for key, value in _flatten_options(_as_json_value(options, "options")):
            name = "use_cuda_graph" if key == "cuda_graph_config" else key
            merged.put(name, value, f"{key} in {source}")
    return _nest_options(merged.values)


def _flow_of_backend(backend: Any) -> str:
    """Return the flow, "pytorch" or "engine", that TensorRT-LLM's `backend` option selects."""
    if backend == "_autodeploy":
        raise ConfigError(
            "backend is '_autodeploy', and AutoDeploy cannot be tested through the LLM "
            "API; serve the model with trtllm-serve and pass --trtllm-url"
        )
    name = str(backend).lower()
    check.one_of("backend", name, _FLOWS)
    return _FLOWS[name]


def checked_field(name: str, value: Any, key: str) -> Any:
    """Validate a value for the LLMSpec field `name`, and return it in its canonical spelling.

    Two spellings of one value, such as fp16 and float16, then compare equal. An error quotes `key`,
    which is what the user wrote for the field.
    """
    if name in ("flow", "device", "oracle") and isinstance(value, str):
        value = value.strip().lower()
    return check.checked(key, value, _FIELD_TYPES[name])


def for_engine_flow(options: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the options with CUDA graphs switched on or off in the way that the TensorRT engine
    flow takes.

    A `cuda_graph_config` of None (off) or {} (on) becomes `cuda_graph_mode` in
    `extended_runtime_perf_knob_config`. One that has settings is left alone, as that flow has none.
    """
    if options.get("cuda_graph_config", True):
        return options
    other_options = dict(options)
    use_graphs = other_options.pop("cuda_graph_config") is not None
    knobs = other_options.get("extended_runtime_perf_knob_config") or {}
    if not isinstance(knobs, Mapping) or knobs.get("cuda_graph_mode", use_graphs) != use_graphs:
        raise ConfigError(
            f"CUDA graphs are switched {'on' if use_graphs else 'off'}, but "
            f"extended_runtime_perf_knob_config is {knobs!r}; keep one"
        )
    return {
        **other_options,
        "extended_runtime_perf_knob_config": {**knobs, "cuda_graph_mode": use_graphs},
    }


def _as_json_value(value: Any, where: str) -> Any:
    """Return a copy of an option's value in plain JSON types, or raise a ConfigError that names
    `where`.

    Options are hashed and sent to a worker, so they may contain nothing else. Paths become strings,
    and a nested mapping may have whole numbers as its keys.
    """
    if isinstance(value, Mapping):
        non_text_keys = [key for key in value if not isinstance(key, str)]
        is_numbered = where != "options" and all(type(key) is int for key in value)
        if non_text_keys and not is_numbered:
            raise ConfigError(f"{where} has the key {non_text_keys[0]!r}; put it in quotes")
        return {key: _as_json_value(item, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json_value(item, where) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    is_nan = isinstance(value, float) and math.isnan(value)
    if is_nan or not isinstance(value, str | int | float | None):
        raise ConfigError(
            f"{where} is {value!r:.60}; give a number, quoted text, a list or a mapping"
        )
    return value


def _unify_model_keys(entries: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """Return the option entries with NVIDIA Dynamo's several keys for the model replaced by one
    `model`.

    Its value is that of `model`, `model_path` or `model_name`, in that order, or None. The
    endpoint's name, `served_model_name`, is dropped.
    """
    options = dict(entries)
    model = options.get("model") or options.get("model_path") or options.get("model_name")
    model_keys = ("model", "model_path", "model_name", "served_model_name")
    return [("model", model), *((key, value) for key, value in entries if key not in model_keys)]


def _flatten_options(options: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    """Yield each option as a key and a value, with those of a known section as `section.key`.

    Wrappers such as `pytorch_backend_config` are unwrapped. `cuda_graph_config` also yields itself,
    with whether it switches CUDA graphs on.
    """
    for key, value in options.items():
        check.text("an option's name", key)
        if key not in (*_ENVELOPES, *_SECTIONS):
            yield key, value
            continue
        if not isinstance(value, Mapping | None):
            raise ConfigError(f"{key} is {value!r}; give a mapping, indented under it")
        if key == "cuda_graph_config":
            yield key, value is not None
        if key in _ENVELOPES:
            yield from _flatten_options(value or {})
        else:
            yield from ((f"{key}.{name}", item) for name, item in (value or {}).items())


def _nest_options(flat: dict[str, Any]) -> dict[str, Any]:
    """Return flat `section.key` options as nested sections again.

    The entry `use_cuda_graph` is removed from `flat`, and decides whether `cuda_graph_config` is a
    mapping or None.
    """
    use_graphs = flat.pop("use_cuda_graph", None)
    options: dict[str, Any] = {}
    for key, value in flat.items():
        section, _, name = key.partition(".")
        if section in _SECTIONS:
            options.setdefault(section, {})[name] = value
        else:
            options[key] = value
    if use_graphs is not None:
        options["cuda_graph_config"] = options.get("cuda_graph_config", {}) if use_graphs else None
    return options
