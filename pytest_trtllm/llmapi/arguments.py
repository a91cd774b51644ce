"""Turning the arguments of TensorRT-LLM's `LLM` into the fields and options of a spec."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any

from ..core import validation as check
from ..core.errors import ConfigError, Unsupported
from ..core.generation import Adapter
from ..core.lora import TRTLLM_MODULES
from ..core.spec import LoraSlots
from ..formats.adapters import read_settings
from ..formats.llm_options import split_options
from .settings import written_fields

# The arguments that may follow the model without their names, in order, with their defaults.
_POSITIONAL = {
    "tokenizer": None,
    "tokenizer_mode": "auto",
    "skip_tokenizer_init": False,
    "trust_remote_code": None,
    "tensor_parallel_size": None,
    "dtype": None,
    "revision": None,
    "tokenizer_revision": None,
}
# The field of LoraSlots that each key of a lora_config sets.
_SLOT_FIELDS = {
    "max_lora_rank": "max_rank",
    "max_loras": "gpu",
    "max_cpu_loras": "cpu",
    "lora_ckpt_source": "source",
}
_HF_MODULES = {name: hf_name for hf_name, name in TRTLLM_MODULES.items()}
_UNFUSED_QKV = {"q_proj", "k_proj", "v_proj"}


@dataclass(frozen=True)
class LlmArguments:
    """What one call of `LLM` asks for: a model, other `fields` of a spec, and its `options`."""

    model: str
    fields: Mapping[str, Any]
    options: Mapping[str, Any]


def parse_arguments(
    model: str | os.PathLike[str], positional: Sequence[Any], keywords: Mapping[str, Any]
) -> LlmArguments:
    """Return what the arguments of a call of `LLM` ask for.

    Those that mean the same to every backend become fields of the spec. The others become its
    options, which the backend honours or refuses by name as it loads.
    """
    arguments = dict(zip(_POSITIONAL, positional, strict=False))
    if len(arguments) < len(positional) or arguments.keys() & keywords.keys():
        raise ConfigError("LLM got too many arguments, or one twice; pass them by their names")
    options = {}
    for name, value in {**arguments, **keywords}.items():
        # Only for CUDA graphs does None mean "off", and not "the default".
        is_unset = value is None and name != "cuda_graph_config"
        if not is_unset and not (name in _POSITIONAL and value == _POSITIONAL[name]):
            options[name] = _plain(name, value)

    model = _located(check.checked("model", model, check.PathText))
    tokenizer = options.pop("tokenizer", model)
    if _located(tokenizer) != model:
        raise Unsupported(
            f"tokenizer is {tokenizer!r}, but an engine always uses its model's; leave it out, or "
            f"put the tokenizer's files in a copy of {model}"
        )
    fields: dict[str, Any] = {}
    if str(options.get("load_format")).lower() == "dummy":
        del options["load_format"]
        fields["no_weights"] = True
    if options.pop("enable_lora", False) or "lora_config" in options:
        lora_config = dict(check.section(options, "lora_config"))
        fields["lora"] = _take_lora_slots(lora_config)
        options.pop("lora_config", None)
        if lora_config:
            options["lora_config"] = lora_config
    option_fields, other_options = split_options(options)
    return LlmArguments(model, {**fields, **option_fields.values}, other_options)


def _located(name: str) -> str:
    """Return a folder's absolute path, as a test's paths start where it runs. Keep other names."""
    return str(Path(name).resolve()) if Path(name).is_dir() else name


def _plain(name: str, value: Any) -> Any:
    """Return the argument `name` with its settings objects, enums and paths as plain values.

    Raise Unsupported for any other object, as the engine runs in another process.
    """
    fields = value if isinstance(value, Mapping) else written_fields(value)
    if fields is not None:
        return {key: _plain(f"{name}.{key}", item) for key, item in fields.items()}
    if isinstance(value, list | tuple):
        return [_plain(name, item) for item in value]
    if isinstance(value, Enum):
        return value.value if isinstance(value.value, str) else value.name
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if not isinstance(value, str | int | float | None):
        raise Unsupported(
            f"{name} is a {type(value).__name__} object, which cannot be sent to the engine's "
            "process; leave it out, or give it as text, a number or a mapping"
        )
    return value


def _take_lora_slots(config: dict[str, Any]) -> LoraSlots:
    """Return the room for adapters that a `lora_config` asks for, and remove those keys from it."""
    slots = {field: config.pop(key) for key, field in _SLOT_FIELDS.items() if key in config}
    for name, hf_name in config.pop("trtllm_modules_to_hf_modules", {}).items():
        if _HF_MODULES.get(name) != hf_name:
            raise Unsupported(
                f"lora_config.trtllm_modules_to_hf_modules maps {name} to {hf_name}, but modules "
                "keep their usual names here; leave it out, and name the adapter in lora_dir"
            )
    names = config.pop("lora_target_modules", ())
    check.known_keys(names, _HF_MODULES, "module in lora_config.lora_target_modules")
    paths = check.checked("lora_config.lora_dir", config.pop("lora_dir", ()), Sequence[str])
    # The adapters are read even if the modules are named, so that a wrong path is an error.
    adapted = {target for path in paths for target in read_settings(Adapter(path)).targets}
    targets = {_HF_MODULES[name] for name in names} or adapted
    # TensorRT-LLM makes room for all three of Q, K and V if it is asked for one.
    if targets & _UNFUSED_QKV:
        targets |= _UNFUSED_QKV
    return LoraSlots(**slots, targets=sorted(targets))
