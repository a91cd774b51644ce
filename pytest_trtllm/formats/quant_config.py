"""Reading how a Hugging Face checkpoint says that it is quantised, under TensorRT-LLM's names."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core import validation as check
from ..core.errors import ConfigError
from ..core.precision import DTYPES, Precision, canonical_format_name
from ..core.quantization import Quantization
from ..core.validation import section
from .recipes import is_mlx, quantization_of
from .text import prefix_errors, read_json_config

_SYNONYMS = {"no_quant": None, "none": None, "fp8_pb_wo": "fp8_block_scales"}

# The next three tables list formats by the bit width of their narrowest number.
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
    """What a checkpoint's config says about its quantisation.

    - `path` is the file that says it.
    - `quantization` names the weights' format, or is None if they are not quantised.
    - `recipes` gives the number formats module by module.
    - `kv_cache_dtype` names the KV cache's format, or is None if it is not quantised.
    - `layer_recipes` names the formats that the layers of a mixed-precision ModelOpt checkpoint
      have.
    - `bits` is the narrowest bit width that the config states, or None if that is unknown.
    - `aliases` are other names that a user may give for `quantization`.
    """

    path: Path
    quantization: str | None
    recipes: Quantization
    kv_cache_dtype: str | None = None
    layer_recipes: frozenset[str | None] = frozenset()
    bits: int | None = None
    aliases: frozenset[str] = frozenset()


def read_quant_config(folder: Path) -> QuantConfig | None:
    """Return a checkpoint's quantisation config, or None if it has none.

    As in TensorRT-LLM, hf_quant_config.json takes precedence over config.json.
    """
    modelopt_path = folder / "hf_quant_config.json"
    if modelopt_path.is_file():
        return _read_modelopt(modelopt_path)
    path = folder / "config.json"
    model_config = read_json_config(path)
    with prefix_errors(path):
        config = section(model_config, "quantization_config")
        if not config:
            config = section(section(model_config, "text_config"), "quantization_config")
        if not config:
            return None
        config = _with_whole_numbers(config)
        if "quant_algo" in config:
            return _parse_modelopt(path, config)
        return _parse_transformers(path, config)


def fewest_bits(precision: Precision, folder: Path | None) -> int | None:
    """Return the narrowest bit width among a precision's weight and KV cache formats.

    It is 16 if nothing is quantised, and None if the width of any format is unknown. With a
    checkpoint's `folder`, a width that its config states is used for the weights.
    """
    name = precision.quantization
    bits_by_format = _BITS
    if name and folder:
        # An engine, or a checkpoint converted for one, keeps its layers' formats in this file.
        path = folder / "quant_cfg.json"
        config = _read_modelopt(path) if path.is_file() else read_quant_config(folder)
        if config and config.bits and (name == config.quantization or name not in _BITS):
            bits_by_format = {**_BITS, name: config.bits}
    return _narrowest([_UNQUANTISED, *map(bits_by_format.get, precision.quantized)])


def _narrowest(widths: Iterable[Any]) -> int | None:
    """Return the smallest bit width, or None if there is none or any is not a positive integer."""
    widths = list(widths)
    if widths and all(type(width) is int and width > 0 for width in widths):
        return min(widths)
    return None


def canonical_quant_algo(name: Any) -> str | None:
    """Return the canonical lower-case name of a config's `quant_algo`, or None if it means none."""
    if name is None:
        return None
    check.text("a quantisation's name", name)
    return _SYNONYMS.get(canonical_format_name(name), canonical_format_name(name))


