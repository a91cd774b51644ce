"""The rules for beam search, where an engine reports only each beam's tokens and total logprob.

Two things are compared with healthy runs: how far those totals (cumulative logprobs) are from the
oracle's, and how many of the oracle's beams the search missed. The table of rules is at the end.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from ...core.statistics.decoding import BeamStats, SearchStats
from ...core.verdict import INCONCLUSIVE, NEEDS_BASELINE, NEEDS_REASON, PASSED, REGRESSION, Finding
from ...gates import outliers
from ...gates.intervals import confidence_half_width
from ...gates.rules import Rule, apply, with_cells
from ..drift import resolution
from ..drift.comparison import MARGINS_WITHOUT_DIRECTION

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
# Caps the half-width of a confidence interval of log ratios, which is infinite for one search.
_MAX_HALF_WIDTH = 9.0


@dataclass(frozen=True)
class Search:
    """One of the engine's beam searches, compared with the oracle's search for the same prompt.

    `error` is the mean absolute error of its beams' cumulative logprobs, in nats, or None if the
    oracle has scored none of its beams. `missed` is the fraction of the oracle's beams that it
    lacks. The two floors are those figures for a healthy run, and `accepted_error` and
    `accepted_missed` are the baseline's, if there is one. `example` describes a beam for messages.
    """

    name: str
    error: float | None
    error_floor: float
    missed: float
    missed_floor: float
    example: str = ""
    accepted_error: float | None = None
    accepted_missed: float | None = None

    def ratio(self, min_floor: float = 0.0) -> float:
        """Return this search's error over its noise floor, which counts as at least `min_floor`."""
        return ((self.error or 0.0) + EPSILON) / (max(self.error_floor, min_floor) + EPSILON)


@dataclass(frozen=True)
class _Batch:
    """The beam searches of one batch, with the statistics that the rules test.

    `alpha` is the false-alarm probability of each of the two significance tests. `yardstick` says
    where the floors come from: "floor" for the oracle's healthy runs, or "baseline".
    """

    searches: Sequence[Search]
    dtype: str
    alpha: float
    is_moe: bool
    yardstick: str

    @property
    def margin(self) -> float:
        """Return the multiple of the noise floor that a healthy engine may reach in this dtype."""
        return MARGINS_WITHOUT_DIRECTION[self.dtype]

    @cached_property
    def scored(self) -> list[Search]:
        """Return the searches with a known error, as the oracle has scored one of their beams."""
        return [search for search in self.searches if search.error is not None]

    @property
    def has_totals(self) -> bool:
        """Return whether there are several searches, and at least half have a known error."""
        return 2 * len(self.scored) >= len(self.searches) > 1

    @cached_property
    def error_floor(self) -> float:
        """Return the mean error of a healthy run's cumulative logprobs, in nats."""
        return fmean(search.error_floor for search in self.searches)

    @cached_property
    def log_ratios(self) -> list[float]:
        """Return the log of each scored search's error over its own noise floor."""
        return [math.log(search.ratio()) for search in self.scored]

    @property
    def ratio(self) -> float:
        """Return the geometric mean of the searches' errors over their floors, or 1 without any."""
        return math.exp(fmean(self.log_ratios or [0.0]))

    @cached_property
    def ratio_limit(self) -> float:
        """Return the mean ratio of error to floor above which the batch is a regression.

        It is the margin, widened by the ratio's confidence interval, and at most OUTLIER.
        """
        half_width = min(confidence_half_width(self.log_ratios, self.alpha), _MAX_HALF_WIDTH)
        return min(self.margin * math.exp(half_width), OUTLIER)

    @cached_property
    def outlier_ratios(self) -> list[float]:
        """Return each scored search's error over the larger of its own floor and the mean floor."""
        return [search.ratio(self.error_floor) for search in self.scored]

    @cached_property
    def missed(self) -> float:
        """Return the mean fraction of the oracle's beams that the engine's searches missed."""
        return fmean(search.missed for search in self.searches)

    @cached_property
    def missed_floor(self) -> float:
        """Return the mean fraction of the oracle's beams that a healthy run misses."""
        return fmean(search.missed_floor for search in self.searches)

    @cached_property
    def missed_limit(self) -> float:
        """Return the fraction of missed beams above which the batch is a regression.

        At 1 or more, no number of missed beams could fail the batch.
        """
        excess = [search.missed - self.margin * search.missed_floor for search in self.searches]
        return (
            self.margin * self.missed_floor
            + SPARE_MISSES
            + confidence_half_width(excess, self.alpha)
        )

    @property
    def has_high_floor(self) -> bool:
        """Return whether healthy runs are so far from the oracle that a gross fault could pass."""
        if self.has_totals:
            return self.error_floor > HIGH_FLOOR
        return self.error_floor > HIGH_FLOOR or self.missed_floor > HIGH_MISSES

    def reproduces_baseline(self) -> bool:
        """Return whether each search misses as many beams, and errs as much, as when accepted."""
        if any(search.missed != search.accepted_missed for search in self.searches):
            return False
        changes = [
            abs((search.error or 0.0) - (search.accepted_error or 0.0)) for search in self.searches
        ]
        return fmean(changes) <= REPRODUCED and max(changes) <= HIGH_FLOOR

    def describe_drift(self) -> str:
        """Return a sentence that gives the mean ratio of error to noise floor, and its limit."""
        subject = "the beams' logprobs drift"
        return outliers.describe_drift_ratio(subject, self.ratio, self.yardstick, self.ratio_limit)

    def describe_misses(self) -> str:
        """Return a sentence that compares the fraction of missed beams with a healthy run's."""
        return (
            f"{self.missed:.0%} of the reference's beams missed, where a healthy run misses "
            f"{self.missed_floor:.0%}"
        )

    def describe_scored(self) -> str:
        """Return a sentence that says for how few of the searches the error is known."""
        counts = f"{len(self.scored)} of {len(self.searches)}"
        return f"totals could be compared for only {counts} requests"

    def table_cells(self, subject: str, ratio: float, limit: float) -> tuple[str, str]:
        """Return a ratio and its limit as the verdict table prints them: "drift 1.02x floor"."""
        return f"{subject} {ratio:.2f}x {self.yardstick}", f"{limit:.2f}x"

    def with_worst_search(self, summary: str, shown: tuple[str, str]) -> Finding:
        """Return a finding with this summary and row, which quotes the search that errs most."""
        worst = max(self.scored, key=lambda search: search.ratio(self.error_floor))
        details = f"at {worst.name}: {worst.example}", self.describe_misses()
        return Finding(summary, details, shown=shown)


