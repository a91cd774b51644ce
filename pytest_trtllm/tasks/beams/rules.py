"""The drift gate for beam search, where an engine tells only each beam's tokens and total logprob.

Two things are held against healthy runs: how far those totals are from the oracle's, and how many
of the oracle's beams the search missed.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from ...core.verdict import INCONCLUSIVE, NEEDS_BASELINE, NEEDS_REASON, PASSED, REGRESSION, Finding
from ...gates import outliers
from ...gates.intervals import reach
from ...gates.rules import Rule, apply
from ..drift import resolution
from ..drift.comparison import MARGINS

# In nats. Keeps float32's noise in a sum of logprobs from being a large ratio.
EPSILON = 1e-3
# Wider than for single steps: a request has one error here, and not the mean of dozens.
OUTLIER = 10.0
# Exact ties cost even a float32 search a few beams.
SPARE_MISSES = 0.05
# A search's error in nats is about five times the drift of a single step, so this is the drift
# gate's bound on the noise floor. Above it, or where healthy runs miss most of the oracle's beams,
# a gross fault could pass.
HIGH_FLOOR = 5 * resolution.HIGH_FLOOR
HIGH_MISSES = 0.5
# The most by which a search's error may change on average for a run to reproduce its baseline.
REPRODUCED = 5 * resolution.REPRODUCED


@dataclass(frozen=True)
class Search:
    """One request. `error` is the mean over the beams that the oracle has scored, if any.

    `missed` is the share of the oracle's beams that it lacks. `example` is for messages.
    `accepted_error` and `accepted_missed` are the baseline's, if there is one.
    """

    name: str
    error: float | None
    error_floor: float
    missed: float
    missed_floor: float
    example: str = ""
    accepted_error: float | None = None
    accepted_missed: float | None = None

    def ratio(self, least_floor: float = 0.0) -> float:
        return ((self.error or 0.0) + EPSILON) / (max(self.error_floor, least_floor) + EPSILON)


class _Searches:
    def __init__(
        self, searches: Sequence[Search], dtype: str, alpha: float, is_moe: bool, yardstick: str
    ) -> None:
        margin, alpha = MARGINS[dtype], alpha / 2
        self.margin = margin
        self.all, self.dtype, self.is_moe, self.yardstick = searches, dtype, is_moe, yardstick
        self.scored = [search for search in searches if search.error is not None]
        self.floor = fmean(search.error_floor for search in searches)
        logs = [math.log(search.ratio()) for search in self.scored]
        self.ratio = math.exp(fmean(logs or [0.0]))
        self.limit = min(margin * math.exp(min(reach(logs, alpha), 9.0)), OUTLIER)
        how_far = [search.ratio(self.floor) for search in self.scored]
        self.furthest = outliers.failing_ratio(how_far, is_moe)
        self.worst = max(how_far, default=1.0)
        self.totals = outliers.drifted(
            "the beams' logprobs drift", self.ratio, yardstick, self.limit
        )
        self.has_totals = 2 * len(self.scored) >= len(searches) > 1
        self.few = f"totals could be compared for only {len(logs)} of {len(searches)} requests"

        self.missed = fmean(search.missed for search in searches)
        self.usual = fmean(search.missed_floor for search in searches)
        extra = [search.missed - margin * search.missed_floor for search in searches]
        self.most_missed = margin * self.usual + SPARE_MISSES + reach(extra, alpha)
        self.misses = (
            f"{self.missed:.0%} of the reference's beams missed, where a healthy run misses "
            f"{self.usual:.0%}"
        )

    @property
    def is_coarse(self) -> bool:
        """Return whether healthy runs are so far from the oracle that a gross fault could pass."""
        if self.has_totals:
            return self.floor > HIGH_FLOOR
        return self.floor > HIGH_FLOOR or self.usual > HIGH_MISSES

    def reproduces_baseline(self) -> bool:
        """Return whether each search misses as many beams, and errs as much, as when accepted."""
        if any(search.missed != search.accepted_missed for search in self.all):
            return False
        changes = [abs((s.error or 0.0) - (s.accepted_error or 0.0)) for s in self.all]
        return fmean(changes) <= REPRODUCED and max(changes) <= HIGH_FLOOR

    def blame(self, summary: str) -> Finding:
        worst = max(self.scored, key=lambda search: search.ratio(self.floor))
        return Finding(summary, (f"at {worst.name}: {worst.example}", self.misses))


def _over_margin(run: _Searches) -> Finding | None:
    return run.blame(run.totals) if run.ratio > run.limit else None


def _outlier(run: _Searches) -> Finding | None:
    far = outliers.drifted("one request's beams drift", run.furthest, run.yardstick, OUTLIER)
    return run.blame(far) if run.furthest > OUTLIER else None


def _missed(run: _Searches) -> Finding | None:
    # In float32 only an exact tie can lead a whole search astray, and two such are beyond chance.
    astray = run.dtype == "float32" and not run.usual and sum(s.missed == 1 for s in run.all) > 1
    if run.missed <= run.most_missed and not astray:
        return None
    worst = max(run.all, key=lambda search: search.missed - search.missed_floor)
    return Finding(run.misses, [f"at {worst.name}: {worst.example}"])


def _few_requests(run: _Searches) -> str | None:
    return outliers.too_few(len(run.all), run.is_moe)


def _some_outliers(run: _Searches) -> Finding | None:
    summary = outliers.unsettled(run.worst, OUTLIER)
    return run.blame(summary) if summary else None


def _unresolved(run: _Searches) -> str | None:
    return outliers.unresolved(run.ratio, run.margin, run.limit)


def _high_floor(run: _Searches) -> str | None:
    if not run.is_coarse or run.reproduces_baseline():
        return None
    summary = (
        f"healthy searches are so far from the oracle's (by {run.floor:.2g} nats, with "
        f"{run.usual:.0%} of its beams missed) that gross faults could pass"
    )
    accept = "run a version that you trust once with --trtllm-accept"
    if run.yardstick == "baseline":
        return f"{summary}, and this run does not reproduce its baseline; {accept}"
    return f"{summary}; use a finer precision, or {accept}"


def _unfailable(run: _Searches) -> Finding | None:
    few = Finding(f"{run.few}; use more samples, or a finer precision", [run.misses])
    return None if run.has_totals or run.most_missed < 1 else few


def _within(run: _Searches) -> Finding:
    limit = f"; the limit is {run.most_missed:.0%}"
    misses = run.misses + limit * (run.most_missed < 1)
    return Finding(run.totals, [misses]) if run.has_totals else Finding(misses, [run.few])


RULES = (
    Rule("over-margin", REGRESSION, _over_margin, "The totals are surely beyond the margin", True),
    Rule("outlier", REGRESSION, _outlier, f"A request's totals are {OUTLIER:g} floors off", True),
    Rule("missed", REGRESSION, _missed, "Too many of the oracle's beams are missed", True),
    Rule("few-requests", INCONCLUSIVE, _few_requests, "A mixture has too few requests to tell"),
    Rule("some-outliers", NEEDS_REASON, _some_outliers, "A mixture has too few outliers to fail"),
    Rule("unresolved", NEEDS_REASON, _unresolved, "Twice the margin, but not significantly"),
    Rule("unfailable", INCONCLUSIVE, _unfailable, "Few totals are known, and misses cannot fail"),
    Rule("high-floor", NEEDS_BASELINE, _high_floor, "Rounding alone could hide a gross fault"),
    Rule("within-limit", PASSED, _within, "No rule above found anything"),
)


def judge(
    searches: Sequence[Search], dtype: str, alpha: float, is_moe: bool, yardstick: str = "floor"
) -> list[Finding]:
    run = _Searches(searches, dtype, alpha, is_moe, yardstick)
    data: dict[str, Any] = {"floor": run.floor, "missed": run.missed, "missed_floor": run.usual}
    ratio, limit = (run.ratio, run.limit) if run.scored else (None, None)
    shown = (f"drift {ratio:.2f}x {yardstick}", f"{limit:.2f}x") if run.scored else ()
    data["scored"] = len(run.scored)
    # For `compare`, which pairs two runs request by request.
    data["searches"] = [[search.error, search.error_floor, search.missed] for search in searches]
    figures = Finding("", measured=ratio, limit=limit, data=data, shown=shown)
    return [*apply(RULES, run), figures]
