"""The config.json of a prebuilt TensorRT engine, or of a checkpoint converted for one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..core import validation as check
from ..core.deployment import EngineConfig
from ..core.errors import ConfigError
from ..core.spec import LIMITS
from ..core.validation import section
from .quant_config import algorithm
from .text import naming, read_json_config

# The bits of the old style's `quant_mode`.
_INT4, _INT8, _ACTIVATIONS, _PER_GROUP, _INT8_KV, _FP8_KV, _FP8 = 1, 2, 4, 32, 64, 128, 256


def read_engine_config(folder: Path) -> EngineConfig | None:
    """None for a folder that TensorRT-LLM's tools did not write."""
    if (folder / "config.json").is_file():
        return _read(folder / "config.json")
    encoder, decoder = (_read(folder / half / "config.json") for half in ("encoder", "decoder"))
    if encoder is None and decoder is None:
        return None
    if encoder is None or decoder is None:
        missing = folder / ("decoder" if encoder else "encoder")
        raise ConfigError(f"{missing} has no engine config.json; build both halves into {folder}")
    for name in ("built", "dtype", "tp", "pp"):
        if getattr(encoder, name) != getattr(decoder, name):
            raise ConfigError(
                f"{folder}: the encoder has {name}={getattr(encoder, name)} and the decoder "
                f"{name}={getattr(decoder, name)}; convert and build both in the same way"
            )
    return replace(
        decoder,
        max_input_len=encoder.max_input_len,
        max_num_tokens=encoder.max_num_tokens,
        max_batch_size=min(encoder.max_batch_size or 0, decoder.max_batch_size or 0) or None,
        input_len_binds=True,
        max_decoder_input_len=decoder.max_input_len,
    )


def _read(path: Path) -> EngineConfig | None:
    config = read_json_config(path)
    with naming(path):
        if "builder_config" in config:
            return _old_style(section(config, "builder_config"))
        if "pretrained_config" in config and "build_config" in config:
            return _built(section(config, "pretrained_config"), section(config, "build_config"))
        if "architecture" in config and "architectures" not in config and "dtype" in config:
            return _converted(config)
    return None


def _converted(model: Mapping[str, Any]) -> EngineConfig:
    mapping, quantization = section(model, "mapping"), section(model, "quantization")
    ep = mapping.get("moe_ep_size")
    config = EngineConfig(
        built=False,
        dtype=model.get("dtype"),  # type: ignore[arg-type]
        tp=mapping.get("tp_size", 1),
        pp=mapping.get("pp_size", 1),
        ep=1 if ep in (None, -1) else ep,
        quantization=algorithm(quantization.get("quant_algo")),
        kv_cache_dtype=algorithm(quantization.get("kv_cache_quant_algo")),
    )
    if mapping.get("world_size", config.tp * config.pp) != config.tp * config.pp:
        raise ConfigError(
            f"world_size is {mapping['world_size']!r}, but tp_size={config.tp} x "
            f"pp_size={config.pp} is {config.tp * config.pp}; only tp and pp can be tested, "
            "so convert it without context or automatic parallelism"
        )
    return config


def _built(model: Mapping[str, Any], build: Mapping[str, Any]) -> EngineConfig:
    plugins = section(build, "plugin_config")
    packed = plugins.get("remove_input_padding") and plugins.get("context_fmha")
    tokens = ("decoder_start_token_id", "eos_token_id", "pad_token_id")
    return replace(
        _converted(model),
        built=True,
        input_len_binds=not packed,
        tokens_per_block=plugins.get("tokens_per_block") or EngineConfig.tokens_per_block,
        **{name: model[name] for name in tokens if name in model},
        **_limits(build),
    )


def _old_style(build: Mapping[str, Any]) -> EngineConfig:
    mode = build.get("quant_mode", 0)
    check.whole("quant_mode", mode)
    if mode & _FP8 or (build.get("fp8") and "quant_mode" not in build):
        weights: str | None = "fp8"
    elif mode & _INT8:
        weights = "w8a8_sq_per_channel" if mode & _ACTIVATIONS else "w8a16"
    elif mode & _INT4:
        weights = "w4a16_awq" if mode & _PER_GROUP else "w4a16"
    else:
        weights = "int8" if build.get("int8") and "quant_mode" not in build else None
    return EngineConfig(
        built=True,
        old_style=True,
        dtype=build.get("precision"),  # type: ignore[arg-type]
        tp=build.get("tensor_parallel", 1),
        pp=build.get("pipeline_parallel", 1),
        quantization=weights,
        kv_cache_dtype="fp8" if mode & _FP8_KV else "int8" if mode & _INT8_KV else None,
        **_limits(build),
    )


def _limits(build: Mapping[str, Any]) -> dict[str, Any]:
    limits = {name: build[name] for name in (*LIMITS, "max_beam_width") if build.get(name)}
    # Before 0.11 the output had a limit of its own.
    if "max_seq_len" not in limits and build.get("max_output_len"):
        for name in ("max_input_len", "max_output_len"):
            check.whole(name, build.get(name), 1)
        limits["max_seq_len"] = build["max_input_len"] + build["max_output_len"]
    return limits