def _with_whole_numbers(value: Any) -> Any:
    """Return a copy of a config with floats such as 8.0 made ints. Some tools write every number as
    a float.
    """
    if isinstance(value, Mapping):
        return {key: _with_whole_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_whole_numbers(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _read_modelopt(path: Path) -> QuantConfig:
    """Read a quantisation config in ModelOpt's format from a file such as hf_quant_config.json."""
    config = read_json_config(path)
    with prefix_errors(path):
        return _parse_modelopt(path, _with_whole_numbers(section(config, "quantization") or config))


def _parse_modelopt(path: Path, config: Mapping[str, Any]) -> QuantConfig:
    """Parse a ModelOpt quantisation section, which has a `quant_algo`. `path` is the file that it
    is from.
    """
    if "quant_algo" not in config:
        raise ConfigError("it has no quantization.quant_algo; export the checkpoint again")
    layers = section(config, "quantized_layers")
    layer_formats = frozenset(
        canonical_quant_algo(section(layers, layer).get("quant_algo")) for layer in layers
    )
    name = canonical_quant_algo(config["quant_algo"])
    return QuantConfig(
        path=path,
        quantization=name,
        recipes=quantization_of(config),
        kv_cache_dtype=canonical_quant_algo(config.get("kv_cache_quant_algo"))
        or _kv_cache_format(config),
        layer_recipes=layer_formats,
        bits=_narrowest(map(_BITS.get, layer_formats or [name])) if name else None,
    )


def _parse_transformers(path: Path, config: Mapping[str, Any]) -> QuantConfig:
    """Parse a `quantization_config` in transformers' style, which was read from `path`."""
    groups_by_name = section(config, "config_groups")
    groups = [section(groups_by_name, name) for name in groups_by_name]
    schemes = [section(group, key) for group in groups for key in ("weights", "input_activations")]
    widths = [scheme.get("num_bits") for scheme in schemes if scheme]
    widths += [bits for bits in (4, 8) if config.get(f"load_in_{bits}bit")]
    alias_sets = {_integer_aliases(group) for group in groups}
    return QuantConfig(
        path=path,
        quantization=_weight_format(config, groups),
        recipes=quantization_of(config),
        kv_cache_dtype=_kv_cache_format(config),
        bits=_narrowest(widths or [config.get("bits")]),
        # An alias describes the checkpoint only if all its groups agree.
        aliases=alias_sets.pop() if len(alias_sets) == 1 else frozenset(),
    )


def _integer_aliases(group: Mapping[str, Any]) -> frozenset[str]:
    """Return names such as int4 and w4a16 for a compressed-tensors group with integer weights, or
    else none.

    TensorRT-LLM has no name for these formats, so this is what users write.
    """
    weights = section(group, "weights")
    if weights.get("type") != "int":
        return frozenset()
    weight_bits = weights.get("num_bits")
    activation_bits = section(group, "input_activations").get("num_bits", _UNQUANTISED)
    return frozenset((f"int{weight_bits}", f"w{weight_bits}a{activation_bits}"))


def _weight_format(config: Mapping[str, Any], groups: list[Mapping[str, Any]]) -> str | None:
    """Return TensorRT-LLM's name for the weight format of a `quantization_config`, or else its
    `quant_method`.

    `groups` are its compressed-tensors config groups. Return None if only the KV cache is
    quantised.
    """
    if is_mlx(config):
        return "mlx"
    method = canonical_quant_algo(config.get("quant_method"))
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
        formats = {_compressed_tensors_format(section(group, "weights")) for group in groups}
        if len(formats) > 1:
            return "mixed_precision"
        return next(iter(formats), None) or method
    return method


def _compressed_tensors_format(weights: Mapping[str, Any]) -> str | None:
    """Return TensorRT-LLM's name for a compressed-tensors weight scheme, or None unless it is FP8
    or NVFP4.
    """
    if _number_format(weights) != "fp8":
        return "nvfp4" if weights.get("strategy") == "tensor_group" else None
    name_by_strategy = {"channel": "fp8_per_channel_per_token", "block": "fp8_block_scales"}
    return name_by_strategy.get(str(weights.get("strategy")), "fp8")


def _kv_cache_format(config: Mapping[str, Any]) -> str | None:
    """Return the name of the format in a config's `kv_cache_scheme`, or None if it is absent or
    unknown.
    """
    if isinstance(config.get("kv_cache_scheme"), str):
        return canonical_quant_algo(config["kv_cache_scheme"])
    return _number_format(section(config, "kv_cache_scheme"))


def _number_format(scheme: Mapping[str, Any]) -> str | None:
    """Return "fp8", "nvfp4" or "int8" for a scheme's `type` and `num_bits`, or None for any
    other.
    """
    formats = {"float8": "fp8", "float4": "nvfp4", "int8": "int8"}
    return formats.get(f"{scheme.get('type')}{scheme.get('num_bits')}")
