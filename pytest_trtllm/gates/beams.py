"""The drift gate for beam search, where an engine tells only each beam's tokens and total logprob.

Two things are held against healthy runs: how far those totals are from the oracle's, and how many
of the oracle's beams the search missed.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from ..core.verdict import INCONCLUSIVE, PASSED, REGRESSION, Verdict
from .drift import MARGINS
from .intervals import reach

# In nats. Keeps float32's noise in a sum of logprobs from being a large ratio.
EPSILON = 1e-3
# Wider than for single steps: a request has one error here, and not the mean of dozens.
FAR_OUT = 10.0
# Exact ties cost even a float32 search a few beams.
SPARE_MISSES = 0.05


@dataclass(frozen=True)
class Search:
    """One request. `error` is the mean over the beams that the oracle has scored, if any.

    `missed` is the share of the oracle's beams that it lacks. `example` is for messages.
    """

    name: str
    error: float | None
    error_floor: float
    missed: float
    missed_floor: float
    example: str = ""


def judge(searches: Sequence[Search], dtype: str, alpha: float, is_moe: bool = False) -> Verdict:
    """In a mixture of experts, one request far out shows nothing."""
    margin, alpha = MARGINS[dtype], alpha / 2
    scored = [search for search in searches if search.error is not None]
    logs = [math.log(_ratio(search, search.error_floor)) for search in scored]
    ratio = math.exp(fmean(logs)) if logs else None
    limit = min(margin * math.exp(min(reach(logs, alpha), 9.0)), FAR_OUT) if logs else None
    floor = fmean(search.error_floor for search in searches)

    missed, usual = fmean(s.missed for s in searches), fmean(s.missed_floor for s in searches)
    extra = [search.missed - margin * search.missed_floor for search in searches]
    most_missed = margin * usual + SPARE_MISSES + reach(extra, alpha)
    misses = f"{missed:.0%} of the oracle's beams missed, where a healthy run misses {usual:.0%}"

    def how_far(search: Search) -> float:
        return _ratio(search, max(search.error_floor, floor))

    def verdict(status: str, summary: str, *details: str) -> Verdict:
        data = {"floor": floor, "missed": missed, "missed_floor": usual, "scored": len(scored)}
        return Verdict(status, "beams", summary, ratio, limit, details, data)

    if ratio and limit:
        worst = max(scored, key=how_far)
        blame = (f"at {worst.name}: {worst.example}", misses)
        totals = f"total logprobs are off by {ratio:.2f}x the floor"
        if ratio > limit:
            return verdict(REGRESSION, f"{totals} of {floor:.2g}", *blame)
        if how_far(worst) > FAR_OUT and not is_moe:
            far = f"a request's total logprobs are off by {how_far(worst):.1f}x the floor"
            return verdict(REGRESSION, f"{far} (limit {FAR_OUT:g}x)", *blame)
    # In float32 only an exact tie can lead a whole search astray, and two such are beyond chance.
    astray = dtype == "float32" and not usual and sum(s.missed == 1 for s in searches) > 1
    if missed > most_missed or astray:
        worst = max(searches, key=lambda search: search.missed - search.missed_floor)
        return verdict(REGRESSION, misses, f"at {worst.name}: {worst.example}")
    if most_missed < 1:
        misses += f"; would have failed at {most_missed:.0%}, evenly spread"
    if 2 * len(scored) >= len(searches) > 1:
        summary = f"{totals}; would have failed at {limit:.2f}x a floor of {floor + EPSILON:.2g}"
        return verdict(PASSED, summary, misses)
    few = f"totals could be compared for only {len(scored)} of {len(searches)} requests"
    if most_missed < 1:
        return verdict(PASSED, misses, few)
    return verdict(INCONCLUSIVE, f"{few}; use more samples, or a finer precision", misses)


def _ratio(search: Search, floor: float) -> float:
    return ((search.error or 0.0) + EPSILON) / (floor + EPSILON)
