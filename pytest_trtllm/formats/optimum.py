"""Converting the TensorRT-LLM backend section of an optimum-benchmark config to LLM options."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..core import input_limits
from ..core import validation as check
from ..core.errors import ConfigError
from .llm_options import SourcedValues
from .text import read_yaml_frozen

# Keys that an optimum-benchmark backend has, and TensorRT-LLM's own options do not.
_OPTIMUM_KEYS = {"use_fp8", "max_prompt_length", "max_output_len", "optimization_level", "_target_"}
# These say what the backend and the model are, which we find out ourselves.
_LABELS = ("name", "version", "_target_", "task", "library", "model_type")
# optimum-nvidia takes max_output_len as the length of the whole sequence.
_RENAMED = {"max_prompt_length": "max_input_len", "max_output_len": "max_seq_len"}
# Keys that are ignored with a warning, each with the reason that the warning gives.
_UNUSED = {
    "device_ids": "GPUs are leased from CUDA_VISIBLE_DEVICES, so set that",
    "max_new_tokens": "each suite, or each row of a prompts file, says how much to generate",
    "optimization_level": "TensorRT-LLM 1.0 and later have no such build option",
    "seed": "each request has its own",
    "processor_kwargs": "the tokenizer is loaded as the model ships it",
    "inter_op_num_threads": "set OMP_NUM_THREADS",
    "intra_op_num_threads": "set OMP_NUM_THREADS",
}
# optimum-benchmark registers these defaults in code, so there is no file for them.
_SCHEMAS = ("benchmark", "experiment")


def is_optimum(config: Mapping[str, Any]) -> bool:
    """Return whether a file of options is an optimum-benchmark config, or the backend section of
    one.
    """
    return _is_hydra(config) or not _OPTIMUM_KEYS.isdisjoint(config)


def _is_hydra(config: Mapping[str, Any]) -> bool:
    """Return whether this is a whole Hydra config, with a `defaults` list or a `backend`
    section.
    """
    return "defaults" in config or isinstance(config.get("backend"), Mapping)


def optimum_options(config: Mapping[str, Any], folder: Path, source: str) -> dict[str, Any]:
    """Return the TensorRT-LLM options that an optimum-benchmark config, or its backend section,
    amounts to.

    `folder` contains the files that its `defaults` list names. Keys that we do not use give a
    warning that names `source`, the config's file.
    """
    backend = _compose_backend(config, folder, (), []) if _is_hydra(config) else config
    name = backend.get("name", "tensorrt-llm")
    if name != "tensorrt-llm":
        raise ConfigError(f"its backend is {name!r}; give a config for the tensorrt-llm backend")
    options = SourcedValues()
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
            for inner_key, item in value.items():
                options.put(inner_key, item, f"{key}.{inner_key}")
        elif key == "processor":
            if value != backend.get("model"):
                options.put("tokenizer", value, key)
        else:
            options.put(_RENAMED.get(key, key), value, key)
    return _merge_gpus_per_node(options.values)


def _merge_gpus_per_node(options: dict[str, Any]) -> dict[str, Any]:
    """Replace `gpus_per_node` in the options with `world_size`, and return them.

    optimum-benchmark runs on one node, so the two mean the same. Different values are a
    ConfigError.
    """
    per_node = options.pop("gpus_per_node", None)
    if per_node is not None and options.setdefault("world_size", per_node) != per_node:
        raise ConfigError(
            f"gpus_per_node is {per_node!r} but world_size is {options['world_size']!r}; "
            "make them equal"
        )
    return options


def _compose_backend(
    config: Any, folder: Path, include_chain: tuple[Path, ...], included: list[Path]
) -> dict[str, Any]:
    """Return a Hydra config's `backend` section, merged with those of the files in its `defaults`
    list.

    Later entries win, and the config itself comes last unless `_self_` places it. `include_chain`
    is the files that led to this one, to detect a cycle. Each file that is read is appended to
    `included`, to limit their number.
    """
    where = include_chain[-1] if include_chain else "the config"
    if not isinstance(config, Mapping) or not isinstance(config.get("backend") or {}, Mapping):
        raise ConfigError(f"{where} should be a mapping, and so should its `backend`")
    defaults = config.get("defaults") or ()
    if not isinstance(defaults, list | tuple):
        raise ConfigError(f"defaults is {defaults!r} in {where}; give a list")
    _refuse_sweep(config)
    backend: dict[str, Any] = {}
    if "_self_" not in defaults:
        defaults = (*defaults, "_self_")
    for entry in defaults:
        if entry == "_self_":
            backend = _deep_merge(backend, config.get("backend") or {})
        elif isinstance(entry, Mapping):
            for group, choice in entry.items():
                # A group may be written as `override /backend`.
                group_name = str(group).rpartition(" ")[2].lstrip("/")
                if group_name == "backend":
                    backend["name"] = choice
        elif entry not in _SCHEMAS:
            path = folder / f"{str(entry).removesuffix('.yaml')}.yaml"
            if path in include_chain:
                raise ConfigError(f"{path} includes itself through `defaults`; break the circle")
            included.append(path)
            input_limits.at_most(
                len(included), input_limits.FRAGMENTS, "files included through `defaults`"
            )
            document = read_yaml_frozen(path) or {}
            fragment = _compose_backend(document, path.parent, (*include_chain, path), included)
            backend = _deep_merge(backend, fragment)
    return backend


def _deep_merge(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `base` updated with `overrides`, merging nested mappings key by key."""
    merged = dict(base)
    for key, value in overrides.items():
        if isinstance(value, Mapping) and isinstance(merged.get(key), Mapping):
            merged[key] = _deep_merge(merged[key], value)
        else:
            merged[key] = value
    return merged


def _refuse_sweep(config: Mapping[str, Any]) -> None:
    """Raise a ConfigError if a Hydra config sweeps over a backend setting, as a row is one
    configuration.
    """
    sweeper = check.section(check.section(config, "hydra"), "sweeper")
    for key in check.section(sweeper, "params"):
        if str(key).lstrip("+").startswith("backend"):
            raise ConfigError(
                f"hydra.sweeper.params varies {key}, and this is one configuration; "
                "remove the sweep and list its values as rows"
            )
