"""Each check's history over stored runs. No engine is needed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from ..core.verdict import Result
from ..gates.runs import difference, figure
from ..report.history import BETTER, SAME, TONES, UNKNOWN, WORSE, Comparison, History
from ..report.results import Run
from ..runner.checker import FALSE_ALARMS_PER_RUN
from ..runner.provenance import changes


def compare(runs: Sequence[Run]) -> Comparison:
    checks = _matched(runs)
    alpha = FALSE_ALARMS_PER_RUN / max(len(checks), 1) / (len(runs) - 1)
    found = [_history(results, alpha) for results in checks]
    found.sort(key=lambda check: (list(TONES).index(check.status), check.name))
    return Comparison([run.started or "an unknown date" for run in runs], found)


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
    figures = [result and figure(result) for result in results]
    unit = next((one[0] for one in figures if one), "")
    values = [one[1] if one and one[0] == unit else None for one in figures]
    known = {at: result for at, result in enumerate(results) if result}
    (*_, last), latest = known.values(), results[-1]
    name = f"{last.model} {last.configuration} {last.task}"
    earlier = {
        at: result for at, result in known.items() if result.judged and at + 1 < len(results)
    }
    if not earlier or not latest:
        text = "it is not in the last run" if not latest else "no earlier run judged it"
        return History(name, UNKNOWN, text, unit, values)
    judged = {**earlier, len(results) - 1: latest}
    first, before = judged[min(judged)], judged[min(judged)]
    status, text = _status(first, latest, alpha)
    for at, result in judged.items():
        if _status(first, result, alpha)[0] in (WORSE, BETTER):
            crept = _status(before, result, alpha)[0] == SAME
            found = changes((first if crept else before).provenance, result.provenance)
            return History(name, status, text, unit, values, at, crept, found)
        before = result
    found = changes(first.provenance, latest.provenance)
    return History(name, status, text, unit, values, changes=found)


def _status(old: Result, new: Result, alpha: float) -> tuple[str, str]:
    found = difference(old, new, alpha)
    if found.worse is None or found.worse:
        return (WORSE if found.worse else UNKNOWN), found.text
    return (BETTER if difference(new, old, alpha).worse else SAME), found.text
