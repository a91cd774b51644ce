"""One matrix of an export, held against the original's.

Most exporters round each value to its nearest code, and then every single value is checked. GPTQ
and its like move values to make up for each other's errors; then tiles, rows and the whole are.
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
# Of the error that the declared format has when we round the original to it. GPTQ's is about 2.
MOST_ERROR = 3
# How far a tile may be from the original's, in its row's widest gaps. GPTQ's reach about 1.3.
_TILE, _MOST_GAPS = 32, 1.5
_SAMPLE, _CHUNK = 1 << 16, 1 << 17
_TINY = 1e-30


class Unlike(Damaged):
    """Its values are not the original's, however they are scaled."""


def slopes(stored: Any, target: Any, dim: int = 1) -> Any:
    """By least squares. Where the target is nil, 1."""
    return ((stored * target).sum(dim) + _TINY) / (target.square().sum(dim) + _TINY)


def _error(stored: Any, target: Any) -> float:
    """Of the typical row."""
    return float(((stored - target).norm(dim=1) / (target.norm(dim=1) + _TINY)).median())


def stray_rows(weight: Weight) -> int:
    """How many rows GPTQ may move out of all recognition, to make up for one huge input."""
    return 2 + len(weight.codes) // 1024


@dataclass(frozen=True)
class Pair:
    """`columns` multiply the original's, to make up for a scale folded into an earlier tensor."""

    ours: Weight
    theirs: Weight
    columns: Any = None

    def __getitem__(self, rows: slice) -> Pair:
        return Pair(self.ours[rows], self.theirs[rows], self.columns)

    @cached_property
    def stored(self) -> Any:
        return self.ours.stored()

    @cached_property
    def target(self) -> Any:
        """What was rounded, but for any scale on its rows."""
        found, pre = self.theirs.values(), self.ours.pre_quant_scale
        found = found if self.columns is None else found * self.columns
        return found if pre is None else found / pre

    @cached_property
    def rows(self) -> Any:
        return slopes(self.stored, self.target)

    @cached_property
    def error(self) -> float:
        return _error(self.stored, self.target * self.rows[:, None])

    @cached_property
    def excess(self) -> float:
        """Its error, over that of rounding the original ourselves."""
        if (scheme := self.ours.scheme) is None:
            return 0.0
        # A sample's rows are no neighbours, so they share a scale only if all do.
        scheme = replace(scheme, block=(min(scheme.block[0], 1), scheme.block[1]))
        target = self.target * self.rows[:, None]
        return self.error / (_error(numbers.rounded(target, scheme), target) + SLACK / 10)

    @cached_property
    def sample(self) -> Pair:
        rows, columns = self.ours.codes.shape
        return self[:: max(1, rows // max(32, _SAMPLE // columns)) | 1]

    def chunks(self) -> Iterator[Pair]:
        """Small enough to stay in the processor's cache."""
        rows, columns = self.ours.codes.shape
        size = max(1, _CHUNK * torch.get_num_threads() // columns)
        return (self[start : start + size] for start in range(0, rows, size))

    def not_nearest(self, share: float) -> Any:
        """By value, whether it is over this share of a gap from its code. None if none is."""
        ours, target = self.ours, self.target
        if ours.scheme is None:
            over = (self.stored - target).abs_().sub_(target.abs(), alpha=SLACK)
        else:
            low, high = numbers.limits(ours.scheme)
            wanted = (target / ours.spread(ours.scale)).nan_to_num_(0)
            if ours.zero is not None:
                wanted, share = wanted.add_(ours.spread(ours.zero)), share + SLACK * high
            size = wanted.clamp_(low, high).abs()
            over = wanted.sub_(ours.codes.float()).abs_().sub_(size, alpha=SLACK)
            over.sub_(numbers.spacing(size, ours.scheme), alpha=share)
        if over.max() <= 0:
            return None
        # Not where values are so small that their scale underflows.
        nil = (self.stored - target).abs() < 1e-3 * target.abs().mean() + 1e-7
        return ~((over <= 0) | nil)

    def far(self) -> Any:
        """By value, whether its tile is far from the original's, whatever the row's scale."""
        target, bits = self.target * self.rows[:, None], getattr(self.ours.scheme, "bits", 5)
        away = torch.nn.functional.pad(self.stored - target, (0, -target.shape[1] % _TILE))
        gap = target.abs().amax(1, keepdim=True) / 2 ** (min(bits, 5) - 1)
        near = away.unflatten(1, (-1, _TILE)).square().mean(2).sqrt() <= _MOST_GAPS * gap + 1e-7
        return (~near).repeat_interleave(_TILE, 1)[:, : target.shape[1]]


def check(pair: Pair, exact: bool) -> Any:
    """Raises Damaged. Gives the scale of each row, for the caller to explain, or None if 1.

    Its columns are `exact` unless they come from a fit.
    """
    ours, sample = pair.ours, pair.sample
    if ours.scheme and not (ours.scale.isfinite().all() and ours.scale.any()):
        raise Damaged("has a weight scale that is zero, NaN or infinite")
    off = sample.not_nearest(0.5)
    nearest = exact and (off is None or off.any(1).float().mean() <= 0.1)
    rows, corners, strays = list[Any](), [], 0.0
    for chunk in pair.chunks():
        start = torch.tensor([sum(map(len, rows)), 0])
        rows.append(torch.ones(len(chunk.ours.codes)) if nearest else chunk.rows)
        if (off := chunk.not_nearest(0.55) if nearest else chunk.far()) is not None and off.any():
            strays += int(off.any(1).sum()) if chunk.stored.isfinite().all() else math.inf
            corners += [start + corner for corner in off.nonzero().aminmax(dim=0)]
    if ours.scheme and sample.excess > 1.5:
        used = len(sample.ours.codes.float().unique())
        if 1 < used <= 2 ** (ours.scheme.bits - 1):
            bits = (used - 1).bit_length()
            raise Damaged(f"holds {bits} bits, in {used} codes, where {ours.scheme} is declared")
    if strays > (0 if nearest else stray_rows(ours)):
        low, high = (corner.tolist() for corner in torch.stack(corners).aminmax(dim=0))
        raise described(pair, slice(low[0], high[0] + 1), slice(low[1], high[1] + 1))
    if sample.excess > MOST_ERROR:
        raise Unlike(
            f"has {sample.excess:.1f} times the error of {ours.scheme}, {sample.error:.1%}"
        )
    return None if nearest else torch.cat(rows)


def described(pair: Pair, rows: slice, columns: slice = slice(None)) -> Damaged:
    """What is the matter in this part."""
    whole, part = pair.ours.codes.shape, pair[rows]
    stored, target = part.stored[:, columns], part.target[:, columns]
    spans = zip(("row", "column"), (rows, columns), stored.shape, whole, strict=True)
    place = ", ".join(
        f"{name} {span.start}" if size == 1 else f"{name}s {span.start} to {span.stop - 1}"
        for name, span, size, total in spans
        if size < 0.9 * total
    )
    place = place and f" in {place}"
    if not stored.isfinite().all():
        return Damaged(f"has NaN or infinity{place}")
    if not stored.any():
        return Damaged(f"is all zeros{place}")
    slope = float(slopes(stored.flatten(), target.flatten(), 0))
    if (stored - target * slope).norm() < 0.3 * stored.norm() and abs(slope - 1) > SLACK / 2:
        return Damaged(f"is {slope:.3g} times the original{place}, so a scale is wrong")
    return Unlike(f"is unlike the original{place}, as if moved, transposed or scaled unevenly")
