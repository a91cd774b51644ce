"""Each check's history over stored runs. No engine is needed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from ...core.verdict import Result
from ...report import run_status
from ...report.history import BETTER, DAMAGED, SAME, TONES, UNKNOWN, WORSE, Comparison, History
from ...report.results import Run
from ...runner.checker import FALSE_ALARMS_PER_RUN
from ...runner.provenance import changes
from .runs import DamagedFigures, difference, figure, passes


def compare(runs: Sequence[Run]) -> Comparison:
    """Compare the last of the runs, which are in order, with the earlier ones."""
    checks = _matched(runs)
    alpha = FALSE_ALARMS_PER_RUN / max(len(checks), 1) / (len(runs) - 1)
    histories = [_history(results, alpha) for results in checks]
    histories.sort(key=lambda check: (list(TONES).index(check.status), check.name))
    dates = [run.started or "an unknown date" for run in runs]
    return Comparison(dates, histories, _shortfall(runs[-1]))


def _shortfall(run: Run) -> run_status.Standing | None:
    """Return the run's standing, unless the run is complete and has passed."""
    whole = set(run.planned) <= {result.case for result in run.results}
    if whole and run.compared_something and not run.failed:
        return None
    return run_status.standing(run)


def _matched(runs: Sequence[Run]) -> list[list[Result | None]]:
    """By check, its result in each run.

    Changed options change a test's id, so that counts only where a run has several.
    """
    shown = [[r for r in run.results if r.task] for run in runs]
    counts = [Counter((r.model, r.task) for r in results) for results in shown]
    found: dict[tuple[str, ...], list[Result | None]] = {}
    for at, results in enumerate(shown):
        seen = Counter[tuple[str, ...]]()
        for result in results:
            key: tuple[str, ...] = result.model, result.task
            if any(count[result.model, result.task] > 1 for count in counts):
                key += (result.case,)
            seen[key] += 1
            found.setdefault((*key, str(seen[key])), [None] * len(runs))[at] = result
    return list(found.values())


def _history(results: Sequence[Result | None], alpha: float) -> History:
    """Return a check's history from its result in each run."""
    figures = [figure(result) if result else None for result in results]
    unit = next((shown.name for shown in reversed(figures) if shown), "")
    values = [shown.value if shown and shown.name == unit else None for shown in figures]
    known = {number: result for number, result in enumerate(results) if result}
    *_, newest = known.values()
    name, latest = f"{newest.model} {newest.configuration} {newest.task}", results[-1]
    if not latest:
        return History(name, UNKNOWN, "it is not in the last run", unit, values)
    judged = [n for n, result in known.items() if result.judged and n + 1 < len(results)]
    if not judged:
        return History(name, UNKNOWN, "no earlier run judged it", unit, values)
    # Beside a run that had a regression, almost anything would be no worse.
    passing = [number for number in judged if passes(known[number])]
    with_figures = [number for number in passing if figures[number]]
    start = (with_figures or passing or judged)[0]
    first = previous = known[start]
    changed = changes(first.provenance, latest.provenance, most=None)
    history = History(name, *_status(first, latest, alpha), unit, values, changes=changed)
    for number in [*judged[judged.index(start) + 1 :], len(results) - 1]:
        result = known[number]
        if _status(first, result, alpha)[0] in (WORSE, BETTER):
            crept = _status(previous, result, alpha)[0] == SAME
            before = first if crept else previous
            suspects = changes(before.provenance, result.provenance, most=None)
            return replace(history, moved=number, crept=crept, suspects=suspects)
        previous = result
    return history


def _status(old: Result, new: Result, alpha: float) -> tuple[str, str]:
    """Return one of TONES, and the difference in words."""
    try:
        forward = difference(old, new, alpha)
        better = forward.worse is False and difference(new, old, alpha).worse
    except DamagedFigures as error:
        return DAMAGED, f"its stored figures cannot be read ({error}); give the files unedited"
    if forward.worse is None:
        return UNKNOWN, forward.text
    if forward.worse:
        return WORSE, forward.text
    return (BETTER if better else SAME), forward.text
