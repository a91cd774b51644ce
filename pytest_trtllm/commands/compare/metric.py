"""What `compare` needs to know of a metric, and the statistics that several metrics share.

A result may have several metrics: a speculation check has both a drift and an acceptance rate. So a
metric is recognised by the records in the result's data, and not by the gate of its verdict.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

from ...core.statistics.record import Record
from ...core.verdict import Result
from ...gates.intervals import confidence_half_width

# Two healthy engines round differently, so one may drift this many times as much as the other.
# The same is true of two sound exports of one model.
MARGIN = 1.25


@dataclass(frozen=True)
class Difference:
    """How the later of two results differs from the earlier one.

    `worse` says whether it is significantly worse, and is None if the two cannot be compared.
    """

    worse: bool | None
    text: str


@dataclass(frozen=True)
class Figure:
    """One named number to plot in a check's history. It does not depend on any baseline."""

    name: str
    value: float


@dataclass(frozen=True)
class RunMetric:
    """One quantity on which two results of the same check can be compared.

    Attributes:
        records: A result has this metric if its data has one of these records.
        figure: Returns a result's number for the history.
        compare: Takes the earlier result, the later one and the false-alarm probability.
    """

    records: Sequence[type[Record]]
    figure: Callable[[Result], Figure]
    compare: Callable[[Result, Result, float], Difference]

    def is_in(self, result: Result) -> bool:
        """Return whether the result stores the statistics of this metric."""
        return any(record.is_in(result.data) for record in self.records)


def increases(before: Sequence[float], after: Sequence[float]) -> list[float]:
    """Return `after` minus `before`, item by item."""
    return [new - old for old, new in zip(before, after, strict=True)]


def rise_lower_bound(before: Sequence[float], after: Sequence[float], alpha: float) -> float:
    """Return a lower confidence bound of how much the mean rose from `before` to `after`.

    The values are treated as pairs if the two are equally long, and otherwise as independent.
    """
    rise = fmean(after) - fmean(before)
    if len(before) == len(after):
        return rise - confidence_half_width(increases(before, after), alpha)
    return rise - math.hypot(
        confidence_half_width(before, alpha), confidence_half_width(after, alpha)
    )


def pair_by_name(
    old_names: Sequence[str], old: Sequence[float], new_names: Sequence[str], new: Sequence[float]
) -> tuple[list[float], list[float]]:
    """Return the earlier values and the later values of the names that both runs have, aligned."""
    earlier = dict(zip(old_names, old, strict=True))
    shared = [(name, value) for name, value in zip(new_names, new, strict=True) if name in earlier]
    return [earlier[name] for name, _ in shared], [value for _, value in shared]
