"""How a run stands, in the words that every report uses."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from ..core.verdict import PASSED, RECORDED, REGRESSION, Result
from .results import HARMLESS, Run

NOTHING_COMPARED = "Accuracy tests were selected, but none compared anything, so the run fails."
_UNITS = {"drift": "x"}


@dataclass(frozen=True)
class Standing:
    """`tone` is "good", "bad" or "neutral". Neither text holds anything from the results."""

    tone: str
    headline: str
    explanation: str


def standing(run: Run) -> Standing:
    if not run.complete:
        why = "This run is still going, was cut short, or lacks some of its jobs. It is not a pass."
        return Standing("bad", "INCOMPLETE", why)
    if not run.compared_something:
        return Standing("bad", "NOTHING COMPARED", "No output was judged, so the run fails.")
    counts = run.counts
    if run.troubled:
        others = sum(n for status, n in counts.items() if status not in (*HARMLESS, REGRESSION))
        why = f"{_checks(counts[REGRESSION])} found a regression." * bool(counts[REGRESSION])
        why += f" {_checks(others)} broke or could not tell." * bool(others)
        return Standing("bad", "FAILED", why.strip())
    why = f"{_checks(counts[PASSED])} passed."
    if counts[RECORDED]:
        why += f" {_checks(counts[RECORDED])} stored a new reference or baseline."
    if absent := len(set(run.planned) - {result.case for result in run.results}):
        why += f" {absent:,} of {len(run.planned):,} planned tests are not part of this run."
        return Standing("neutral", "PARTIAL", why)
    if not counts[PASSED]:
        return Standing("neutral", "RECORDED", why)
    return Standing("good", "PASSED", why)


def _checks(count: int) -> str:
    return f"{count:,} check{'s' * (count != 1)}"


def tone(status: str) -> str:
    if status not in HARMLESS:
        return "bad"
    return "good" if status == PASSED else "neutral"


def status_word(status: str) -> str:
    return status if status in HARMLESS else status.upper()


def in_order(results: Iterable[Result]) -> list[Result]:
    return sorted(results, key=lambda r: (r.model, r.configuration, r.task, r.case))


def worst_first(results: Iterable[Result]) -> list[Result]:
    ranks = {REGRESSION: 0, "waived": 2, "skipped": 3, RECORDED: 4, PASSED: 5, "ran": 6}
    return sorted(in_order(results), key=lambda result: ranks.get(result.status, 1))


def figure(result: Result, value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}{_UNITS.get(result.gate, '')}"


def engine(result: Result) -> str:
    return f"{result.backend} on {result.device}" if result.device else ""


def engines(run: Run) -> list[str]:
    return sorted({engine(result) for result in run.results} - {""})


def limits_text(run: Run) -> str:
    return " ".join(f"--{name.replace('_', '-')} {value}" for name, value in run.limits.items())
