"""Whether one stored result is significantly worse than an earlier one of the same check."""

from __future__ import annotations

from contextlib import suppress

from ...core.verdict import PASSED, RECORDED, REGRESSION, Result
from .run_metrics import METRICS, Difference, Figure

# What the figures of a damaged results.json raise.
_DAMAGE = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError)
# Every pass of these gates stores the figures of a metric, and has since the first release.
_MEASURED_GATES = ("drift", "speculation", "paired", "similarity", "export-cost", "aggregate")


class DamagedFigures(Exception):
    """A result that passed lacks the figures by which it would be compared."""


def passes(result: Result) -> bool:
    return result.status in (PASSED, RECORDED)


def figure(result: Result) -> Figure | None:
    """Return the number that a check's history shows, if the result has one."""
    for metric in METRICS:
        with suppress(*_DAMAGE):
            if metric.is_in(result):
                return metric.figure(result)
    return None


def difference(old: Result, new: Result, alpha: float) -> Difference:
    """Return how `new` differs from `old`, in its status and in each metric that both have.

    Raises DamagedFigures if both passed and the figures of one cannot be read.
    """
    statuses = f"{old.status}, then {new.status}"
    if not old.judged or new.status == "waived":
        return Difference(None, statuses)
    if not new.judged:
        # An error or a skip may hide any regression.
        return Difference(passes(old) or None, f"{statuses}: {new.summary}".removesuffix(": "))
    try:
        compared = _in_metrics(old, new, alpha) or Difference(False, statuses)
    except _DAMAGE as error:
        if old.status == new.status == PASSED:
            raise DamagedFigures(repr(error)) from error
        # A hard failure ends a check before it has figures, and a new baseline may have none.
        compared = Difference(False if REGRESSION in (old.status, new.status) else None, statuses)
    # A systematic fault can fail a check and leave the size of the drift as it was.
    if new.status == REGRESSION != old.status and not compared.worse:
        return Difference(True, f"now a regression: {new.summary}")
    return compared


def _in_metrics(old: Result, new: Result, alpha: float) -> Difference | None:
    """Return the difference in all the metrics, or None for a check that has only a status."""
    for result in (old, new):
        if result.gate in _MEASURED_GATES and not any(m.is_in(result) for m in METRICS):
            raise LookupError(f"no figures of the {result.gate} gate")
    shared = [metric for metric in METRICS if metric.is_in(old) and metric.is_in(new)]
    if not shared:
        if any(metric.is_in(result) for metric in METRICS for result in (old, new)):
            return Difference(None, "only one of the two runs stored figures for it")
        return None
    each = [metric.compare(old, new, alpha / len(shared)) for metric in shared]
    verdicts = [difference.worse for difference in each if difference.worse is not None]
    text = "; ".join(difference.text for difference in each)
    return Difference(any(verdicts) if verdicts else None, text)
