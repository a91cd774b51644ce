"""How a Hugging Face checkpoint says that it is quantised, in TensorRT-LLM's names."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core import validation as check
from ..core.errors import ConfigError
from ..core.precision import DTYPES, Precision, spelled
from ..core.quantization import Quantization
from ..core.validation import section
from .recipes import is_mlx, quantization_of
from .text import naming, read_json_config

_SYNONYMS = {"no_quant": None, "none": None, "fp8_pb_wo": "fp8_block_scales"}

# The width of the narrowest number in each format that an engine defines, by its exact name.
# The members of TensorRT-LLM's QuantAlgo, which are ModelOpt's names too.
_TENSORRT_LLM = {
    8: """fp8 fp8_block_scales fp8_per_channel_per_token int8 w8a16 w8a16_gptq
        w8a8_sq_per_channel w8a8_sq_per_tensor_plugin w8a8_sq_per_channel_per_token_plugin
        w8a8_sq_per_channel_per_tensor_plugin w8a8_sq_per_tensor_per_token_plugin""",
    4: """nvfp4 w4a16 w4a16_awq w4a16_gptq w4a16_mxfp4 w4a8_awq w4a8_nvfp4_fp8 w4a8_mxfp4_fp8
        w4a8_mxfp4_mxfp8 w4a8_qserve_per_group w4a8_qserve_per_channel""",
}
# The methods and cache types of transformers, vLLM and SGLang that have only one width.
_PYTORCH = {
    8: "fp8_e4m3 fp8_e5m2 fbgemm_fp8 mxfp8 w8a8 w8a8_int8 w8a8_fp8 eetq",
    4: "int4 fp4 nf4 mxfp4 modelopt_fp4 w4a8 awq",
}
_LLAMA_CPP = {
    8: "q8_0",
    6: "q6_k",
    5: "q5_0 q5_1 q5_k q5_k_s q5_k_m",
    4: "q4_0 q4_1 q4_k q4_k_s q4_k_m iq4_nl iq4_xs",
    3: "q3_k q3_k_s q3_k_m q3_k_l iq3_xxs iq3_xs iq3_s iq3_m",
    2: "q2_k q2_k_s iq2_xxs iq2_xs iq2_s iq2_m",
}
_UNQUANTISED = 16
_BITS: dict[str | None, int] = dict.fromkeys((None, *DTYPES), _UNQUANTISED) | {
    name: bits
    for table in (_TENSORRT_LLM, _PYTORCH, _LLAMA_CPP)
    for bits, names in table.items()
    for name in names.split()
}


@dataclass(frozen=True, kw_only=True)
class QuantConfig:
    """`layer_recipes` are those of a mixed-precision checkpoint's layers.

    `bits` is the narrowest width that it states, and `aliases` are what else a user may call it.
    """

    path: Path
    quantization: str | None
    recipes: Quantization
    kv_cache_dtype: str | None = None
    layer_recipes: frozenset[str | None] = frozenset()
    bits: int | None = None
    aliases: frozenset[str] = frozenset()


def read_quant_config(folder: Path) -> QuantConfig | None:
    """hf_quant_config.json wins over config.json, as in TensorRT-LLM."""
    if (path := folder / "hf_quant_config.json").is_file():
        return _read_modelopt(path)
    config = read_json_config(path := folder / "config.json")
    with naming(path):
        found = section(config, "quantization_config")
        found = found or section(section(config, "text_config"), "quantization_config")
        if not found:
            return None
        found = _with_whole_numbers(found)
        return _modelopt(path, found) if "quant_algo" in found else _transformers(path, found)


def fewest_bits(precision: Precision, folder: Path | None) -> int | None:
    """The narrowest of the quantised formats: 16 if there is none, None if any is unknown."""
    name, widths = precision.quantization, _BITS
    if name and folder:
        # Where an engine, or a checkpoint converted for one, keeps its layers' recipes.
        path = folder / "quant_cfg.json"
        stated = _read_modelopt(path) if path.is_file() else read_quant_config(folder)
        if stated and stated.bits and (name == stated.quantization or name not in _BITS):
            widths = {**_BITS, name: stated.bits}
    return _narrowest([_UNQUANTISED, *map(widths.get, precision.quantized)])


def _narrowest(widths: Iterable[Any]) -> int | None:
    found = list(widths)
    return min(found) if found and all(type(w) is int and w > 0 for w in found) else None


def algorithm(name: Any) -> str | None:
    check.text("a quantisation's name", name, optional=True)
    return name and _SYNONYMS.get(spelled(name), spelled(name))


def _with_whole_numbers(value: Any) -> Any:
    """Return the config with 8.0 as 8. Some tools write every number as a float."""
    if isinstance(value, Mapping):
        return {key: _with_whole_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_whole_numbers(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _read_modelopt(path: Path) -> QuantConfig:
    config = read_json_config(path)
    with naming(path):
        return _modelopt(path, _with_whole_numbers(section(config, "quantization") or config))


def _modelopt(path: Path, config: Mapping[str, Any]) -> QuantConfig:
    if "quant_algo" not in config:
        raise ConfigError("it has no quantization.quant_algo; export the checkpoint again")
    layers = section(config, "quantized_layers")
    recipes = frozenset(algorithm(section(layers, n).get("quant_algo")) for n in layers)
    name = algorithm(config["quant_algo"])
    return QuantConfig(
        path=path,
        quantization=name,
        recipes=quantization_of(config),
        kv_cache_dtype=algorithm(config.get("kv_cache_quant_algo")) or _cache(config),
        layer_recipes=recipes,
        bits=_narrowest(map(_BITS.get, recipes or [name])) if name else None,
    )


def _transformers(path: Path, config: Mapping[str, Any]) -> QuantConfig:
    named = section(config, "config_groups")
    groups = [section(named, name) for name in named]
    parts = [section(g, part) for g in groups for part in ("weights", "input_activations")]
    widths = [part.get("num_bits") for part in parts if part]
    widths += [bits for bits in (4, 8) if config.get(f"load_in_{bits}bit")]
    aliases = {_aliases(group) for group in groups}
    return QuantConfig(
        path=path,
        quantization=_method(config, groups),
        recipes=quantization_of(config),
        kv_cache_dtype=_cache(config),
        bits=_narrowest(widths or [config.get("bits")]),
        aliases=aliases.pop() if len(aliases) == 1 else frozenset(),
    )


def _aliases(group: Mapping[str, Any]) -> frozenset[str]:
    """TensorRT-LLM has no name for compressed-tensors' integers, so users write int4 or w4a16."""
    weights = section(group, "weights")
    if weights.get("type") != "int":
        return frozenset()
    bits, inputs = weights.get("num_bits"), section(group, "input_activations").get("num_bits", 16)
    return frozenset((f"int{bits}", f"w{bits}a{inputs}"))


def _method(config: Mapping[str, Any], groups: list[Mapping[str, Any]]) -> str | None:
    """Return TensorRT-LLM's name for the weights' format, or else the method's own name.

    It is None where only the KV cache is quantised.
    """
    if is_mlx(config):
        return "mlx"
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
        if not groups and config.get("kv_cache_scheme"):
            return None
        recipes = {_compressed(section(group, "weights")) for group in groups}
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
