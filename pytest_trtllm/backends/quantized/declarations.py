"""Checks that an export's tensors are stored as its config declares and as engines require."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

from ...core.quantization import Modules, TensorFault
from . import layouts
from .checkpoint import Checkpoint, shared_name

# The files do not give a module's class. These names are linear layers in every family, unlike
# embeddings, routers and convolutions, which a config's "Linear" does not cover.
_LINEAR = re.compile(
    r"\.((q|k|v|o|qkv|gate|up|down|gate_up)_proj|query_key_value|dense(_h_to_4h|_4h_to_h)?|fc[12])"
    r"\.weight$"
)
# The matrices that engines concatenate into one, and the name of the result.
_FUSED = {
    "q_proj": "qkv_proj",
    "k_proj": "qkv_proj",
    "v_proj": "qkv_proj",
    "gate_proj": "gate_up_proj",
    "up_proj": "gate_up_proj",
}
# A global scale may have been stored in bfloat16.
_MAX_SCALE_RATIO = 1.01


def is_positive(scale: Any) -> bool:
    """Return whether every value of the tensor is finite and above zero."""
    return bool(scale.float().log().isfinite().all())


def cache_faults(export: Checkpoint) -> Iterator[TensorFault]:
    """Yield a fault for each KV cache scale that is missing or cannot be used."""
    modules = (entry.module for entry in export.entries.values())
    attentions = {name.removesuffix(".k_proj") for name in modules if name.endswith(".k_proj")}
    # Only stacks of layers that have some scale need them all, so not a vision tower.
    stacks = {_without_numbers(name) for name, _ in export.cache_scales}
    if not stacks and export.quantization.cache_scales:
        stacks = set(map(_without_numbers, attentions))
    for attention in sorted(name for name in attentions if _without_numbers(name) in stacks):
        for part in "kv":
            if (attention, part) not in export.cache_scales:
                yield TensorFault(f"{attention}.{part}_scale", "is missing")
    for name in export.cache_scales.values():
        if not is_positive(export.tensor(name)):
            yield TensorFault(name, "is zero, negative, NaN or infinite")


def unquantised_faults(export: Checkpoint, names: Collection[str]) -> Iterator[TensorFault]:
    """Yield a fault for each of these linear layers that the config says is quantised, and is not.

    An engine builds its layers from the config, and then fails to load them or casts the weights.
    """
    quantization = export.quantization
    if not quantization.recipes:
        return
    quantised = {name for name, entry in export.entries.items() if export.recipe(entry)}
    if not quantised:
        yield TensorFault("config.json", "declares a format that no tensor has")
        return
    quantised_kinds = set(map(_without_numbers, quantised))
    unquantised = [
        export.entries[name]
        for name in names
        if name not in quantised
        and export.dimensions(name) == 2
        and (_LINEAR.search(name) or _without_numbers(name) in quantised_kinds)
    ]
    targeted = quantization.targeted.among([entry.module for entry in unquantised])
    excused = _excluded_under_any_name(targeted, quantization.excluded, quantization.layout)
    for entry in unquantised:
        if entry.module in targeted - excused:
            dtype = export.tensor(entry.parts["weight"]).dtype
            yield TensorFault(entry.label, f"is stored as {dtype}, though the config quantises it")


def _excluded_under_any_name(modules: Collection[str], excluded: Modules, layout: str) -> set[str]:
    """Return those of the modules that the config excludes, under any name that they may have.

    Exporters write the names of the model in memory, and transformers renames some when it saves.
    """
    unwrapped = Modules(tuple(map(shared_name, excluded.names)), excluded.patterns)
    aliases = {module: _aliases(module) for module in modules}
    matched = unwrapped.among(set().union(*aliases.values()))
    # The loaders of these formats take an excluded name for a substring.
    substrings = excluded.names if layout in ("awq", "fp8") else ()
    return {
        module
        for module in modules
        if aliases[module] & matched or any(text in module for text in substrings)
    }


def _aliases(module: str) -> set[str]:
    """Return the names that a config may use for a module: stored, fused, or in a loaded model."""
    bare = shared_name(module).replace("block_sparse_moe", "mlp")
    parent, _, last = module.rpartition(".")
    fused = f"{parent}.{_FUSED.get(last, last)}"
    return {module, fused, f"model.{bare}", f"model.language_model.{bare}"}


def fusion_faults(export: Checkpoint, damaged: Collection[str]) -> Iterator[TensorFault]:
    """Yield a fault for NVFP4 matrices that engines fuse, where their global scales differ.

    Most kernels take one global scale for the fused matrix, and so misread all but one of its
    parts. Matrices whose labels are in `damaged` have been reported already.
    """
    groups = defaultdict[tuple[str, str], dict[str, float]](dict)
    for name, entry in export.entries.items():
        parent, _, last = name.removesuffix(".weight").rpartition(".")
        recipe = export.recipe(entry) if last in _FUSED and entry.label not in damaged else None
        if recipe and recipe.weights.scales == "e4m3":
            scale = layouts.static_scale(export.parts(entry), "weight", "weight_scale_2")
            groups[parent, _FUSED[last]][entry.label] = float(scale)
    for scales in groups.values():
        if max(scales.values()) > _MAX_SCALE_RATIO * min(scales.values()):
            (first, first_scale), *others = scales.items()
            listed = " and ".join(f"{label} has {scale:.3g}" for label, scale in others)
            yield TensorFault(
                first,
                f"has the global scale {first_scale:.3g} while {listed}, but engines fuse these "
                "matrices under one scale",
            )


def _without_numbers(name: str) -> str:
    """Return a name without its digits, so that it is the same for every layer and expert."""
    return re.sub(r"\d+", "", name)
