"""Working out the number format of each module from a checkpoint's quantisation config."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from ..core.quantization import ALL_MODULES, FP8, NVFP4, Modules, Quantization, Recipe, Scheme

_PER_TOKEN = Scheme("float", 8, (1, 0))
_MXFP4 = Scheme("float", 4, (1, 32), "e8m0")
_MXFP8 = Scheme("float", 8, (1, 32), "e8m0")
_WIDTHS = {"int": range(2, 9), "float": (4, 8)}


class _UnknownFormat(Exception):
    """Raised for a quantisation format that we cannot decode. Its message is the format's name."""


def quantization_of(config: Mapping[str, Any]) -> Quantization:
    """Return the number formats, module by module, that a checkpoint's quantisation config
    describes.

    A config that we cannot interpret gives a result whose `unknown` says why. That is no error, as
    an engine may still run the checkpoint, and be judged against a baseline.
    """
    method = "modelopt" if "quant_algo" in config else str(config.get("quant_method")).lower()
    if is_mlx(config):
        return Quantization("mlx", unknown="the format of Apple's MLX")
    try:
        if method not in _PARSERS:
            raise _UnknownFormat(config.get("quant_method") or "bitsandbytes")
        return _PARSERS[method](config)
    except _UnknownFormat as error:
        return Quantization(method, unknown=f"the format {error}")
    except (LookupError, TypeError, ValueError, AttributeError, re.error) as error:
        return Quantization(method, unknown=f"this config ({type(error).__name__}: {error})")


def is_mlx(config: Mapping[str, Any]) -> bool:
    """Return whether Apple's MLX wrote this config, which then has bits and a group size but no
    method.
    """
    has_method = "quant_method" in config or "quant_algo" in config
    return not has_method and "bits" in config and "group_size" in config


def _parse_modules(entries: Iterable[str] | None) -> Modules:
    """Return the selection of modules that a config's list of names describes.

    A name that begins with `re:` is a regular expression, and in any other `*` is a wildcard.
    """
    names, patterns = [], []
    for name in entries or ():
        if name.startswith("re:"):
            patterns.append(re.compile(name.removeprefix("re:")).pattern)
        elif "*" in name:
            patterns.append(r"(.*\.)?" + ".*".join(map(re.escape, name.split("*"))) + r"(\.|$)")
        else:
            names.append(name)
    return Modules(tuple(names), tuple(patterns))


def _make_scheme(kind: str, bits: int, block: Iterable[int], **fields: Any) -> Scheme:
    """Return a Scheme of "int" or "float" numbers, where `block` is the rows and columns that share
    a scale.

    `fields` are its other fields. A bit width that we cannot decode raises _UnknownFormat.
    """
    rows, columns = block
    if bits not in _WIDTHS[kind]:
        raise _UnknownFormat(f"{kind}{bits}")
    # Configs write a group size of -1 for a whole row, which a Scheme writes as 0.
    return Scheme(kind, int(bits), (max(int(rows), 0), max(int(columns), 0)), **fields)


def _parse_modelopt(config: Mapping[str, Any]) -> Quantization:
    """Return the formats in a ModelOpt config: one for the whole model, or one for each layer."""
    layers = config.get("quantized_layers") or {}
    names_by_recipe = defaultdict[Recipe, list[str]](list)
    for name, layer_config in layers.items():
        names_by_recipe[_modelopt_recipe({**config, **layer_config})].append(name)
    recipes = [
        replace(recipe, targets=_parse_modules(names)) for recipe, names in names_by_recipe.items()
    ]
    targeted = _parse_modules(layers)
    if not layers and str(config["quant_algo"]).upper() not in ("NONE", "NO_QUANT"):
        recipes.append(_modelopt_recipe(config))
        targeted = ALL_MODULES
    # Only an NVFP4 cache must have scales. An FP8 cache may be a plain cast.
    has_cache_scales = str(config.get("kv_cache_quant_algo")).upper() == "NVFP4"
    excluded = _parse_modules(config.get("exclude_modules") or config.get("ignore"))
    return Quantization("modelopt", tuple(recipes), excluded, has_cache_scales, targeted=targeted)


