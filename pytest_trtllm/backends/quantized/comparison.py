"""An export held against its original, a layer at a time and with a few tensors in memory.

AWQ and SmoothQuant multiply a matrix's columns, and divide the norm or the rows of the matrix that
feeds it. So a changed norm or row is a fault unless such columns make up for it.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from ...core.components import MTP_HEAD, components_of, is_redundant
from ...core.deployment import ModelShape
from ...core.errors import Unsupported
from ...core.quantization import Scope, TensorFault
from . import declarations, layouts, matrices, rotation
from .checkpoint import HEAD, Checkpoint, Entry
from .layouts import OUTPUT_PROJECTION, Damaged, Weight
from .matrices import SLACK, Pair, Unlike

_LAYER = re.compile(r".*?\b(\d+)(?=\.)|")
# A row's scale may be off by this much, or by its matrix's error if that is more.
_ROW = 0.05


@torch.no_grad()
def compare(
    original: Checkpoint, export: Checkpoint, shape: ModelShape, scope: Scope = "values"
) -> tuple[int, list[TensorFault]]:
    """Return how many matrices of the export were checked, and the faults."""
    components = _components(original, shape) | _components(export, shape)
    names = [
        name
        for name in {**original.entries, **export.entries}
        if name in export.entries or not _may_be_omitted(original, name, components.get(name))
    ]
    if scope == "components":
        unreadable = _unreadable(export)
        names = [name for name in names if name in components and name not in unreadable]
    layers = defaultdict[tuple[str, str | None], list[str]](list)
    for name in names:
        layer: Any = _LAYER.match(name)
        layers[layer[0], components.get(name)].append(name)
    faults: list[TensorFault] = []
    for (_, component), members in layers.items():
        # A rotation of the text model reaches what reads or writes its hidden states, not a tower.
        is_rotated = export.quantization.rotated and not (component or "").endswith("tower")
        by_value = scope != "structure" and not is_rotated
        layer_faults = list(_Layer(original, export, shape, by_value).faults(members))
        # An MTP head fuses two norms into one matrix, which `size_faults` would not follow.
        if is_rotated and scope != "structure" and not layer_faults and component != MTP_HEAD:
            layer_faults += rotation.size_faults(original, export, members)
        faults += layer_faults
    if scope != "components":
        faults += declarations.cache_faults(export)
        damaged = {fault.tensor for fault in faults}
        text_model = [
            name
            for name, entry in export.entries.items()
            if name not in components and entry.label not in damaged
        ]
        faults += declarations.unquantised_faults(export, text_model)
        faults += declarations.fusion_faults(export, damaged)
    count = sum(name.endswith("weight") and export.dimensions(name) > 1 for name in names)
    return count, list(dict.fromkeys(faults))


def _components(checkpoint: Checkpoint, shape: ModelShape) -> dict[str, str]:
    """Return the component of each entry outside the text model, by the entry's shared name."""
    entries = checkpoint.entries
    by_tensor = components_of({entry.tensor for entry in entries.values()}, shape.layers)
    return {name: by_tensor[e.tensor] for name, e in entries.items() if e.tensor in by_tensor}


def _may_be_omitted(original: Checkpoint, name: str, component: str | None) -> bool:
    """Return whether an export may lack this tensor.

    A missing MTP head is judged with the row, which says whether the head is used.
    """
    if name == HEAD:
        return _is_tied(original)
    return component == MTP_HEAD or is_redundant(name, component)


def _is_tied(original: Checkpoint) -> bool:
    """Return whether the stored head is a copy of another matrix, as tied embeddings are."""
    head = original.weight(original.entries[HEAD]).codes
    others = (
        original.weight(entry).codes
        for name, entry in original.entries.items()
        if name != HEAD and not any(map(str.isdigit, name.split(".")))
    )
    return any(other.dtype == head.dtype and torch.equal(other, head) for other in others)


