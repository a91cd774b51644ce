"""Reading the config.json of a prebuilt TensorRT engine, or of a checkpoint converted for one."""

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
from .quant_config import canonical_quant_algo
from .text import prefix_errors, read_json_config

# The flags of `quant_mode` in an old-style config, which has a `builder_config` section.
_INT4, _INT8, _ACTIVATIONS, _PER_GROUP, _INT8_KV, _FP8_KV, _FP8 = 1, 2, 4, 32, 64, 128, 256


def read_engine_config(folder: Path) -> EngineConfig | None:
    """Return the config of the TensorRT engine or converted checkpoint in a folder, or None if it
    is neither.

    An encoder-decoder engine has the subfolders `encoder` and `decoder`. Their configs are combined
    into one, which has the encoder's input limits.
    """
    if (folder / "config.json").is_file():
        return _read_config_file(folder / "config.json")
    encoder = _read_config_file(folder / "encoder" / "config.json")
    decoder = _read_config_file(folder / "decoder" / "config.json")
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
        enforces_max_input_len=True,
        max_decoder_input_len=decoder.max_input_len,
    )


def _read_config_file(path: Path) -> EngineConfig | None:
    """Parse a config.json in any of TensorRT-LLM's layouts. Return None if it is absent or in none
    of them.
    """
    config = read_json_config(path)
    with prefix_errors(path):
        if "builder_config" in config:
            return _parse_old_style(section(config, "builder_config"))
        if "pretrained_config" in config and "build_config" in config:
            return _parse_built(
                section(config, "pretrained_config"), section(config, "build_config")
            )
        if "architecture" in config and "architectures" not in config and "dtype" in config:
            return _parse_converted(config)
    return None


def _parse_converted(model: Mapping[str, Any]) -> EngineConfig:
    """Return the dtype, parallel layout and quantisation in the config of a converted checkpoint.

    A built engine has the same config as its `pretrained_config` section.
    """
    mapping, quantization = section(model, "mapping"), section(model, "quantization")
    ep = mapping.get("moe_ep_size")
    config = EngineConfig(
        built=False,
        dtype=model.get("dtype"),  # type: ignore[arg-type]
        tp=mapping.get("tp_size", 1),
        pp=mapping.get("pp_size", 1),
        ep=1 if ep in (None, -1) else ep,
        quantization=canonical_quant_algo(quantization.get("quant_algo")),
        kv_cache_dtype=canonical_quant_algo(quantization.get("kv_cache_quant_algo")),
    )
    if mapping.get("world_size", config.tp * config.pp) != config.tp * config.pp:
        raise ConfigError(
            f"world_size is {mapping['world_size']!r}, but tp_size={config.tp} x "
            f"pp_size={config.pp} is {config.tp * config.pp}; only tp and pp can be tested, "
            "so convert it without context or automatic parallelism"
        )
    return config


def _parse_built(model: Mapping[str, Any], build: Mapping[str, Any]) -> EngineConfig:
    """Return the config of a built engine from its `pretrained_config` and `build_config`
    sections.
    """
    plugins = section(build, "plugin_config")
    packs_inputs = plugins.get("remove_input_padding") and plugins.get("context_fmha")
    token_keys = ("decoder_start_token_id", "eos_token_id", "pad_token_id")
    return replace(
        _parse_converted(model),
        built=True,
        enforces_max_input_len=not packs_inputs,
        tokens_per_block=plugins.get("tokens_per_block") or EngineConfig.tokens_per_block,
        **{name: model[name] for name in token_keys if name in model},
        **_build_limits(build),
    )


def _parse_old_style(build: Mapping[str, Any]) -> EngineConfig:
    """Return the config of an engine from an early release, given its `builder_config` section."""
    mode = build.get("quant_mode", 0)
    check.whole("quant_mode", mode)
    kv_cache_dtype = None
    if mode & _FP8_KV:
        kv_cache_dtype = "fp8"
    elif mode & _INT8_KV:
        kv_cache_dtype = "int8"
    return EngineConfig(
        built=True,
        old_style=True,
        dtype=build.get("precision"),  # type: ignore[arg-type]
        tp=build.get("tensor_parallel", 1),
        pp=build.get("pipeline_parallel", 1),
        quantization=_old_style_quantization(build),
        kv_cache_dtype=kv_cache_dtype,
        **_build_limits(build),
    )


def _old_style_quantization(build: Mapping[str, Any]) -> str | None:
    """Return the name of the weight format in a `builder_config`, or None if it is unquantised."""
    if "quant_mode" not in build:
        return next((name for name in ("fp8", "int8") if build.get(name)), None)
    mode = build["quant_mode"]
    if mode & _FP8:
        return "fp8"
    if mode & _INT8:
        return "w8a8_sq_per_channel" if mode & _ACTIVATIONS else "w8a16"
    if mode & _INT4:
        return "w4a16_awq" if mode & _PER_GROUP else "w4a16"
    return None


def _build_limits(build: Mapping[str, Any]) -> dict[str, Any]:
    """Return the batch, length and beam limits that an engine's build section sets, by
    field name.
    """
    limits = {name: build[name] for name in (*LIMITS, "max_beam_width") if build.get(name)}
    # Before TensorRT-LLM 0.11, the output's length was limited instead of the whole sequence's.
    if "max_seq_len" not in limits and build.get("max_output_len"):
        for name in ("max_input_len", "max_output_len"):
            check.whole(name, build.get(name), 1)
        limits["max_seq_len"] = build["max_input_len"] + build["max_output_len"]
    return limits
