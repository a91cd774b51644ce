"""Completing a spec with what a checkpoint's own files say about its precision, layout and
limits.
"""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from ..core.capabilities import Capabilities
from ..core.deployment import EngineConfig
from ..core.errors import ConfigError
from ..core.spec import LIMITS, LLMSpec
from .engine_config import read_engine_config
from .gguf import with_gguf
from .llm_options import for_engine_flow
from .quant_config import QuantConfig, read_quant_config

# An engine can run with lower values of these limits than it was built for, but not of its lengths.
_LOWERABLE = ("max_batch_size", "max_num_tokens")
# The fields of a spec that are fixed when an engine is converted, each with its default.
_FIXED_BY_ENGINE = {"tp": 1, "pp": 1, "ep": 1, "dtype": "auto", "quantization": None}
_NVFP4_MIN_SM = 100  # Blackwell


def with_checkpoint(spec: LLMSpec, folder: Path) -> LLMSpec:
    """Return the spec completed from the TensorRT engine, quantised checkpoint or GGUF file at
    `folder`.

    A field at its default is filled in. Any other must agree with the checkpoint, or it is a
    ConfigError. An ordinary unquantised model changes nothing.
    """
    if folder.is_file():
        return with_gguf(spec, folder)
    if engine := read_engine_config(folder):
        return _with_engine(spec, engine, folder)
    if quant_config := read_quant_config(folder):
        return _with_quantisation(spec, quant_config)
    return spec


def _with_engine(spec: LLMSpec, engine: EngineConfig, folder: Path) -> LLMSpec:
    """Return the spec with the layout, precision and limits of a TensorRT engine or converted
    checkpoint.

    The spec is switched to the engine flow. A field that contradicts the engine is a ConfigError.
    """
    source = f"the {'engine' if engine.built else 'converted checkpoint'} in {folder}"
    changes: dict[str, Any] = {"flow": "engine", "options": for_engine_flow(spec.options)}
    for name, default in _FIXED_BY_ENGINE.items():
        changes[name] = getattr(engine, name)
        if getattr(spec, name) not in (default, changes[name]):
            raise _conflict(spec, name, changes[name], source)
    cache_dtype = engine.kv_cache_dtype or engine.dtype
    if spec.kv_cache_dtype not in (None, "auto", cache_dtype):
        raise _conflict(spec, "kv_cache_dtype", cache_dtype, source)
    changes["kv_cache_dtype"] = spec.kv_cache_dtype or engine.kv_cache_dtype
    if engine.built:
        if spec.max_beam_width > engine.max_beam_width:
            raise _conflict(spec, "max_beam_width", engine.max_beam_width, source)
        changes["max_beam_width"] = engine.max_beam_width
        changes |= {name: _resolve_limit(spec, engine, name, source) for name in LIMITS}
    return replace(spec, **changes)


def _resolve_limit(spec: LLMSpec, engine: EngineConfig, name: str, source: str) -> int | None:
    """Return the value of the size limit `name` with which to run a built engine.

    That is the spec's value, or else the engine's, or None if neither has one. A value that the
    engine cannot honour is a ConfigError, in which `source` describes the engine.
    """
    requested, built = getattr(spec, name), getattr(engine, name)
    if requested is None or built is None or requested == built:
        return requested or built
    if name in _LOWERABLE and requested < built:
        return requested
    if name == "max_input_len" and not engine.enforces_max_input_len:
        return requested
    raise _conflict(spec, name, built, source)


def _with_quantisation(spec: LLMSpec, config: QuantConfig) -> LLMSpec:
    """Return the spec with the weight and KV cache formats of a quantised checkpoint.

    A format in the spec that contradicts the checkpoint's is a ConfigError.
    """
    source = str(config.path)
    accepted_names = (None, config.quantization, *config.aliases)
    if config.quantization and spec.quantization not in accepted_names:
        raise _conflict(spec, "quantization", config.quantization, source)
    if config.kv_cache_dtype and spec.kv_cache_dtype not in (None, "auto", config.kv_cache_dtype):
        raise _conflict(spec, "kv_cache_dtype", config.kv_cache_dtype, source)
    min_sm = spec.min_sm
    # The name "mixed_precision" alone does not say which GPUs can run the checkpoint.
    if Capabilities.of(spec).runs_modelopt and "nvfp4" in config.layer_recipes:
        min_sm = max(min_sm or 0, _NVFP4_MIN_SM)
    return replace(
        spec,
        quantization=config.quantization or spec.quantization,
        kv_cache_dtype=spec.kv_cache_dtype or config.kv_cache_dtype,
        min_sm=min_sm,
    )


def _conflict(spec: LLMSpec, name: str, checkpoint_value: Any, source: str) -> ConfigError:
    """Return the error for a field of the spec that contradicts the checkpoint at `source`."""
    shown = "none" if checkpoint_value is None else checkpoint_value
    return ConfigError(
        f"the configuration says {name}={getattr(spec, name)}, but {source} has "
        f"{name}={shown}; leave {name} out, or give a checkpoint that was made with it"
    )