def _unreadable(export: Checkpoint) -> set[str]:
    """Return the names of the weights that are quantised in a format that we do not read."""
    names = set()
    for name, entry in export.entries.items():
        if export.is_quantised(entry) and not export.recipe(entry):
            # Such a format may keep its codes under a name of its own, as in `fc1.W_q`.
            owner = name.removesuffix(".weight").rpartition(".")[0]
            names |= {name, f"{owner}.weight"}
    return names


def _block(name: str) -> str:
    """The attention or the MLP, within its layer."""
    return _LAYER.sub("", name, count=1).lstrip(".").partition(".")[0]


def _check_whole(ours: Weight, theirs: Weight) -> None:
    """Raise Damaged for what neither a rotation nor training does to a tensor."""
    values, original = ours.stored(), theirs.stored()
    if not values.isfinite().all() and original.isfinite().all():
        raise Damaged("has NaN or infinity")
    # Not a vector: some families' norms multiply by 1 plus their weight, which fusing sets to 0.
    if values.ndim > 1 and not values.any() and original.any():
        raise Damaged("is all zeros")


@dataclass
class _Fold:
    """A tensor that is `scale` times the original's by row, and the matrices that undo that."""

    name: str
    pair: Pair
    scale: Any
    is_norm: bool
    users: list[str] = field(default_factory=list)


