"""A spec completed by what the folder to be loaded says about itself."""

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

# An engine can be run with less than it was built for in these, but not in its lengths.
_LOWERABLE = ("max_batch_size", "max_num_tokens")


def with_checkpoint(spec: LLMSpec, folder: Path) -> LLMSpec:
    """A field at its default is filled in; any other must agree. A plain folder changes nothing."""
    if folder.is_file():
        return with_gguf(spec, folder)
    if engine := read_engine_config(folder):
        return _with_engine(spec, engine, folder)
    if quantised := read_quant_config(folder):
        return _with_quantisation(spec, quantised)
    return spec


def _with_engine(spec: LLMSpec, engine: EngineConfig, folder: Path) -> LLMSpec:
    source = f"the {'engine' if engine.built else 'converted checkpoint'} in {folder}"
    changes: dict[str, Any] = {"flow": "engine", "options": for_engine_flow(spec.options)}
    for name, unset in (("tp", 1), ("pp", 1), ("ep", 1), ("dtype", "auto"), ("quantization", None)):
        changes[name] = getattr(engine, name)
        if getattr(spec, name) not in (unset, changes[name]):
            raise _conflict(spec, name, changes[name], source)
    cache = engine.kv_cache_dtype or engine.dtype
    if spec.kv_cache_dtype not in (None, "auto", cache):
        raise _conflict(spec, "kv_cache_dtype", cache, source)
    changes["kv_cache_dtype"] = spec.kv_cache_dtype or engine.kv_cache_dtype
    if engine.built:
        if spec.max_beam_width > engine.max_beam_width:
            raise _conflict(spec, "max_beam_width", engine.max_beam_width, source)
        changes["max_beam_width"] = engine.max_beam_width
        changes |= {name: _limit(spec, engine, name, source) for name in LIMITS}
    return replace(spec, **changes)


def _limit(spec: LLMSpec, engine: EngineConfig, name: str, source: str) -> int | None:
    asked, built = getattr(spec, name), getattr(engine, name)
    if asked is None or built is None or asked == built:
        return asked or built
    if (name in _LOWERABLE and asked < built) or (
        name == "max_input_len" and not engine.input_len_binds
    ):
        return asked
    raise _conflict(spec, name, built, source)


def _with_quantisation(spec: LLMSpec, found: QuantConfig) -> LLMSpec:
    if found.quantization and spec.quantization not in (None, found.quantization, *found.aliases):
        raise _conflict(spec, "quantization", found.quantization, str(found.path))
    if found.kv_cache_dtype and spec.kv_cache_dtype not in (None, "auto", found.kv_cache_dtype):
        raise _conflict(spec, "kv_cache_dtype", found.kv_cache_dtype, str(found.path))
    cache, min_sm = spec.kv_cache_dtype or found.kv_cache_dtype, spec.min_sm
    # "mixed_precision" alone would not tell which GPUs can run it.
    if Capabilities.of(spec).runs_modelopt and "nvfp4" in found.layer_recipes:
        min_sm = max(min_sm or 0, 100)
    quantization = found.quantization or spec.quantization
    return replace(spec, quantization=quantization, kv_cache_dtype=cache, min_sm=min_sm)


def _conflict(spec: LLMSpec, name: str, theirs: Any, source: str) -> ConfigError:
    return ConfigError(
        f"the configuration says {name}={getattr(spec, name)}, but {source} has "
        f"{name}={'none' if theirs is None else theirs}; leave {name} out, or give a checkpoint "
        "that was made with it"
    )
