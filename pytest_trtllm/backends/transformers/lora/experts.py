"""LoRA on the experts and routers of a mixture, for both the engine and the oracle.

An expert sees only the tokens that were routed to it, so a hook on it cannot tell which request a
token belongs to, and PEFT has no mixed batches for stacked experts. Instead the module that takes
the whole batch runs once more for each adapter, with that adapter merged into a copy of its
weights, and each row keeps the output of its own adapter.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import torch

from ....core.lora import last_part

if TYPE_CHECKING:
    from .changes import LoraUpdate

# Mixtral's and Phi's names for an expert's projections.
_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_ROUTERS = ("gate", "router")


@dataclass(frozen=True)
class Matrix:
    """Where one expert's projection, or a router's, is stored. `size` is [outputs, inputs].

    `host` names the module that takes the whole batch, and `parameter` is a path below it. In a
    stack of experts, the matrix is the `rows` of the entry `expert`.
    """

    host: str
    parameter: str
    size: tuple[int, ...]
    expert: int | None = None
    transposed: bool = False
    rows: tuple[int | None, ...] = (None,)

    def view(self, weight: Any) -> Any:
        """Return the part of the parameter's value that is this matrix, as [outputs, inputs]."""
        matrix = weight if self.expert is None else weight[self.expert]
        return (matrix.T if self.transposed else matrix)[slice(*self.rows)]


class Mixture:
    """An index of the matrices of a model's experts and routers, however transformers stores them.

    transformers 4 has a linear layer for each projection of each expert. transformers 5 stacks the
    experts in one parameter, in which the gate and up projections are fused.
    """

    def __init__(self, model: Any) -> None:
        self._matrices: dict[tuple[str, int | None, str], Matrix] = {}
        for name, module in model.named_modules():
            for projection, expert, matrix in _matrices_of(name, module):
                self._matrices[_layer_number(name), expert, projection] = matrix

    def find(self, module: str, expert: int | None, projection: str) -> Matrix | None:
        """Return an expert's projection in the layer that the name `module` is in, or None if
        absent.

        For a router, `expert` is None and `projection` is the router's name.
        """
        return self._matrices.get(
            (_layer_number(module), expert, _PROJECTIONS.get(projection, projection))
        )

    def count(self, module: str) -> int:
        """Return how many experts there are in the layer that the name `module` is in."""
        count = 0
        while self.find(module, count, "down_proj"):
            count += 1
        return count

    def parts(self, module: str, expert: int, parameter: str) -> list[Matrix]:
        """Return the matrices whose rows, in order, are an expert's entry in a stacked `parameter`.

        That is the entry itself, or the gate and up projections where this model keeps them apart.
        The layer is the one that the name `module` is in.
        """
        if matrix := self.find(module, expert, parameter):
            return [matrix]
        halves = ("gate_proj", "up_proj") if parameter == "gate_up_proj" else ()
        return [matrix for half in halves if (matrix := self.find(module, expert, half))]


def _layer_number(module: str) -> str:
    """Return the layer number in a module's dotted name, or "" if it has none.

    Releases of transformers differ in the names around it.
    """
    number = re.search(r"\.(\d+)\.", module)
    return number[1] if number else ""


def _matrices_of(name: str, module: Any) -> Iterator[tuple[str, int | None, Matrix]]:
    """Yield the projection's name, the expert's index and the matrix for each one in `module`.

    Only a layer's experts, or a router that is not a linear layer, yield any. A router's index is
    None.
    """
    weight: Any = getattr(module, "weight", None)
    if last_part(name) in _ROUTERS and torch.is_tensor(weight):
        # A router that is a linear layer is adapted like any other.
        if weight.ndim == 2 and not isinstance(module, torch.nn.Linear):
            yield last_part(name), None, Matrix(name, "weight", tuple(weight.shape))
    elif last_part(name) == "experts" and isinstance(module, torch.nn.ModuleList):
        block = name.removesuffix(".experts")
        for path, weight in module.named_parameters():
            if match := re.fullmatch(r"(\d+)\.(\w+)\.weight", path):
                matrix = Matrix(block, f"experts.{path}", tuple(weight.shape))
                yield _PROJECTIONS.get(match[2], match[2]), int(match[1]), matrix
    # Only experts with transformers' common interface say how they are laid out.
    elif last_part(name) == "experts" and hasattr(module, "is_transposed"):
        for path, weight in module.named_parameters(recurse=False):
            if weight.ndim == 3:
                yield from _stacked_matrices(name, module, path)


