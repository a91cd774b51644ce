"""Comparing one matrix of an export with the original's.

Most exporters round each value to its nearest code, and then every single value is checked. GPTQ
and its like move values to compensate for each other's errors. Then tiles of a row, whole rows and
the whole matrix are checked instead.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from . import numbers
from .layouts import Damaged, Weight

# Exporters scale and divide in bfloat16, which moves a value by up to this share of it.
SLACK = 0.02
# A matrix may have this many times the error of our own rounding to its format. GPTQ's has about 2.
_MAX_ERROR_RATIO = 3
# Above this ratio, the matrix is examined for having fewer bits than it declares.
_SUSPICIOUS_ERROR_RATIO = 1.5
# A tile is this many neighbouring values of a row.
_TILE_VALUES = 32
# A tile's RMS error may be this many of its row's widest gaps between codes. GPTQ's reaches 1.3.
_MAX_TILE_ERROR_GAPS = 1.5
# For that gap, a format with more bits, or none, counts as having this many.
_MAX_GAP_BITS = 5
# A matrix was rounded to nearest if at most this share of its sampled rows has another code.
_MAX_NOT_NEAREST_SHARE = 0.1
_SAMPLE_VALUES = 1 << 16
_MIN_SAMPLE_ROWS = 32
_CHUNK_VALUES_PER_THREAD = 1 << 17
# A GPU gains nothing from small chunks. This only bounds the memory that they take.
_GPU_CHUNK_VALUES = 1 << 24
# Rounding to nearest stays within 0.5 code spacings, and an exporter's arithmetic adds a little.
_MAX_NEAREST_GAPS = 0.55
_TINY = 1e-30


class Unlike(Damaged):
    """A tensor's values are not the original's, however they are scaled."""


def _fitted_scale(stored: Any, target: Any, dim: int = 1) -> Any:
    """Return the least-squares factor from `target` to `stored` along `dim`.

    Where the target is all zeros, it is 1.
    """
    return ((stored * target).sum(dim) + _TINY) / (target.square().sum(dim) + _TINY)


def _median_row_error(stored: Any, target: Any) -> float:
    """Return the median over the rows of the error's norm, relative to the target row's norm."""
    return float(((stored - target).norm(dim=1) / (target.norm(dim=1) + _TINY)).median())


def max_outlier_rows(weight: Weight) -> int:
    """Return how many rows of this matrix may be far from the original's without being a fault.

    GPTQ can move a few out of all recognition, to compensate for one huge input.
    """
    return 2 + len(weight.codes) // 1024


@dataclass(frozen=True)
class Pair:
    """A matrix of the export, and the original's. Slicing a Pair selects rows of both.

    `column_scales` multiply the original's columns, to undo a scale that the exporter folded into
    an earlier tensor.
    """

    exported: Weight
    original: Weight
    column_scales: Any = None

    def __getitem__(self, rows: slice) -> Pair:
        return Pair(self.exported[rows], self.original[rows], self.column_scales)

    @cached_property
    def stored(self) -> Any:
        """Return the export's dequantised values, without any `pre_quant_scale`."""
        return self.exported.stored()

    @cached_property
    def target(self) -> Any:
        """Return the values that the exporter should have rounded, but for any scale on the rows.

        They are the original's, times `column_scales` and over the export's `pre_quant_scale`.
        """
        values = self.original.values()
        if self.column_scales is not None:
            values = values * self.column_scales
        if self.exported.pre_quant_scale is not None:
            values = values / self.exported.pre_quant_scale
        return values

    @cached_property
    def row_scales(self) -> Any:
        """Return the least-squares factor by which each of the export's rows exceeds its target."""
        return _fitted_scale(self.stored, self.target)

    @cached_property
    def error(self) -> float:
        """Return the median relative error of the export's rows, after fitting their scales."""
        return _median_row_error(self.stored, self.target * self.row_scales[:, None])

    @cached_property
    def error_ratio(self) -> float:
        """Return the export's error over that of our own rounding, or 0 if it is unquantised."""
        scheme = self.exported.scheme
        if scheme is None:
            return 0.0
        # A sample's rows are not neighbours, so they share a scale only if all rows do.
        scheme = replace(scheme, block=(min(scheme.block[0], 1), scheme.block[1]))
        target = self.target * self.row_scales[:, None]
        rounding_error = _median_row_error(numbers.rounded(target, scheme), target)
        return self.error / (rounding_error + SLACK / 10)

    @cached_property
    def sample(self) -> Pair:
        """Return evenly spaced rows of this pair, enough for quick statistics."""
        rows, columns = self.exported.codes.shape
        wanted_rows = max(_MIN_SAMPLE_ROWS, _SAMPLE_VALUES // columns)
        odd_stride = max(1, rows // wanted_rows) | 1
        return self[::odd_stride]

    def chunks(self) -> Iterator[Pair]:
        """Yield this pair in consecutive groups of rows that fit in a CPU's cache."""
        rows, columns = self.exported.codes.shape
        on_cpu = _CHUNK_VALUES_PER_THREAD * torch.get_num_threads()
        size = max(1, (on_cpu if self.exported.codes.is_cpu else _GPU_CHUNK_VALUES) // columns)
        return (self[start : start + size] for start in range(0, rows, size))

    def is_plain_fp8(self) -> bool:
        """Return whether the export is the target rounded to the nearest FP8 codes, well scaled.

        That is the commonest export, and this test is several times as quick as the general ones.
        False says nothing, and leaves the matrix to those.
        """
        exported = self.exported
        is_fp8 = exported.scheme and (exported.scheme.kind, exported.scheme.bits) == ("float", 8)
        if not is_fp8 or exported.zero is not None or not numbers.use_their_range(exported.codes):
            return False
        return all(
            numbers.are_near(
                chunk.exported.codes,
                chunk.target,
                chunk.exported.per_code(exported.scale),
                _MAX_NEAREST_GAPS,
            )
            for chunk in self.chunks()
        )

    def not_nearest(self, max_gaps: float) -> Any:
        """Return a mask of the values whose code is over `max_gaps` code spacings from the target.

        Rounding to nearest stays within 0.5. If there are none, the result is None or all False.
        An unquantised value may only differ by SLACK.
        """
        exported, target = self.exported, self.target
        if exported.scheme is None:
            excess = (self.stored - target).abs_().sub_(target.abs(), alpha=SLACK)
        else:
            low, high = numbers.limits(exported.scheme)
            ideal_codes = (target / exported.per_code(exported.scale)).nan_to_num_(0)
            if exported.zero is not None:
                ideal_codes.add_(exported.per_code(exported.zero))
                max_gaps += SLACK * high
            magnitudes = ideal_codes.clamp_(low, high).abs()
            excess = ideal_codes.sub_(numbers.as_float32(exported.codes)).abs_()
            excess.sub_(magnitudes, alpha=SLACK)
            excess.sub_(numbers.spacing(magnitudes, exported.scheme), alpha=max_gaps)
        if excess.max() <= 0:
            return None
        # Values that are so small that their scale underflows are excused.
        is_negligible = (self.stored - target).abs() < 1e-3 * target.abs().mean() + 1e-7
        return ~((excess <= 0) | is_negligible)

    def in_far_tiles(self) -> Any:
        """Return a mask of the values whose tile is far from the original's row-scaled one."""
        target = self.target * self.row_scales[:, None]
        columns = target.shape[1]
        bits = min(getattr(self.exported.scheme, "bits", _MAX_GAP_BITS), _MAX_GAP_BITS)
        widest_gap = target.abs().amax(1, keepdim=True) / 2 ** (bits - 1)
        errors = torch.nn.functional.pad(self.stored - target, (0, -columns % _TILE_VALUES))
        tile_errors = errors.unflatten(1, (-1, _TILE_VALUES)).square().mean(2).sqrt()
        is_near = tile_errors <= _MAX_TILE_ERROR_GAPS * widest_gap + 1e-7
        return (~is_near).repeat_interleave(_TILE_VALUES, 1)[:, :columns]


def check(pair: Pair, exact: bool) -> Any:
    """Raise Damaged unless the exported matrix is a quantisation of the original, up to row scales.

    Return None if it was rounded to nearest. Otherwise return each row's fitted scale, which the
    caller must explain. `exact` says that the pair's column scales are known rather than fitted.
    """
    exported = pair.exported
    if exported.scheme and not (exported.scale.isfinite().all() and exported.scale.any()):
        raise Damaged("has a weight scale that is zero, NaN or infinite")
    if exact and pair.is_plain_fp8():
        return None
    sample = pair.sample
    wrong = sample.not_nearest(0.5)
    is_nearest = exact and (wrong is None or wrong.any(1).float().mean() <= _MAX_NOT_NEAREST_SHARE)
    row_scales = []
    # The first and last row and column of each chunk's wrong values.
    corners = []
    outlier_rows = 0.0
    first_row = 0
    for chunk in pair.chunks():
        if is_nearest:
            wrong = chunk.not_nearest(_MAX_NEAREST_GAPS)
        else:
            row_scales.append(chunk.row_scales)
            wrong = chunk.in_far_tiles()
        if wrong is not None and wrong.any():
            outlier_rows += int(wrong.any(1).sum()) if chunk.stored.isfinite().all() else math.inf
            offset = torch.tensor([first_row, 0])
            corners += [offset + corner.cpu() for corner in wrong.nonzero().aminmax(dim=0)]
        first_row += len(chunk.exported.codes)
    if exported.scheme and sample.error_ratio > _SUSPICIOUS_ERROR_RATIO:
        used = len(sample.exported.codes.float().unique())
        if 1 < used <= 2 ** (exported.scheme.bits - 1):
            bits = (used - 1).bit_length()
            raise Damaged(
                f"holds {bits} bits, in {used} codes, where {exported.scheme} is declared"
            )
    if outlier_rows > (0 if is_nearest else max_outlier_rows(exported)):
        low, high = (corner.tolist() for corner in torch.stack(corners).aminmax(dim=0))
        raise diagnose(pair, slice(low[0], high[0] + 1), slice(low[1], high[1] + 1))
    if sample.error_ratio > _MAX_ERROR_RATIO:
        raise Unlike(
            f"has {sample.error_ratio:.1f} times the error of {exported.scheme}, {sample.error:.1%}"
        )
    return None if is_nearest else torch.cat(row_scales)


def diagnose(pair: Pair, rows: slice, columns: slice = slice(None)) -> Damaged:
    """Return the error that says how a region of the export, known to be wrong, is wrong.

    It is non-finite, all zeros, a multiple of the original, or else unlike the original.
    """
    region = pair[rows]
    stored, target = region.stored[:, columns], region.target[:, columns]
    place = _place(rows, columns, stored.shape, pair.exported.codes.shape)
    if not stored.isfinite().all():
        return Damaged(f"has NaN or infinity{place}")
    if not stored.any():
        return Damaged(f"is all zeros{place}")
    scale = float(_fitted_scale(stored.flatten(), target.flatten(), 0))
    is_multiple = (stored - target * scale).norm() < 0.3 * stored.norm()
    if is_multiple and abs(scale - 1) > SLACK / 2:
        return Damaged(f"is {scale:.3g} times the original{place}, so a scale is wrong")
    return Unlike(f"is unlike the original{place}, as if moved, transposed or scaled unevenly")


def _place(rows: slice, columns: slice, region_shape: Any, matrix_shape: Any) -> str:
    """Return words for a region of a matrix, such as " in rows 0 to 31, column 7".

    An axis that the region nearly covers is left out, so it is "" for nearly the whole matrix.
    """
    axes = zip(("row", "column"), (rows, columns), region_shape, matrix_shape, strict=True)
    spans = [
        f"{axis} {span.start}" if size == 1 else f"{axis}s {span.start} to {span.stop - 1}"
        for axis, span, size, total in axes
        if size < 0.9 * total
    ]
    return f" in {', '.join(spans)}" if spans else ""
