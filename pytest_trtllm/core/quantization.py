"""How a checkpoint says that its numbers are rounded."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Literal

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

    @cached_property
    def _compiled(self) -> tuple[frozenset[str], list[re.Pattern[str]]]:
        return frozenset(self.names), [re.compile(pattern) for pattern in self.patterns]

    def __contains__(self, module: str) -> bool:
        (names, patterns), parts = self._compiled, module.split(".")
        spans = combinations(range(len(parts) + 1), 2)
        named = any(".".join(parts[start:end]) in names for start, end in spans)
        return named or any(pattern.match(module) for pattern in patterns)


@dataclass(frozen=True)
class Recipe:
    """With no `targets` it is for every quantised module."""

    weights: Scheme
    inputs: Scheme | None = None
    targets: Modules | None = None


@dataclass(frozen=True)
class Quantization:
    """`layout` names the way that tensors are stored. Of `recipes`, the first that fits applies.

    `cache_scales` says that each layer must have its KV cache's. `unknown` names what cannot be
    read, if anything.
    """

    layout: str = ""
    recipes: Sequence[Recipe] = ()
    excluded: Modules = Modules()
    cache_scales: bool = False
    rotated: bool = False
    unknown: str = ""

    @property
    def readable(self) -> bool:
        """Whether the config declares a format that we read, if only for the KV cache."""
        return bool(self.layout) and not self.unknown

    def recipe(self, module: str) -> Recipe | None:
        return next((r for r in self.recipes if r.targets is None or module in r.targets), None)


@dataclass(frozen=True)
class TensorFault:
    """`text` continues a sentence about `tensor`. Rotating or training explains an `unlike` one."""

    tensor: str
    text: str
    unlike: bool = False
