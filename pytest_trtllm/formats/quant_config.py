"""How a Hugging Face checkpoint says that it is quantised, in TensorRT-LLM's names."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core import validation as check
from ..core.errors import ConfigError
from ..core.precision import spelled
from .text import naming, read_json_object

_SYNONYMS = {"no_quant": None, "none": None, "fp8_pb_wo": "fp8_block_scales"}


@dataclass(frozen=True, kw_only=True)
class QuantConfig:
    """`layer_recipes` are those of a mixed-precision checkpoint's layers."""

    path: Path
    quantization: str | None
    kv_cache_dtype: str | None = None
    layer_recipes: frozenset[str | None] = frozenset()


def read_quant_config(folder: Path) -> QuantConfig | None:
    """hf_quant_config.json wins over config.json, as in TensorRT-LLM."""
    if (path := folder / "hf_quant_config.json").is_file():
        config = read_json_object(path)
        with naming(path):
            return _modelopt(path, section(config, "quantization") or config)
    if not (path := folder / "config.json").is_file():
        return None
    config = read_json_object(path)
    with naming(path):
        found = section(config, "quantization_config")
        found = found or section(section(config, "text_config"), "quantization_config")
        if not found:
            return None
        if "quant_algo" in found:
            return _modelopt(path, found)
        return QuantConfig(path=path, quantization=_method(found), kv_cache_dtype=_cache(found))


def section(config: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    """The object under this key; empty if there is none."""
    found = config.get(key)
    if not isinstance(found, Mapping | None):
        raise ConfigError(f"{key} is {found!r:.60}; it should be a JSON object")
    return found or {}


def algorithm(name: Any) -> str | None:
    check.text("a quantisation's name", name, optional=True)
    return name and _SYNONYMS.get(spelled(name), spelled(name))


def _modelopt(path: Path, config: Mapping[str, Any]) -> QuantConfig:
    if "quant_algo" not in config:
        raise ConfigError("it has no quantization.quant_algo; export the checkpoint again")
    layers = section(config, "quantized_layers")
    return QuantConfig(
        path=path,
        quantization=algorithm(config["quant_algo"]),
        kv_cache_dtype=algorithm(config.get("kv_cache_quant_algo")) or _cache(config),
        layer_recipes=frozenset(algorithm(section(layers, n).get("quant_algo")) for n in layers),
    )


def _method(config: Mapping[str, Any]) -> str:
    """A method that TensorRT-LLM has no name for keeps its own."""
    method = algorithm(config.get("quant_method"))
    if method is None and (config.get("load_in_4bit") or config.get("load_in_8bit")):
        return "bitsandbytes"
    if method is None:
        raise ConfigError("quantization_config has no quant_method; export the checkpoint again")
    if method == "fp8" and config.get("weight_block_size"):
        return "fp8_block_scales"
    if method in ("awq", "gptq"):
        return f"w{config.get('bits', 4)}a16_{method}"
    if method == "compressed-tensors":
        groups = section(config, "config_groups")
        recipes = {_compressed(section(section(groups, name), "weights")) for name in groups}
        return "mixed_precision" if len(recipes) > 1 else next(iter(recipes), None) or method
    return method


def _compressed(weights: Mapping[str, Any]) -> str | None:
    if _number_format(weights) != "fp8":
        return "nvfp4" if weights.get("strategy") == "tensor_group" else None
    scales = {"channel": "fp8_per_channel_per_token", "block": "fp8_block_scales"}
    return scales.get(str(weights.get("strategy")), "fp8")


def _cache(config: Mapping[str, Any]) -> str | None:
    if isinstance(config.get("kv_cache_scheme"), str):
        return algorithm(config["kv_cache_scheme"])
    return _number_format(section(config, "kv_cache_scheme"))


def _number_format(scheme: Mapping[str, Any]) -> str | None:
    formats = {"float8": "fp8", "float4": "nvfp4", "int8": "int8"}
    return formats.get(f"{scheme.get('type')}{scheme.get('num_bits')}")
