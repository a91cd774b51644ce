"""Comparing the tensors of one layer of an export with the original's.

AWQ and SmoothQuant multiply a matrix's columns by scales, and *fold* the reciprocals into the norm,
or the rows of the matrix, that feeds it. So a changed norm or row is a fault only if no such
columns compensate for it.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from ...core.deployment import ModelShape
from ...core.errors import Unsupported
from ...core.quantization import TensorFault
from . import declarations, layouts, matrices
from .checkpoint import Checkpoint, WeightEntry
from .layouts import OUTPUT_PROJECTION, Damaged, Weight
from .matrices import SLACK, Pair, Unlike

_LAYER_PREFIX = re.compile(r".*?\b\d+(?=\.)")
# A row's scale may be off by this share, or by its matrix's relative error if that is more.
_ROW_SCALE_TOLERANCE = 0.05


def layer_prefix(name: str) -> str:
    """Return a tensor's name up to its layer number, such as "layers.3", or "" if it has none."""
    match = _LAYER_PREFIX.match(name)
    return match[0] if match else ""


def _sublayer(name: str) -> str:
    """Return the part of a tensor's name that follows its layer, such as "self_attn" or "mlp"."""
    return name.removeprefix(layer_prefix(name)).lstrip(".").partition(".")[0]


def _check_not_destroyed(exported: Weight, original: Weight) -> None:
    """Raise Damaged if the tensor has become non-finite, or a matrix has become all zeros.

    Neither a rotation nor further training does that.
    """
    values, original_values = exported.stored(), original.stored()
    if not values.isfinite().all() and original_values.isfinite().all():
        raise Damaged("has NaN or infinity")
    # A vector may be zero: some norms multiply by 1 plus their weight, which fusing zeroes.
    if values.ndim > 1 and not values.any() and original_values.any():
        raise Damaged("is all zeros")


@dataclass
class _Fold:
    """A norm or matrix, `name`, whose rows in the export are `scale` times the original's.

    `users` are the names of the matrices whose columns were found to compensate for that.
    """

    name: str
    pair: Pair
    scale: Any
    is_norm: bool
    users: list[str] = field(default_factory=list)


