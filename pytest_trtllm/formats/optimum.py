"""The TensorRT-LLM backend of an optimum-benchmark config, as LLM options."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from functools import reduce
from pathlib import Path
from typing import Any

from ..core import input_limits
from ..core import validation as check
from ..core.errors import ConfigError
from .llm_options import Settings
from .text import read_yaml_frozen

_OWN_KEYS = {"use_fp8", "max_prompt_length", "max_output_len", "optimization_level", "_target_"}
# These say what the backend and the model are, which we find out ourselves.
_LABELS = ("name", "version", "_target_", "task", "library", "model_type")
# optimum-nvidia takes max_output_len as the length of the whole sequence.
_RENAMED = {"max_prompt_length": "max_input_len", "max_output_len": "max_seq_len"}
_UNUSED = {
    "device_ids": "GPUs are leased from CUDA_VISIBLE_DEVICES, so set that",
    "max_new_tokens": "each suite, or each row of a prompts file, says how much to generate",
    "optimization_level": "TensorRT-LLM 1.0 and later have no such build option",
    "seed": "each request has its own",
    "processor_kwargs": "the tokenizer is loaded as the model ships it",
    "inter_op_num_threads": "set OMP_NUM_THREADS",
    "intra_op_num_threads": "set OMP_NUM_THREADS",
}
# Registered by optimum-benchmark in code, so there is no file for them.
_SCHEMAS = ("benchmark", "experiment")


def is_optimum(config: Mapping[str, Any]) -> bool:
    return _is_hydra(config) or not _OWN_KEYS.isdisjoint(config)


def _is_hydra(config: Mapping[str, Any]) -> bool:
    return "defaults" in config or isinstance(config.get("backend"), Mapping)


def optimum_options(config: Mapping[str, Any], folder: Path, source: str) -> dict[str, Any]:
    """`folder` holds the fragments that `defaults` names. `source` is the file, for warnings."""
    backend = _composed(config, folder, (), []) if _is_hydra(config) else config
    if (name := backend.get("name", "tensorrt-llm")) != "tensorrt-llm":
        raise ConfigError(f"its backend is {name!r}; give a config for the tensorrt-llm backend")
    options = Settings()
    for key, value in backend.items():
        if value is None or value == {} or key in _LABELS:
            continue
        if isinstance(value, str) and ("${" in value or value == "???"):
            raise ConfigError(f"{key} is {value!r}, which only Hydra fills in; write its value")
        if key in _UNUSED:
            warnings.warn(f"{source}: {key}={value!r} is not used; {_UNUSED[key]}", stacklevel=1)
        elif key == "use_fp8":
            check.flag(key, value)
            if value:
                options.put("quantization", "fp8", key)
        elif key in ("model_kwargs", "hub_kwargs") and isinstance(value, Mapping):
            for inner, item in value.items():
                options.put(inner, item, f"{key}.{inner}")
        elif key == "processor":
            if value != backend.get("model"):
                options.put("tokenizer", value, key)
        else:
            options.put(_RENAMED.get(key, key), value, key)
    return _one_node(options.values)


def _one_node(options: dict[str, Any]) -> dict[str, Any]:
    """optimum-benchmark runs on one node, so gpus_per_node is another name for world_size."""
    per_node = options.pop("gpus_per_node", None)
    if per_node is not None and options.setdefault("world_size", per_node) != per_node:
        raise ConfigError(
            f"gpus_per_node is {per_node!r} but world_size is {options['world_size']!r}; "
            "make them equal"
        )
    return options


def _composed(
    config: Any, folder: Path, above: tuple[Path, ...], included: list[Path]
) -> dict[str, Any]:
    """The `backend` section after Hydra's defaults list, in which later entries win."""
    where = above[-1] if above else "the config"
    if not isinstance(config, Mapping) or not isinstance(config.get("backend") or {}, Mapping):
        raise ConfigError(f"{where} should be a mapping, and so should its `backend`")
    defaults = config.get("defaults") or ()
    if not isinstance(defaults, list | tuple):
        raise ConfigError(f"defaults is {defaults!r} in {where}; give a list")
    _refuse_sweep(config)
    backend: dict[str, Any] = {}
    for entry in defaults if "_self_" in defaults else (*defaults, "_self_"):
        if entry == "_self_":
            backend = _merged(backend, config.get("backend") or {})
        elif isinstance(entry, Mapping):
            for group, choice in entry.items():
                if str(group).rpartition(" ")[2].lstrip("/") == "backend":
                    backend["name"] = choice
        elif entry not in _SCHEMAS:
            path = folder / f"{str(entry).removesuffix('.yaml')}.yaml"
            if path in above:
                raise ConfigError(f"{path} includes itself through `defaults`; break the circle")
            included.append(path)
            input_limits.at_most(
                len(included), input_limits.FRAGMENTS, "files included through `defaults`"
            )
            stored = read_yaml_frozen(path) or {}
            fragment = _composed(stored, path.parent, (*above, path), included)
            backend = _merged(backend, fragment)
    return backend


def _merged(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(under)
    for key, value in over.items():
        both = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = _merged(merged[key], value) if both else value
    return merged


def _refuse_sweep(config: Mapping[str, Any]) -> None:
    for key in reduce(check.section, ("hydra", "sweeper", "params"), config):
        if str(key).lstrip("+").startswith("backend"):
            raise ConfigError(
                f"hydra.sweeper.params varies {key}, and this is one configuration; "
                "remove the sweep and list its values as rows"
            )