def _stacked_matrices(name: str, experts: Any, path: str) -> Iterator[tuple[str, int, Matrix]]:
    """Yield the projection's name, the expert's index and the matrix for the 3-D parameter `path`.

    A fused gate_up_proj is yielded whole, and also as its gate and up halves.
    """
    count, outputs, inputs = experts.get_parameter(path).shape
    if experts.is_transposed:
        outputs, inputs = inputs, outputs
    half = outputs // 2
    halves: dict[str, tuple[int | None, ...]] = {"gate_proj": (half,), "up_proj": (half, None)}
    if not getattr(experts, "is_concatenated", not experts.is_transposed):
        halves = {"gate_proj": (0, None, 2), "up_proj": (1, None, 2)}
    for expert in range(count):
        unsplit = Matrix(name, path, (outputs, inputs), expert, experts.is_transposed)
        yield path, expert, unsplit
        if path == "gate_up_proj":
            for projection, rows in halves.items():
                yield projection, expert, replace(unsplit, size=(half, inputs), rows=rows)


class MergedAdapters:
    """Applies the LoRA changes to experts and routers, each to the rows of its own adapter."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._hooks: list[Any] = []

    @property
    def in_use(self) -> bool:
        """Return whether any row of the current batch has an adapter on experts or routers."""
        return bool(self._hooks)

    def use(self, adapters: Sequence[Any], changes: Mapping[Any, Mapping[str, LoraUpdate]]) -> None:
        """Hook the experts and routers so that each row gets its adapter in the next forward
        passes.

        `adapters` identifies each row's adapter, and `changes` has those of each adapter by module
        name.
        """
        while self._hooks:
            self._hooks.pop().remove()
        for adapter, by_module in changes.items():
            rows = [row for row, used in enumerate(adapters) if used == adapter]
            by_host = defaultdict(list)
            for change in by_module.values():
                if change.matrix:
                    by_host[change.matrix.host].append(change)
            for name, hosted in by_host.items():
                hook = partial(_run_merged, hosted, rows, len(adapters))
                # First, so that a hook which scales the module's output scales these rows too.
                host = self._model.get_submodule(name)
                self._hooks.append(host.register_forward_hook(hook, prepend=True, with_kwargs=True))


def _run_merged(
    changes: Sequence[LoraUpdate],
    rows: list[int],
    batch_size: int,
    host: Any,
    args: Any,
    kwargs: Any,
    output: Any,
) -> Any:
    """Return the host module's output, with `rows` from a second run with the changes merged in.

    It is the host's forward hook. The changes go into temporary copies of the weights.
    """
    merged: dict[str, Any] = {}
    for change in changes:
        if matrix := change.matrix:
            if matrix.parameter not in merged:
                merged[matrix.parameter] = host.get_parameter(matrix.parameter).detach().clone()
            weight = matrix.view(merged[matrix.parameter])
            up, down = (half.to(weight.device, torch.float32) for half in (change.up, change.down))
            weight.copy_(torch.addmm(weight.float(), up, down, alpha=change.scale))
    with ExitStack() as swaps:
        for path, weight in merged.items():
            owner, _, name = path.rpartition(".")
            swaps.enter_context(patch.dict(host.get_submodule(owner)._parameters, {name: weight}))
        adapted = host.forward(*args, **kwargs)
    if isinstance(output, tuple):
        pairs = zip(output, adapted, strict=True)
        return tuple(_with_rows(plain, changed, rows, batch_size) for plain, changed in pairs)
    return _with_rows(output, adapted, rows, batch_size)


def _with_rows(plain: Any, adapted: Any, rows: list[int], batch_size: int) -> Any:
    """Return `plain` with `rows` from `adapted`. Rows and positions may be folded into one axis."""
    if not torch.is_tensor(plain):
        return plain
    mixed = plain.reshape(batch_size, -1).clone()
    mixed[rows] = adapted.reshape(batch_size, -1)[rows]
    return mixed.reshape(plain.shape)