@dataclass
class LayerComparison:
    """The comparison of one layer of an export with the original's. Use each only once.

    Unless `by_value`, it checks only presence, shapes, scales, and for NaN or all zeros. The
    tensors are compared on `device`.
    """

    original: Checkpoint
    export: Checkpoint
    shape: ModelShape
    by_value: bool
    device: str = "cpu"
    folds: list[_Fold] = field(default_factory=list)
    # The number of columns of each matrix that compensates for no fold, bar output projections.
    unscaled_widths: dict[str, int] = field(default_factory=dict)

    def faults(self, names: list[str]) -> Iterator[TensorFault]:
        """Yield the faults in the layer's tensors, which `names` lists by their shared names."""
        for name in sorted(names, key=self._checking_order):
            try:
                self._check_tensor(name)
            except Damaged as error:
                yield self._fault(name, error)
        for fold in self.folds:
            yield from self._norm_faults(fold) if fold.is_norm else self._row_faults(fold)

    def _checking_order(self, name: str) -> int:
        """Return a sort key that puts norms first, then matrices, output projections and biases.

        A fold is then known before the tensors that may compensate for it.
        """
        if name.endswith("bias"):
            return 3
        if OUTPUT_PROJECTION.search(name):
            return 2
        return 0 if self.original.dimensions(name) == 1 else 1

    def _fault(self, name: str, error: Damaged) -> TensorFault:
        """Return the error as a fault of the tensor `name`, labelled with its stored name."""
        entry = self.export.entries.get(name) or self.original.entries[name]
        return TensorFault(entry.label, str(error), isinstance(error, Unlike))

    def _check_tensor(self, name: str) -> None:
        """Raise Damaged if the export's tensor is missing, malformed or unlike the original's.

        A difference that may be a folded scale is added to `folds`, to be judged later.
        """
        entry = self.export.entries.get(name)
        if entry is None:
            raise Damaged("is missing")
        exported = self.export.weight(entry)
        original = self._original_weight(name)
        if exported.scheme:
            self._check_declared(entry)
        if original is None:
            if self.by_value and (
                exported.scheme or (name.endswith("bias") and exported.codes.any())
            ):
                raise Unlike("is not in the original")
            return
        if exported.codes.shape != original.codes.shape:
            raise Damaged(f"has the shape {[*exported.codes.shape]}, not {[*original.codes.shape]}")
        if self.device != "cpu":
            exported, original = exported.to(self.device), original.to(self.device)
        if not self.by_value:
            _check_not_destroyed(exported, original)
        elif exported.codes.ndim == 2:
            self._check_matrix(name, Pair(exported, original))
        else:
            as_columns = (Weight(weight.codes.reshape(-1, 1)) for weight in (exported, original))
            self._check_vector(name, Pair(*as_columns))

    def _original_weight(self, name: str) -> Weight | None:
        """Return the original's weight of this name, or None. Raise Unsupported if damaged."""
        entry = self.original.counterpart(name)
        try:
            return self.original.weight(entry) if entry else None
        except Damaged as error:
            raise Unsupported(f"in the original, {self.original.folder}, {name} {error}") from None

    def _check_declared(self, entry: WeightEntry) -> None:
        """Raise Damaged if the config excludes this quantised entry, or its input scale is bad."""
        if entry.module in self.export.excluded:
            raise Damaged("is quantised, though the config excludes it")
        recipe = self.export.recipe(entry)
        if recipe and recipe.inputs and recipe.inputs.static:
            scale = layouts.static_scale(self.export.parts(entry), "input", "input_scale")
            if scale is None:
                raise Damaged("has no input scale")
            if not declarations.is_positive(scale):
                raise Damaged("has an input scale that is zero, negative, NaN or infinite")

    def _check_vector(self, name: str, pair: Pair) -> None:
        """Compare a bias or a norm's weight with the original's, each given as one column.

        A bias must match, after any scale that was folded into its weight, or Damaged is raised. A
        changed norm is added to `folds`, unless it is non-finite or all zeros.
        """
        weight_name = name.removesuffix("bias") + "weight"
        fold = next((fold for fold in self.folds if fold.name == weight_name and fold.users), None)
        tolerance = SLACK / 2
        if fold:
            pair = Pair(pair.exported, Weight(pair.target * fold.scale[:, None]))
            # A fold's scale may come from a fit, so it is less exact.
            tolerance = 4 * _ROW_SCALE_TOLERANCE
        if torch.allclose(pair.stored, pair.target, rtol=tolerance, atol=1e-7):
            return
        if name.endswith("bias") or not (pair.stored.isfinite().all() and pair.stored.any()):
            raise matrices.diagnose(pair, slice(None))
        # Some families' norms multiply by 1 plus their weight, so both readings are candidates.
        for shift in (0, 1):
            ratio = ((pair.stored + shift) / (pair.target + shift)).nan_to_num(1).flatten()
            self.folds.append(_Fold(name, pair, ratio, is_norm=True))

    def _candidate_folds(self, name: str, width: int) -> Iterator[tuple[_Fold, Any]]:
        """Yield each fold that could feed this matrix, with the column scales that would undo it.

        `width` is the matrix's number of columns.
        """
        head_dim = self.shape.head_dim
        for fold in self.folds:
            scale = fold.scale
            is_sibling = fold.name.rsplit(".", 2)[0] == name.rsplit(".", 2)[0]
            if fold.is_norm:
                if len(scale) == width:
                    yield fold, 1 / scale
            elif is_sibling and OUTPUT_PROJECTION.search(name):
                if len(scale) >= width:
                    # Of a fused matrix, only the last rows feed the output projection.
                    yield fold, 1 / scale[-width:]
                elif width % len(scale) == 0 and len(scale) % head_dim == 0:
                    # With grouped-query attention, each value head feeds several heads' columns.
                    by_head = scale.view(-1, head_dim).repeat_interleave(width // len(scale), 0)
                    yield fold, 1 / by_head.flatten()

    def _check_matrix(self, name: str, pair: Pair) -> None:
        """Raise Damaged if a matrix differs from the original's, allowing for any folded scale.

        If it was not rounded to nearest, its rows' scales are added to `folds`, to be judged later.
        """
        exported, original = pair.exported, pair.original
        width = exported.codes.shape[1]
        fold, column_scales = None, None
        if candidates := list(self._candidate_folds(name, width)):
            options: list[tuple[_Fold | None, Any]] = [(None, None), *candidates]
            fold, column_scales = min(options, key=lambda option: _misfit(pair.sample, option[1]))
        if fold:
            fold.users.append(name)
        elif not OUTPUT_PROJECTION.search(name):
            self.unscaled_widths[name] = width
        is_plain = not (fold or exported.scheme or original.scheme)
        is_same_dtype = exported.codes.dtype == original.codes.dtype
        if is_plain and is_same_dtype and torch.equal(exported.codes, original.codes):
            return
        pair = Pair(exported, original, column_scales)
        row_scales = matrices.check(pair, exact=not fold or fold.is_norm)
        if row_scales is not None:
            self.folds.append(_Fold(name, pair, row_scales, is_norm=False))

    def _norm_faults(self, fold: _Fold) -> Iterator[TensorFault]:
        """Yield a fault for a changed norm that no matrix compensates for, or each that fails to.

        A matrix must compensate if another of the same attention or MLP does, and its width fits.
        """
        if not any(reading.users for reading in self.folds if reading.name == fold.name):
            yield self._fault(fold.name, Unlike("has changed, and no matrix makes up for that"))
        for name, width in self.unscaled_widths.items():
            if width == len(fold.scale) and _sublayer(name) in map(_sublayer, fold.users):
                error = Damaged(f"lacks the scale that was folded into {fold.name}")
                yield self._fault(name, error)

    def _row_faults(self, fold: _Fold) -> Iterator[TensorFault]:
        """Yield a fault if a matrix has scaled rows that no later matrix compensates for."""
        deviations = fold.scale - 1
        if fold.users:
            # The last rows feed the user, which explains them. A fused matrix has others too.
            fed_rows = self.export.weight(self.export.entries[fold.users[0]]).codes.shape[1]
            deviations = deviations[:-fed_rows]
        error = fold.pair.sample.error
        outliers = (deviations.abs() > max(_ROW_SCALE_TOLERANCE, error)).nonzero()
        has_zero_row = (deviations == -1).any()
        if len(deviations) and abs(deviations.median()) > max(SLACK / 2, error / 3):
            yield self._fault(fold.name, matrices.diagnose(fold.pair, slice(0, len(deviations))))
        elif len(outliers) > matrices.max_outlier_rows(fold.pair.exported) or has_zero_row:
            rows = slice(int(outliers[0]), int(outliers[-1]) + 1)
            yield self._fault(fold.name, matrices.diagnose(fold.pair, rows))


def _misfit(pair: Pair, column_scales: Any) -> Any:
    """Return a loss for how badly the export fits the original with these scales on its columns.

    Of two that fit alike, the one that needs no scale on the rows has the lower loss.
    """
    scaled = Pair(pair.exported, pair.original, column_scales)
    row_deviation = (scaled.row_scales.median() - 1).abs().clamp(max=0.2)
    return (scaled.error**2 + 0.01 * row_deviation**2).nan_to_num(torch.inf)