def _modelopt_recipe(config: Mapping[str, Any]) -> Recipe:
    """Return the weight and activation formats of a ModelOpt `quant_algo`, or raise
    _UnknownFormat.
    """
    name = str(config["quant_algo"]).upper()
    group_size = config.get("group_size")
    nvfp4 = _make_scheme("float", 4, (1, group_size or 16), scales="e4m3", static=True)
    int4 = _make_scheme("int", 4, (1, group_size or 128))
    int8 = Scheme("int", 8, (1, 0))
    tile = group_size or 128
    block_scaled = _make_scheme("float", 8, (tile, tile)), Scheme("float", 8, (1, 128))
    # The scheme of the weights, and that of the input activations if they are quantised.
    schemes = {
        "FP8": (FP8, FP8),
        "FP8_PER_CHANNEL_PER_TOKEN": (_PER_TOKEN, _PER_TOKEN),
        # Though its name says weights only, TensorRT-LLM runs it as FP8_BLOCK_SCALES.
        "FP8_PB_WO": block_scaled,
        "FP8_BLOCK_SCALES": block_scaled,
        "MXFP8": (_MXFP8, _MXFP8),
        "NVFP4": (nvfp4, nvfp4),
        "NVFP4_AWQ": (nvfp4, nvfp4),
        "W4A16_NVFP4": (nvfp4, None),
        "W4A16_MXFP4": (_MXFP4, None),
        "W4A16_AWQ": (int4, None),
        "W4A8_AWQ": (int4, FP8),
        "W8A16": (int8, None),
        "W8A8_SQ_PER_CHANNEL": (int8, Scheme("int", 8, static=True)),
    }
    if config.get("has_zero_point"):
        raise _UnknownFormat(f"{name} with zero points")
    if name not in schemes:
        raise _UnknownFormat(name)
    return Recipe(*schemes[name])


def _parse_compressed_tensors(config: Mapping[str, Any]) -> Quantization:
    """Return the formats and weight rotations in a compressed-tensors config.

    Sparse storage, and transforms that apply at run time, raise _UnknownFormat.
    """
    # An export that quantises only its KV cache has no groups.
    groups = config.get("config_groups") or {}
    if not groups and not config.get("kv_cache_scheme"):
        raise _UnknownFormat("compressed-tensors with no config_groups")
    recipes = [_compressed_tensors_recipe(group, config.get("format")) for group in groups.values()]
    sparsity = (config.get("sparsity_config") or {}).get("format", "dense")
    if sparsity != "dense":
        raise _UnknownFormat(f"compressed-tensors {sparsity}")
    transforms = (config.get("transform_config") or {}).get("config_groups", {}).values()
    locations = {step["location"] for transform in transforms for step in transform["apply"]}
    if locations - {"weight_input", "weight_output"}:
        raise _UnknownFormat("compressed-tensors with transforms at run time")
    cache_scheme = config.get("kv_cache_scheme") or {}
    block_sizes = [int(transform.get("head_dim") or 0) for transform in transforms]
    all_targets = [name for group in groups.values() for name in group["targets"]]
    return Quantization(
        "compressed-tensors",
        # The first recipe that fits a module applies, so those for every module go last.
        tuple(sorted(recipes, key=lambda recipe: recipe.targets is None)),
        _parse_modules(config.get("ignore")),
        cache_scales=bool(cache_scheme) and cache_scheme.get("dynamic") is not True,
        rotated=bool(locations),
        orthogonal=all("hadamard" in str(transform.get("type")) for transform in transforms),
        rotation_block=max(block_sizes) if block_sizes and all(block_sizes) else 0,
        targeted=ALL_MODULES if "Linear" in all_targets else _parse_modules(all_targets),
    )


def _compressed_tensors_recipe(group: Mapping[str, Any], default_storage: Any) -> Recipe:
    """Return the formats and target modules of one config group of compressed-tensors.

    `default_storage` is the config's `format`, for a group that states none.
    """
    storage = group.get("format") or default_storage
    if not str(storage).endswith("-quantized") or group.get("output_activations"):
        raise _UnknownFormat(f"compressed-tensors {storage}")
    # The tensor files do not record a module's class, so a class name targets every module.
    by_class = any(re.fullmatch(r"[A-Z]\w*", name) for name in group["targets"])
    targets = None if by_class else _parse_modules(group["targets"])
    weights = _compressed_tensors_scheme(group["weights"])
    inputs = group.get("input_activations")
    return Recipe(weights, _compressed_tensors_scheme(inputs) if inputs else None, targets)


