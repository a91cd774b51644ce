"""The number format of each module, from a checkpoint's quantisation config."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from ..core.quantization import ALL_MODULES, FP8, NVFP4, Modules, Quantization, Recipe, Scheme

_PER_TOKEN = Scheme("float", 8, (1, 0))
_MXFP4, _MXFP8 = (Scheme("float", bits, (1, 32), "e8m0") for bits in (4, 8))
_WIDTHS = {"int": range(2, 9), "float": (4, 8)}


class _Unknown(Exception):
    """Names a format."""


def quantization_of(config: Mapping[str, Any]) -> Quantization:
    """What cannot be read is no error here: an engine may run it, and a baseline judge that."""
    method = "modelopt" if "quant_algo" in config else str(config.get("quant_method")).lower()
    if is_mlx(config):
        return Quantization("mlx", unknown="the format of Apple's MLX")
    try:
        if method not in _READERS:
            raise _Unknown(config.get("quant_method") or "bitsandbytes")
        return _READERS[method](config)
    except _Unknown as error:
        return Quantization(method, unknown=f"the format {error}")
    except (LookupError, TypeError, ValueError, AttributeError, re.error) as error:
        return Quantization(method, unknown=f"this config ({type(error).__name__}: {error})")


def is_mlx(config: Mapping[str, Any]) -> bool:
    """Return whether MLX wrote this config. It states bits and a group size, and no method."""
    has_method = "quant_method" in config or "quant_algo" in config
    return not has_method and "bits" in config and "group_size" in config


def _modules(written: Iterable[str] | None) -> Modules:
    """`re:` marks a regular expression, and `*` is a wildcard."""
    names, patterns = [], []
    for name in written or ():
        if name.startswith("re:"):
            patterns.append(re.compile(name[3:]).pattern)
        elif "*" in name:
            patterns.append(r"(.*\.)?" + ".*".join(map(re.escape, name.split("*"))) + r"(\.|$)")
        else:
            names.append(name)
    return Modules(tuple(names), tuple(patterns))


def _scheme(kind: str, bits: int, block: Iterable[int], **fields: Any) -> Scheme:
    rows, columns = block
    if bits not in _WIDTHS[kind]:
        raise _Unknown(f"{kind}{bits}")
    # A group of -1 is a whole row.
    return Scheme(kind, int(bits), (max(int(rows), 0), max(int(columns), 0)), **fields)


def _modelopt(config: Mapping[str, Any]) -> Quantization:
    layers = defaultdict[Recipe, list[str]](list)
    for name, own in (config.get("quantized_layers") or {}).items():
        layers[_algorithm({**config, **own})].append(name)
    recipes = [replace(recipe, targets=_modules(names)) for recipe, names in layers.items()]
    if not layers and str(config["quant_algo"]).upper() not in ("NONE", "NO_QUANT"):
        recipes.append(_algorithm(config))
    # An FP8 cache may be a plain cast, which has no scales.
    scaled = str(config.get("kv_cache_quant_algo")).upper() == "NVFP4"
    excluded = _modules(config.get("exclude_modules") or config.get("ignore"))
    targeted = _modules(config.get("quantized_layers")) if layers or not recipes else ALL_MODULES
    return Quantization("modelopt", tuple(recipes), excluded, scaled, targeted=targeted)


def _algorithm(config: Mapping[str, Any]) -> Recipe:
    name, group = str(config["quant_algo"]).upper(), config.get("group_size")
    nvfp4 = _scheme("float", 4, (1, group or 16), scales="e4m3", static=True)
    int4, int8 = _scheme("int", 4, (1, group or 128)), Scheme("int", 8, (1, 0))
    tiles = _scheme("float", 8, [group or 128] * 2), Scheme("float", 8, (1, 128))
    known = {
        "FP8": (FP8, FP8),
        "FP8_PER_CHANNEL_PER_TOKEN": (_PER_TOKEN, _PER_TOKEN),
        # Though its name says weights only, TensorRT-LLM runs it as FP8_BLOCK_SCALES.
        "FP8_PB_WO": tiles,
        "FP8_BLOCK_SCALES": tiles,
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
    if name not in known or config.get("has_zero_point"):
        raise _Unknown(name + " with zero points" * bool(config.get("has_zero_point")))
    return Recipe(*known[name])


def _compressed_tensors(config: Mapping[str, Any]) -> Quantization:
    # An export that quantises only its KV cache has no groups.
    groups = config.get("config_groups") or {}
    if not groups and not config.get("kv_cache_scheme"):
        raise _Unknown("compressed-tensors with no config_groups")
    recipes = []
    for group in groups.values():
        stored = group.get("format") or config.get("format")
        if not str(stored).endswith("-quantized") or group.get("output_activations"):
            raise _Unknown(f"compressed-tensors {stored}")
        inputs = group.get("input_activations")
        # The files do not tell a module's class.
        by_class = any(re.fullmatch(r"[A-Z]\w*", name) for name in group["targets"])
        targets = None if by_class else _modules(group["targets"])
        recipes.append(Recipe(_arguments(group["weights"]), inputs and _arguments(inputs), targets))
    if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise _Unknown(f"compressed-tensors {config['sparsity_config']['format']}")
    transforms = (config.get("transform_config") or {}).get("config_groups", {}).values()
    places = {step["location"] for transform in transforms for step in transform["apply"]}
    if places - {"weight_input", "weight_output"}:
        raise _Unknown("compressed-tensors with transforms at run time")
    cache = config.get("kv_cache_scheme") or {}
    blocks = [int(transform.get("head_dim") or 0) for transform in transforms]
    all_targets = [name for group in groups.values() for name in group["targets"]]
    return Quantization(
        "compressed-tensors",
        tuple(sorted(recipes, key=lambda recipe: recipe.targets is None)),
        _modules(config.get("ignore")),
        cache_scales=bool(cache) and cache.get("dynamic") is not True,
        rotated=bool(places),
        orthogonal=all("hadamard" in str(transform.get("type")) for transform in transforms),
        rotation_block=max(blocks) if blocks and all(blocks) else 0,
        targeted=ALL_MODULES if "Linear" in all_targets else _modules(all_targets),
    )


def _arguments(given: Mapping[str, Any]) -> Scheme:
    strategy, group = given["strategy"], (1, given.get("group_size"))
    blocks: dict[str, Any] = {"tensor": (0, 0), "channel": (1, 0), "token": (1, 0), "group": group}
    blocks |= {"tensor_group": group, "block": given.get("block_structure")}
    microscaled = given.get("scale_dtype") == "torch.uint8" or (
        (given["type"], given["num_bits"], strategy) == ("float", 4, "group")
    )
    return _scheme(
        given["type"],
        given["num_bits"],
        blocks[strategy],
        scales=NVFP4.scales if strategy == "tensor_group" else "e8m0" if microscaled else "float",
        symmetric=given.get("symmetric", True) is not False,
        static=given.get("dynamic") is not True,
    )


def _left_out(config: Mapping[str, Any], *more: str) -> Modules:
    named = config.get("modules_to_not_convert") or config.get("ignored_layers") or ()
    return _modules([*named, *more])


def _fp8(config: Mapping[str, Any]) -> Quantization:
    if config.get("fmt", "e4m3") != "e4m3":
        raise _Unknown(f"fp8 {config['fmt']}")
    weights = _scheme("float", 8, config.get("weight_block_size") or (0, 0))
    dynamic = replace(weights, block=(min(weights.block[0], 1), weights.block[1]))
    inputs = FP8 if config.get("activation_scheme") == "static" else dynamic
    return Quantization("fp8", (Recipe(weights, inputs),), _left_out(config))


def _mxfp4(config: Mapping[str, Any]) -> Quantization:
    experts = Modules(("experts",))
    return Quantization("mxfp4", (Recipe(_MXFP4),), _left_out(config), targeted=experts)


def _integers(config: Mapping[str, Any]) -> Quantization:
    """GPTQ and AWQ. GPTQModel's `dynamic` changes modules by pattern, and `-:` leaves them out."""
    method = str(config["quant_method"]).lower()
    own = config.get("version") if method == "awq" else config.get("checkpoint_format")
    layout = {"gemm": "awq"}.get(str(own).lower(), own) or method
    if layout not in ("awq", "gptq", "gptq_v2"):
        raise _Unknown(f"{method} {own}")

    def recipe(given: Mapping[str, Any], targets: Modules | None) -> Recipe:
        symmetric = given.get("sym", method == "gptq" or not given.get("zero_point", True))
        block = 1, given.get("group_size", 128)
        return Recipe(_scheme("int", given["bits"], block, symmetric=symmetric), None, targets)

    dynamic = config.get("dynamic") or {}
    recipes = [
        recipe({**config, **changes}, _modules([f"re:{pattern.removeprefix('+:')}"]))
        for pattern, changes in dynamic.items()
        if not pattern.startswith("-:")
    ]
    excluded = _left_out(config, *(f"re:{p[2:]}" for p in dynamic if p.startswith("-:")))
    listed = [name for step in config.get("modules_in_block_to_quantize") or () for name in step]
    targeted = _modules(listed) if listed else ALL_MODULES
    return Quantization(layout, (*recipes, recipe(config, None)), excluded, targeted=targeted)


_READERS = {
    "modelopt": _modelopt,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "mxfp4": _mxfp4,
    "gptq": _integers,
    "awq": _integers,
}
