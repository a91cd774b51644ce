"""`extra_llm_api_options` in each style that it has had, brought to that of TensorRT-LLM 1.0."""

from __future__ import annotations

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
_KINDS = {**check.annotations_of(LLMSpec), "world_size": check.Count}
_LIFTED = {
    **{name: name for name in _FIELDS},
    **SPELLINGS,
    "kv_cache_config.dtype": "kv_cache_dtype",
    "quant_config.quant_algo": "quantization",
    "quant_config.kv_cache_quant_algo": "kv_cache_dtype",
}
_FLOWS = {"pytorch": "pytorch", "tensorrt": "engine", "trt": "engine"}
# Mappings whose keys are the LLM's own: up to 0.20, and in Google's GPU recipes.
_ENVELOPES = ("pytorch_backend_config", "llm_api_args")
_SECTIONS = ("kv_cache_config", "quant_config", "moe_config", "build_config", "cuda_graph_config")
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
class Settings:
    """Values by our name for them, each with the key under which the user wrote it."""

    values: dict[str, Any] = field(default_factory=dict)
    keys: dict[str, str] = field(default_factory=dict)

    def put(self, name: str, value: Any, key: str) -> None:
        if name in self.values and self.values[name] != value:
            if value == "auto":
                return
            if self.values[name] != "auto":
                raise ConfigError(
                    f"{self.keys[name]} and {key} disagree: {name} cannot be both "
                    f"{self.values[name]!r} and {value!r}; keep one"
                )
        self.values[name], self.keys[name] = value, key


def split_options(options: Mapping[str, Any]) -> tuple[Settings, dict[str, Any]]:
    """The spec's fields that these options set, and the LLM's remaining keyword arguments."""
    fields, rest = Settings(), Settings()
    for key, value in _without_dynamo(list(_entries(_plain(options, "options")))):
        if key in _LIFTED:
            if value is not None:
                fields.put(_LIFTED[key], checked_field(_LIFTED[key], value, key), key)
        elif key == "backend":
            if value == "_autodeploy":
                raise ConfigError(
                    "backend is '_autodeploy', and AutoDeploy cannot be tested through the LLM "
                    "API; serve the model with trtllm-serve and pass --trtllm-url"
                )
            if value is not None:
                check.one_of("backend", str(value).lower(), _FLOWS)
                fields.put("flow", _FLOWS[value.lower()], key)
        elif key == "enable_overlap_scheduler":
            check.flag(key, value)
            rest.put("disable_overlap_scheduler", not value, key)
        elif key in ("use_cuda_graph", "cuda_graph_config"):
            check.flag(key, value)
            rest.put("use_cuda_graph", value, key)
        elif key not in _MOVED or value is not None:
            rest.put(_MOVED.get(key, key), value, key)
    for name in (*LIMITS, "max_beam_width"):
        # With both, the outer one is a lower limit at run time, and the inner one stays.
        key = f"build_config.{name}"
        if name not in fields.values and rest.values.get(key) is not None:
            fields.put(name, checked_field(name, rest.values.pop(key), key), key)
    return fields, _nested(rest.values)


def checked_field(name: str, value: Any, key: str) -> Any:
    """The value in our spelling, so that two spellings of it are no conflict."""
    if name in ("flow", "device", "oracle") and isinstance(value, str):
        value = value.strip().lower()
    return check.checked(key, value, _KINDS[name])


def for_engine_flow(options: Mapping[str, Any]) -> Mapping[str, Any]:
    """The engine flow has another switch for CUDA graphs, and no settings for them."""
    if options.get("cuda_graph_config", True):
        return options
    rest = dict(options)
    wanted = rest.pop("cuda_graph_config") is not None
    knobs = rest.get("extended_runtime_perf_knob_config") or {}
    if not isinstance(knobs, Mapping) or knobs.get("cuda_graph_mode", wanted) != wanted:
        raise ConfigError(
            f"CUDA graphs are switched {'on' if wanted else 'off'}, but "
            f"extended_runtime_perf_knob_config is {knobs!r}; keep one"
        )
    return {**rest, "extended_runtime_perf_knob_config": {**knobs, "cuda_graph_mode": wanted}}


def _plain(value: Any, where: str) -> Any:
    """Options are hashed and sent to a worker, so they hold only what JSON can."""
    if isinstance(value, Mapping):
        if not all(isinstance(key, str) for key in value) and (
            where == "options" or not all(type(key) is int for key in value)
        ):
            key = next(key for key in value if not isinstance(key, str))
            raise ConfigError(f"{where} has the key {key!r}; put it in quotes")
        return {key: _plain(item, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, where) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if not isinstance(value, str | int | float | None) or value != value:
        raise ConfigError(
            f"{where} is {value!r:.60}; give a number, quoted text, a list or a mapping"
        )
    return value


def _without_dynamo(entries: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """Dynamo names the model, may give a path to load it from, and names the endpoint."""
    given = dict(entries)
    model = given.get("model") or given.get("model_path") or given.get("model_name")
    names = ("model", "model_path", "model_name", "served_model_name")
    return [("model", model), *((key, value) for key, value in entries if key not in names)]


def _entries(options: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    """Each setting on its own. Those of a section come as `section.key`."""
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
            yield from _entries(value or {})
        else:
            yield from ((f"{key}.{name}", item) for name, item in (value or {}).items())


def _nested(flat: dict[str, Any]) -> dict[str, Any]:
    graphs = flat.pop("use_cuda_graph", None)
    options: dict[str, Any] = {}
    for key, value in flat.items():
        section, _, name = key.partition(".")
        if section in _SECTIONS:
            options.setdefault(section, {})[name] = value
        else:
            options[key] = value
    if graphs is not None:
        options["cuda_graph_config"] = options.get("cuda_graph_config", {}) if graphs else None
    return options
