"""Builds each check's history over several stored runs. No engine is needed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from ...core.check_names import task_label
from ...core.statistics.record import DamagedStatistics
from ...core.verdict import Result
from ...report import run_status
from ...report.history import (
    BETTER,
    DAMAGED,
    SAME,
    TONES,
    UNKNOWN,
    WORSE,
    CheckHistory,
    RunComparison,
)
from ...report.results import RunResults
from ...runner.checker import FALSE_ALARMS_PER_RUN
from ...runner.provenance import changes
from .results import compare_results, history_figure, is_passing


def compare(runs: Sequence[RunResults], names: Sequence[str] = ()) -> RunComparison:
    """Compare each check in the last run with the earlier runs.

    `names` has a name for each run, and by default they are numbered.
    """
    checks = _results_by_check(runs)
    alpha = FALSE_ALARMS_PER_RUN / max(len(checks), 1) / (len(runs) - 1)
    histories = [_history(results, alpha) for results in checks]
    histories.sort(key=lambda history: (list(TONES).index(history.status), history.name))
    dates = [run.started or "an unknown date" for run in runs]
    names = names or [f"run {number}" for number in range(1, len(runs) + 1)]
    return RunComparison(names, dates, histories, _status_unless_passed(runs[-1]))


def _status_unless_passed(run: RunResults) -> run_status.RunStatus | None:
    """Return the run's overall status, or None if it ran every planned test and passed."""
    ran_everything = set(run.planned) <= {result.case for result in run.results}
    if ran_everything and run.compared_something and not run.failed:
        return None
    return run_status.overall_status(run)


def _results_by_check(runs: Sequence[RunResults]) -> list[list[Result | None]]:
    """Return, for each check, its result in every run, with None where a run lacks it.

    Results are matched by model and task. A changed option changes a test's name, so the name is
    used too only where some run has several results for one model and task.
    """
    results_by_run = [[result for result in run.results if result.task] for run in runs]
    ambiguous: set[tuple[str, str]] = set()
    for results in results_by_run:
        counts = Counter((result.model, result.task) for result in results)
        ambiguous.update(pair for pair, count in counts.items() if count > 1)

    checks: dict[tuple[str, ...], list[Result | None]] = {}
    for run_index, results in enumerate(results_by_run):
        occurrences = Counter[tuple[str, ...]]()
        for result in results:
            key: tuple[str, ...] = result.model, result.task
            if key in ambiguous:
                key += (result.case,)
            occurrences[key] += 1
            check_results = checks.setdefault((*key, str(occurrences[key])), [None] * len(runs))
            check_results[run_index] = result
    return list(checks.values())


def _history(results: Sequence[Result | None], alpha: float) -> CheckHistory:
    """Return one check's history from its result in each run, where None means that it has none.

    The last run is compared with the earliest that passed. The runs in between are then searched
    for the first significant change.
    """
    figures = [history_figure(result) if result else None for result in results]
    unit = next((figure.name for figure in reversed(figures) if figure), "")
    values = [figure.value if figure and figure.name == unit else None for figure in figures]
    result_by_run = {index: result for index, result in enumerate(results) if result}
    newest = result_by_run[max(result_by_run)]
    name = f"{newest.model} {newest.configuration} {task_label(newest.task)}"

    last_index = len(results) - 1
    last = results[last_index]
    if not last:
        return CheckHistory(name, UNKNOWN, "it is not in the last run", unit, values)
    judged = [
        index for index, result in result_by_run.items() if result.judged and index < last_index
    ]
    if not judged:
        return CheckHistory(name, UNKNOWN, "no earlier run judged it", unit, values)
    # Beside a run that had a regression, almost anything would be no worse.
    passing = [index for index in judged if is_passing(result_by_run[index])]
    passing_with_figures = [index for index in passing if figures[index]]
    first_index = (passing_with_figures or passing or judged)[0]
    first = result_by_run[first_index]

    status, text = _classify(first, last, alpha)
    all_changes = changes(first.provenance, last.provenance, most=None)
    history = CheckHistory(name, status, text, unit, values, changes=all_changes)
    previous = first
    for index in [*(index for index in judged if index > first_index), last_index]:
        result = result_by_run[index]
        if _classify(first, result, alpha)[0] in (WORSE, BETTER):
            crept = _classify(previous, result, alpha)[0] == SAME
            before = first if crept else previous
            suspects = changes(before.provenance, result.provenance, most=None)
            return replace(history, moved=index, crept=crept, suspects=suspects)
        previous = result
    return history


def _classify(old: Result, new: Result, alpha: float) -> tuple[str, str]:
    """Return whether `new` is WORSE, SAME, BETTER, UNKNOWN or DAMAGED, and the reason in words."""
    try:
        difference = compare_results(old, new, alpha)
        if difference.worse is None:
            return UNKNOWN, difference.text
        if difference.worse:
            return WORSE, difference.text
        is_better = compare_results(new, old, alpha).worse
    except DamagedStatistics as error:
        return DAMAGED, f"its stored figures cannot be read ({error}); give the files unedited"
    return (BETTER if is_better else SAME), difference.text
