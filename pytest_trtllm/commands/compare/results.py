"""Decides whether a stored result is significantly worse than an earlier one of the same check."""

from __future__ import annotations

from contextlib import suppress

from ...core.statistics.record import UNUSABLE_STATISTICS, DamagedStatistics
from ...core.verdict import PASSED, RECORDED, REGRESSION, Result
from .decoding_metrics import BEAMS, DRIFT, SPECULATION
from .metric import Difference, Figure
from .score_metrics import AGGREGATE, CHECKLIST, EXPORT_COST, SCORES, SIMILARITY

# A check's history shows the first of these that its result has.
_METRICS = (SPECULATION, DRIFT, SCORES, SIMILARITY, BEAMS, EXPORT_COST, AGGREGATE, CHECKLIST)
# Every pass of these gates stores the statistics of a metric.
_MEASURED_GATES = ("drift", "speculation", "paired", "similarity", "export-cost", "aggregate")


def is_passing(result: Result) -> bool:
    """Return whether the result's status is passed or recorded."""
    return result.status in (PASSED, RECORDED)


def history_figure(result: Result) -> Figure | None:
    """Return the number that a check's history plots for a result, or None if it has none."""
    for metric in _METRICS:
        if metric.is_in(result):
            with suppress(*UNUSABLE_STATISTICS):
                return metric.figure(result)
    return None


def compare_results(old: Result, new: Result, alpha: float) -> Difference:
    """Return how `new` differs from `old`, in its status and in each metric that both have.

    Raises DamagedStatistics if both passed and the statistics of one cannot be read.
    """
    statuses = f"the verdict was {old.status}, and is now {new.status}"
    if not old.judged or new.status == "waived":
        return Difference(None, statuses)
    if not new.judged:
        # An error or a skip may hide any regression.
        text = f"{statuses}: {new.summary}".removesuffix(": ")
        return Difference(True if is_passing(old) else None, text)
    try:
        difference = _compare_metrics(old, new, alpha) or Difference(False, statuses)
    except UNUSABLE_STATISTICS as error:
        if old.status == new.status == PASSED:
            raise DamagedStatistics(str(error)) from error
        # A hard failure ends a check before it has figures, and a new baseline may have none.
        has_regression = REGRESSION in (old.status, new.status)
        difference = Difference(False if has_regression else None, statuses)
    # A systematic bias can fail a check and leave the size of the drift as it was.
    if new.status == REGRESSION and old.status != REGRESSION and not difference.worse:
        return Difference(True, f"now a regression: {new.summary}")
    return difference


def _compare_metrics(old: Result, new: Result, alpha: float) -> Difference | None:
    """Compare two results on all the metrics that they share; it is worse if any of them is.

    Returns None if neither has a metric, as for a check that stores only a status.
    """
    old_metrics = [metric for metric in _METRICS if metric.is_in(old)]
    new_metrics = [metric for metric in _METRICS if metric.is_in(new)]
    for result, metrics in ((old, old_metrics), (new, new_metrics)):
        if result.gate in _MEASURED_GATES and not metrics:
            raise DamagedStatistics(f"there are no figures of the {result.gate} gate")
    if not old_metrics and not new_metrics:
        return None
    shared = [metric for metric in old_metrics if metric in new_metrics]
    if not shared:
        return Difference(None, "only one of the two runs stored figures for it")
    differences = [metric.compare(old, new, alpha / len(shared)) for metric in shared]
    outcomes = [difference.worse for difference in differences if difference.worse is not None]
    text = "; ".join(difference.text for difference in differences)
    return Difference(any(outcomes) if outcomes else None, text)