@dataclass
class _Layer:
    """One layer's tensors. Unless `by_value`, only presence, shapes and scales are checked."""

    original: Checkpoint
    export: Checkpoint
    shape: ModelShape
    by_value: bool
    folds: list[_Fold] = field(default_factory=list)
    # The matrices that no scale was folded into, with their number of columns.
    plain: dict[str, int] = field(default_factory=dict)

    def faults(self, names: list[str]) -> Iterator[TensorFault]:
        def turn(name: str) -> int:
            is_vector = self.original.dimensions(name) == 1
            return (
                3
                if name.endswith("bias")
                else 2
                if OUTPUT_PROJECTION.search(name)
                else 1 - is_vector
            )

        for name in sorted(names, key=turn):
            try:
                self._check(name)
            except Damaged as error:
                yield self._fault(name, error)
        for fold in self.folds:
            yield from self._norm(fold) if fold.is_norm else self._rows(fold)

    def _fault(self, name: str, error: Damaged) -> TensorFault:
        entry = self.export.entries.get(name) or self.original.entries[name]
        return TensorFault(entry.label, str(error), isinstance(error, Unlike))

    def _check(self, name: str) -> None:
        if (entry := self.export.entries.get(name)) is None:
            raise Damaged("is missing")
        ours, theirs = self.export.weight(entry), self._original(name)
        if ours.scheme:
            self._check_declared(entry)
        if theirs is None:
            if self.by_value and (ours.scheme or (name.endswith("bias") and ours.codes.any())):
                raise Unlike("is not in the original")
            return
        if ours.codes.shape != theirs.codes.shape:
            raise Damaged(f"has the shape {[*ours.codes.shape]}, not {[*theirs.codes.shape]}")
        if not self.by_value:
            _check_whole(ours, theirs)
        elif ours.codes.ndim == 2:
            self._matrix(name, Pair(ours, theirs))
        else:
            self._vector(name, Pair(*(Weight(w.codes.reshape(-1, 1)) for w in (ours, theirs))))

    def _original(self, name: str) -> Weight | None:
        entry = self.original.counterpart(name)
        try:
            return self.original.weight(entry) if entry else None
        except Damaged as error:
            raise Unsupported(f"in the original, {self.original.folder}, {name} {error}") from None

    def _check_declared(self, entry: Entry) -> None:
        if entry.module in self.export.excluded:
            raise Damaged("is quantised, though the config excludes it")
        recipe = self.export.recipe(entry)
        if recipe and recipe.inputs and recipe.inputs.static:
            scale = layouts.static_scale(self.export.parts(entry), "input", "input_scale")
            if scale is None:
                raise Damaged("has no input scale")
            if not declarations.is_positive(scale):
                raise Damaged("has an input scale that is zero, negative, NaN or infinite")

    def _vector(self, name: str, pair: Pair) -> None:
        weight = name.removesuffix("bias") + "weight"
        if fold := next((f for f in self.folds if f.name == weight and f.users), None):
            pair = Pair(pair.ours, Weight(pair.target * fold.scale[:, None]))
        # A fold's scale may come from a fit.
        if torch.allclose(pair.stored, pair.target, 4 * _ROW if fold else SLACK / 2, 1e-7):
            return
        if name.endswith("bias") or not (pair.stored.isfinite().all() and pair.stored.any()):
            raise matrices.described(pair, slice(None))
        # Some families' norms multiply by 1 plus their weight.
        for shift in (0, 1):
            ratio = ((pair.stored + shift) / (pair.target + shift)).nan_to_num(1).flatten()
            self.folds.append(_Fold(name, pair, ratio, is_norm=True))

    def _undoing(self, name: str, width: int) -> Iterator[tuple[_Fold, Any]]:
        """Each fold that could reach this matrix, with the columns that would undo it."""
        for fold in self.folds:
            scale, head = fold.scale, self.shape.head_dim
            if fold.is_norm:
                if len(scale) == width:
                    yield fold, 1 / scale
            elif (
                OUTPUT_PROJECTION.search(name)
                and fold.name.rsplit(".", 2)[0] == name.rsplit(".", 2)[0]
            ):
                if len(scale) >= width:
                    yield fold, 1 / scale[-width:]
                elif width % len(scale) == 0 and len(scale) % head == 0:
                    heads = scale.view(-1, head).repeat_interleave(width // len(scale), 0)
                    yield fold, 1 / heads.flatten()

    def _matrix(self, name: str, pair: Pair) -> None:
        def misfit(columns: Any) -> Any:
            tried = Pair(pair.sample.ours, pair.sample.theirs, columns)
            # Of two that fit alike, the one that needs no scale on the rows.
            moved = (tried.rows.median() - 1).abs().clamp(max=0.2)
            return (tried.error**2 + 0.01 * moved**2).nan_to_num(torch.inf)

        ours, theirs, width = pair.ours, pair.theirs, pair.ours.codes.shape[1]
        offers: list[tuple[_Fold | None, Any]] = [(None, None), *self._undoing(name, width)]
        fold, columns = min(offers, key=lambda o: misfit(o[1])) if offers[1:] else offers[0]
        if fold:
            fold.users.append(name)
        elif not OUTPUT_PROJECTION.search(name):
            self.plain[name] = width
        alike = (
            not (fold or ours.scheme or theirs.scheme) and ours.codes.dtype == theirs.codes.dtype
        )
        if alike and torch.equal(ours.codes, theirs.codes):
            return
        pair = Pair(ours, theirs, columns)
        if (rows := matrices.check(pair, exact=not fold or fold.is_norm)) is not None:
            self.folds.append(_Fold(name, pair, rows, is_norm=False))

    def _norm(self, fold: _Fold) -> Iterator[TensorFault]:
        if not any(other.users for other in self.folds if other.name == fold.name):
            yield self._fault(fold.name, Unlike("has changed, and no matrix makes up for that"))
        for name, width in self.plain.items():
            if width == len(fold.scale) and _block(name) in map(_block, fold.users):
                missed = Damaged(f"lacks the scale that was folded into {fold.name}")
                yield self._fault(name, missed)

    def _rows(self, fold: _Fold) -> Iterator[TensorFault]:
        """Of a fused matrix, only the last rows feed the next."""
        fed = self.export.weight(self.export.entries[fold.users[0]]).codes if fold.users else None
        away = fold.scale[: None if fed is None else -fed.shape[1]] - 1
        error = fold.pair.sample.error
        off = (away.abs() > max(_ROW, error)).nonzero()
        if len(away) and abs(away.median()) > max(SLACK / 2, error / 3):
            yield self._fault(fold.name, matrices.described(fold.pair, slice(0, len(away))))
        elif len(off) > matrices.stray_rows(fold.pair.ours) or (away == -1).any():
            rows = slice(int(off[0]), int(off[-1]) + 1)
            yield self._fault(fold.name, matrices.described(fold.pair, rows))