def _over_margin(batch: _Batch) -> Finding | None:
    """Return a finding if the mean error of the beams' logprobs is significantly too high."""
    if batch.ratio > batch.ratio_limit:
        shown = batch.table_cells("drift", batch.ratio, batch.ratio_limit)
        return batch.with_worst_search(batch.describe_drift(), shown)
    return None


def _outlier(batch: _Batch) -> Finding | None:
    """Return a finding if a search's error is over OUTLIER times the noise floor.

    In a mixture of experts it takes several such searches.
    """
    ratio = outliers.failing_ratio(batch.outlier_ratios, batch.is_moe)
    if ratio > OUTLIER:
        summary = outliers.describe_drift_ratio(
            "one request's beams drift", ratio, batch.yardstick, OUTLIER
        )
        return batch.with_worst_search(summary, batch.table_cells("worst request", ratio, OUTLIER))
    return None


def _missed(batch: _Batch) -> Finding | None:
    """Return a finding if the engine missed significantly too many of the oracle's beams."""
    # In float32 only an exact tie can change a whole search, and two such ties are too improbable.
    wholly_missed = sum(search.missed == 1 for search in batch.searches)
    is_improbable = batch.dtype == "float32" and not batch.missed_floor and wholly_missed > 1
    if batch.missed <= batch.missed_limit and not is_improbable:
        return None
    worst = max(batch.searches, key=lambda search: search.missed - search.missed_floor)
    shown = f"{batch.missed:.0%} of beams missed", f"{batch.missed_limit:.0%}"
    if batch.missed <= batch.missed_limit:
        shown = f"{wholly_missed} searches wholly missed", "1"
    return Finding(batch.describe_misses(), [f"at {worst.name}: {worst.example}"], shown=shown)


def _few_requests(batch: _Batch) -> str | None:
    """Return a message if a mixture of experts ran too few searches for outliers to fail it."""
    return outliers.describe_too_few_requests(len(batch.searches), batch.is_moe)


