"""How a checkpoint says that its numbers are rounded."""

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
    """`block` is the rows and columns that share a scale, where 0 is all of them.

    `scales` is their own format: "float", "e4m3" under one more scale, or "e8m0". An input's
    scales are found as it runs unless it is `static`; of "e4m3" ones, that is said of the outer.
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
CACHES = {"fp8": FP8, "fp8_e4m3": FP8, "nvfp4": NVFP4}


@dataclass(frozen=True)
class Modules:
    """A name stands for each module that has it among its dotted parts. Patterns match a start."""

    names: Sequence[str] = ()
    patterns: Sequence[str] = ()

    def among(self, modules: Collection[str]) -> set[str]:
        """Return those of the modules that are named or matched.

        All are matched in one call so that the time limit holds for a pattern, not for each match.
        """
        names = frozenset(self.names)
        selected = {module for module in modules if not names.isdisjoint(_spans(module))}
        for pattern in self.patterns:
            with input_limits.matching(f"the pattern {pattern!r} in the quantisation config"):
                selected.update(filter(re.compile(pattern).match, modules))
        return selected


def _spans(module: str) -> list[str]:
    """Return every run of consecutive dotted parts of the name."""
    parts = module.split(".")
    return [".".join(parts[start:end]) for start, end in combinations(range(len(parts) + 1), 2)]


ALL_MODULES = Modules(patterns=("",))


@dataclass(frozen=True)
class Recipe:
    """With no `targets` it is for every quantised module."""

    weights: Scheme
    inputs: Scheme | None = None
    targets: Modules | None = None


@dataclass(frozen=True)
class Quantization:
    """`layout` names the way that tensors are stored. Of `recipes`, the first that fits applies.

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
        """Whether the config declares a format that we read, if only for the KV cache."""
        return bool(self.layout) and not self.unknown

    def recipes_of(self, modules: Collection[str]) -> dict[str, Recipe]:
        """Return the first recipe that fits each module, for those modules that have one."""
        recipes: dict[str, Recipe] = {}
        for recipe in reversed(self.recipes):
            recipes |= dict.fromkeys((recipe.targets or ALL_MODULES).among(modules), recipe)
        return recipes


@dataclass(frozen=True)
class TensorFault:
    """`text` continues a sentence about `tensor`. Rotating or training explains an `unlike` one."""

    tensor: str
    text: str
    unlike: bool = False


@dataclass(frozen=True)
class Stretch:
    """An export's figures on consecutive tokens of a text, each summed over those tokens.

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