def _compressed_tensors_scheme(arguments: Mapping[str, Any]) -> Scheme:
    """Return the number format that a compressed-tensors group gives its weights or activations."""
    strategy = arguments["strategy"]
    group = (1, arguments.get("group_size"))
    block_by_strategy: dict[str, Any] = {
        "tensor": (0, 0),
        "channel": (1, 0),
        "token": (1, 0),
        "group": group,
        "tensor_group": group,
        "block": arguments.get("block_structure"),
    }
    kind, bits = arguments["type"], arguments["num_bits"]
    is_mxfp4 = (kind, bits, strategy) == ("float", 4, "group")
    if strategy == "tensor_group":
        scales = NVFP4.scales
    elif is_mxfp4 or arguments.get("scale_dtype") == "torch.uint8":
        scales = "e8m0"
    else:
        scales = "float"
    return _make_scheme(
        kind,
        bits,
        block_by_strategy[strategy],
        scales=scales,
        symmetric=arguments.get("symmetric", True) is not False,
        static=arguments.get("dynamic") is not True,
    )


def _excluded_modules(config: Mapping[str, Any], *extra_names: str) -> Modules:
    """Return the modules that a config leaves unquantised, together with those that `extra_names`
    selects.
    """
    names = config.get("modules_to_not_convert") or config.get("ignored_layers") or ()
    return _parse_modules([*names, *extra_names])


def _parse_fp8(config: Mapping[str, Any]) -> Quantization:
    """Return the formats in a config whose `quant_method` is fp8, with scales for each tensor or
    block.
    """
    if config.get("fmt", "e4m3") != "e4m3":
        raise _UnknownFormat(f"fp8 {config['fmt']}")
    weights = _make_scheme("float", 8, config.get("weight_block_size") or (0, 0))
    # With block scales, dynamic activations have a scale for each token and block of columns.
    rows, columns = weights.block
    dynamic = replace(weights, block=(min(rows, 1), columns))
    inputs = FP8 if config.get("activation_scheme") == "static" else dynamic
    return Quantization("fp8", (Recipe(weights, inputs),), _excluded_modules(config))


def _parse_mxfp4(config: Mapping[str, Any]) -> Quantization:
    """Return the formats in a config whose `quant_method` is mxfp4, which quantises only the
    experts' weights.
    """
    experts = Modules(("experts",))
    return Quantization("mxfp4", (Recipe(_MXFP4),), _excluded_modules(config), targeted=experts)


def _parse_gptq_or_awq(config: Mapping[str, Any]) -> Quantization:
    """Return the integer weight formats in a GPTQ or AWQ config.

    GPTQModel's `dynamic` section overrides the settings of the modules that match a pattern, or
    leaves them unquantised if the pattern begins with `-:`.
    """
    method = str(config["quant_method"]).lower()
    variant = config.get("version") if method == "awq" else config.get("checkpoint_format")
    layout = "awq" if str(variant).lower() == "gemm" else variant or method
    if layout not in ("awq", "gptq", "gptq_v2"):
        raise _UnknownFormat(f"{method} {variant}")

    def make_recipe(settings: Mapping[str, Any], targets: Modules | None) -> Recipe:
        """Return a weight-only integer recipe with these settings' bits, group and symmetry."""
        symmetric = settings.get("sym", method == "gptq" or not settings.get("zero_point", True))
        block = 1, settings.get("group_size", 128)
        weights = _make_scheme("int", settings["bits"], block, symmetric=symmetric)
        return Recipe(weights, None, targets)

    recipes, excluded_patterns = [], []
    for pattern, overrides in (config.get("dynamic") or {}).items():
        if pattern.startswith("-:"):
            excluded_patterns.append(f"re:{pattern.removeprefix('-:')}")
        else:
            targets = _parse_modules([f"re:{pattern.removeprefix('+:')}"])
            recipes.append(make_recipe({**config, **overrides}, targets))
    excluded = _excluded_modules(config, *excluded_patterns)
    steps = config.get("modules_in_block_to_quantize") or ()
    target_names = [name for step in steps for name in step]
    targeted = _parse_modules(target_names) if target_names else ALL_MODULES
    recipes.append(make_recipe(config, None))
    return Quantization(layout, tuple(recipes), excluded, targeted=targeted)


_PARSERS = {
    "modelopt": _parse_modelopt,
    "compressed-tensors": _parse_compressed_tensors,
    "fp8": _parse_fp8,
    "mxfp4": _parse_mxfp4,
    "gptq": _parse_gptq_or_awq,
    "awq": _parse_gptq_or_awq,
}