def _some_outliers(batch: _Batch) -> Finding | None:
    """Return a finding if any search's error is over OUTLIER times the noise floor.

    Only a mixture of experts with too few outliers for a regression gets as far as this rule.
    """
    worst = max(batch.outlier_ratios, default=1.0)
    summary = outliers.describe_unconfirmed_outlier(worst, OUTLIER)
    shown = batch.table_cells("worst request", worst, OUTLIER)
    return batch.with_worst_search(summary, shown) if summary else None


def _unresolved(batch: _Batch) -> Finding | None:
    """Return a finding if the mean error is far over the margin, but not significantly so."""
    summary = outliers.describe_insignificant_drift(batch.ratio, batch.margin, batch.ratio_limit)
    limit = outliers.UNRESOLVED_MARGINS * batch.margin
    return with_cells(summary, *batch.table_cells("drift", batch.ratio, limit))


def _high_floor(batch: _Batch) -> str | None:
    """Return a message if the noise floor could hide a gross fault.

    Return None all the same if the run reproduces its baseline.
    """
    if not batch.has_high_floor or batch.reproduces_baseline():
        return None
    summary = (
        f"healthy searches are so far from the oracle's (by {batch.error_floor:.2g} nats, with "
        f"{batch.missed_floor:.0%} of its beams missed) that gross faults could pass"
    )
    accept = "run a version that you trust once with --trtllm-accept"
    if batch.yardstick == "baseline":
        return f"{summary}, and this run does not reproduce its baseline; {accept}"
    return f"{summary}; use a finer precision, or {accept}"


def _unfailable(batch: _Batch) -> Finding | None:
    """Return a finding if no engine could fail: few errors are known, and misses have no limit."""
    if batch.has_totals or batch.missed_limit < 1:
        return None
    summary = f"{batch.describe_scored()}; use more samples, or a finer precision"
    return Finding(summary, [batch.describe_misses()])


def _within_limit(batch: _Batch) -> Finding:
    """Return the finding for a batch that passes, with its drift and its missed beams."""
    misses = batch.describe_misses()
    if batch.missed_limit < 1:
        misses += f"; the limit is {batch.missed_limit:.0%}"
    if batch.has_totals:
        return Finding(batch.describe_drift(), [misses])
    return Finding(misses, [batch.describe_scored()])


RULES = (
    Rule(
        "over-margin",
        REGRESSION,
        _over_margin,
        "The totals' error is significantly over the margin",
        final=True,
    ),
    Rule(
        "outlier",
        REGRESSION,
        _outlier,
        f"A request's totals are off by {OUTLIER:g} times the noise floor",
        final=True,
    ),
    Rule("missed", REGRESSION, _missed, "Too many of the oracle's beams are missed", final=True),
    Rule("few-requests", INCONCLUSIVE, _few_requests, "A mixture of experts has too few requests"),
    Rule("some-outliers", NEEDS_REASON, _some_outliers, "A mixture has too few outliers to fail"),
    Rule("unresolved", NEEDS_REASON, _unresolved, "Twice the margin, but not significantly"),
    Rule("unfailable", INCONCLUSIVE, _unfailable, "Few totals are known, and misses cannot fail"),
    Rule("high-floor", NEEDS_BASELINE, _high_floor, "Rounding alone could hide a gross fault"),
    Rule("within-limit", PASSED, _within_limit, "No rule above found anything"),
)


def judge(
    searches: Sequence[Search], dtype: str, alpha: float, is_moe: bool, yardstick: str = "floor"
) -> list[Finding]:
    """Return the rules' findings on one batch of beam searches, and a note with its statistics.

    `alpha` is the false-alarm probability, which the tests of the errors and of the missed beams
    share. `yardstick` is "baseline" if the searches' floors come from one.
    """
    batch = _Batch(searches, dtype, alpha / 2, is_moe, yardstick)
    return [*apply(RULES, batch), _statistics_note(batch)]


def _statistics_note(batch: _Batch) -> Finding:
    """Return a note that carries the batch's statistics to the reports and to `compare`."""
    data = BeamStats(
        floor=batch.error_floor,
        missed=batch.missed,
        missed_floor=batch.missed_floor,
        scored=len(batch.scored),
        searches=[SearchStats(s.error, s.error_floor, s.missed) for s in batch.searches],
    ).to_data()
    if not batch.scored:
        return Finding("", data=data)
    shown = batch.table_cells("drift", batch.ratio, batch.ratio_limit)
    return Finding("", measured=batch.ratio, limit=batch.ratio_limit, data=data, shown=shown)
