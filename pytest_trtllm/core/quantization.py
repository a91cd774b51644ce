"""Quantisation formats as a checkpoint declares them, and the results of checking an export."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Literal

from . import input_limits

# What a comparison of tensors covers: every tensor's values, only the structure of every tensor,
# or only the values of the components that generating text does not use.
Scope = Literal["values", "structure", "components"]


@dataclass(frozen=True)
class Scheme:
    """A quantised number format, of the `kind` "int" or "float" and with so many `bits`.

    `block` is the rows and columns that share a scale, where 0 is all of them. `scales` is the
    scales' own format: "float", "e4m3" under one global scale, or "e8m0". Unless `symmetric`, there
    are zero points too. The scales of an input are computed as it runs, unless it is `static`; with
    "e4m3" scales, that applies to the global one.
    """

    kind: str
    bits: int
    block: Sequence[int] = (0, 0)
    scales: str = "float"
    symmetric: bool = True
    static: bool = False

    def __str__(self) -> str:
        family = {"e4m3": "NV", "e8m0": "MX"}.get(self.scales, "")
        return f"{family}{'INT' if self.kind == 'int' else 'FP'}{self.bits}"


FP8 = Scheme("float", 8, static=True)
NVFP4 = Scheme("float", 4, (1, 16), "e4m3", static=True)
# The formats of a KV cache, by the values of `kv_cache_dtype`.
CACHES = {"fp8": FP8, "fp8_e4m3": FP8, "nvfp4": NVFP4}
# What an engine may quantise as it runs, and so what a noise floor may simulate or leave out.
ACTIVATIONS, KV_CACHE = "activations", "KV cache"


@dataclass(frozen=True)
class Modules:
    """A selection of a model's modules, as a quantisation config gives it.

    Each of `names` selects the modules that have it among their dotted parts. Each of `patterns` is
    a regular expression, and selects those whose names start with a match.
    """

    names: Sequence[str] = ()
    patterns: Sequence[str] = ()

    def among(self, modules: Collection[str]) -> set[str]:
        """Return those of the module names that this selection includes.

        All are matched in one call, so that the time limit applies to a pattern and not to each
        match.
        """
        names = frozenset(self.names)
        selected = {module for module in modules if not names.isdisjoint(_spans(module))}
        for pattern in self.patterns:
            with input_limits.pattern_time_limit(
                f"the pattern {pattern!r} in the quantisation config"
            ):
                selected.update(filter(re.compile(pattern).match, modules))
        return selected


def _spans(module: str) -> list[str]:
    """Return every run of consecutive dotted parts of a name: "a", "a.b" and "b" for "a.b"."""
    parts = module.split(".")
    return [".".join(parts[start:end]) for start, end in combinations(range(len(parts) + 1), 2)]


ALL_MODULES = Modules(patterns=("",))


@dataclass(frozen=True)
class Recipe:
    """The formats of some modules' weights and of their inputs, which are unquantised if None.

    It applies to `targets`, or to every quantised module if that is None.
    """

    weights: Scheme
    inputs: Scheme | None = None
    targets: Modules | None = None


@dataclass(frozen=True)
class Quantization:
    """What a checkpoint's config says about its quantisation. The default is none.

    `layout` names the way that tensors are stored. Of `recipes`, the first that fits applies.
    The config says that the linear layers in `targeted` are quantised, unless they are `excluded`.
    `cache_scales` says that each layer must have its KV cache's scales. `rotated` says that the
    config declares a rotation, and `orthogonal` that every such transform preserves lengths.
    `rotation_block` is the most channels that one rotation mixes, where 0 is all of them.
    `unknown` names what cannot be read, if anything.

    With `own_rounding`, the export only says which modules have which format. Their values are the
    original's rounded to the nearest code, and activation scales are taken from the activations.
    """

    layout: str = ""
    recipes: Sequence[Recipe] = ()
    excluded: Modules = Modules()
    cache_scales: bool = False
    rotated: bool = False
    unknown: str = ""
    targeted: Modules = ALL_MODULES
    orthogonal: bool = False
    rotation_block: int = 0
    own_rounding: bool = False

    @property
    def readable(self) -> bool:
        """Return whether the config declares a format that we read, if only for the KV cache."""
        return bool(self.layout) and not self.unknown

    def recipes_of(self, modules: Collection[str]) -> dict[str, Recipe]:
        """Return the first recipe that fits each module, for those modules that have one."""
        recipes: dict[str, Recipe] = {}
        for recipe in reversed(self.recipes):
            recipes |= dict.fromkeys((recipe.targets or ALL_MODULES).among(modules), recipe)
        return recipes


@dataclass(frozen=True)
class TensorFault:
    """Damage to one tensor of an export. `text` continues a sentence that starts with `tensor`.

    `unlike` says that its values merely differ from the original's, which a rotation or further
    training would explain too.
    """

    tensor: str
    text: str
    unlike: bool = False


@dataclass(frozen=True)
class Stretch:
    """An export's metrics on consecutive tokens of a text, each summed over those tokens.

    `kl` is the KL divergence from the original, and `same` counts the tokens at which both have
    the same top-1. `before` and `after` are the negative log-likelihoods of the original and of
    the export. The others are of our own rounding of the original to the export's format, with
    its activations and KV cache or of the weights alone. They are 0 unless it is quantised.
    """

    tokens: int
    kl: float
    same: float
    before: float
    after: float
    rounding_kl: float = 0.0
    rounding_after: float = 0.0
    weight_rounding_kl: float = 0.0
