"""How a run stands, in the words that every report uses."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from ..core.verdict import PASSED, RECORDED, REGRESSION, Result
from .results import HARMLESS, Run
from .wording import cut

# Each kind of evidence below top-k: its label, and what it misses.
_WEAKER = {
    "chosen": (
        "one logprob",
        "only the chosen token's logprob was compared, so a fault among the other tokens can pass",
    ),
    "tokens": (
        "tokens only",
        "no logprobs were compared, so a fault can pass unless it changes a token",
    ),
}


@dataclass(frozen=True)
class Standing:
    """`tone` is "good", "bad" or "neutral". Neither text holds anything from the results."""

    tone: str
    headline: str
    explanation: str


def standing(run: Run) -> Standing:
    """Its tone is bad exactly if the run has failed."""
    tone, headline, why = _outcome(run)
    weaker = Counter(map(_weaker, run.results))
    for label, misses in _WEAKER.values():
        if count := weaker[label, misses]:
            why += f" {_checks(count)} had weaker evidence ({label}): {misses}."
    return Standing(tone, headline + " (judged again)" * bool(run.limits), why)


def _outcome(run: Run) -> tuple[str, str, str]:
    if not run.complete:
        why = "This run is still going, was cut short, or lacks some of its jobs. It is not a pass."
        return "bad", "INCOMPLETE", why
    if run.empty:
        why = "Accuracy tests were asked for, but none compared anything, so the run fails."
        return "bad", "NOTHING COMPARED", why
    counts = run.counts
    if run.troubled:
        others = sum(n for status, n in counts.items() if status not in (*HARMLESS, REGRESSION))
        why = f"{_checks(counts[REGRESSION])} found a regression." * bool(counts[REGRESSION])
        why += f" {_checks(others)} had an error or could not tell." * bool(others)
        return "bad", "FAILED", why.strip()
    if not run.compared_something:
        return "neutral", "NOT TESTED", "This run says nothing about accuracy."
    why = f"{_checks(counts[PASSED])} passed." * bool(counts[PASSED])
    if counts[RECORDED]:
        why += f" {_checks(counts[RECORDED])} stored a new reference or baseline."
    if absent := len(set(run.planned) - {result.case for result in run.results}):
        why += f" {absent:,} of {len(run.planned):,} planned tests are not part of this run."
        return "neutral", "PARTIAL", why.strip()
    return ("good", "PASSED", why) if counts[PASSED] else ("neutral", "RECORDED", why.strip())


def _weaker(result: Result) -> tuple[str, str]:
    return _WEAKER.get(str(result.data.get("evidence")), ("", ""))


def caveat(result: Result) -> str:
    """What follows a status or a figure that rests on weaker evidence."""
    label, _ = _weaker(result)
    return label and f" ({label})"


def weaker_evidence(result: Result) -> str:
    return _weaker(result)[1]


def notices_of(result: Result) -> list[str]:
    found = result.data.get("notices") or []
    return list(map(str, found if isinstance(found, list | tuple) else [found]))


def notices(run: Run) -> list[str]:
    """Each once. One that only a single test gave has that test's name in front."""
    tests: dict[str, set[str]] = {}
    for result in in_order(run.results):
        for notice in notices_of(result):
            tests.setdefault(notice, set()).add(result.case or result.test)
    return [text if len(names) > 1 else f"{min(names)}: {text}" for text, names in tests.items()]


def _checks(count: int) -> str:
    return f"{count:,} check{'s' * (count != 1)}"


def tone(status: str) -> str:
    if status not in HARMLESS:
        return "bad"
    return "good" if status == PASSED else "neutral"


def verdict(result: Result) -> str:
    return (result.status if result.status in HARMLESS else result.status.upper()) + caveat(result)


def in_order(results: Iterable[Result]) -> list[Result]:
    return sorted(results, key=lambda r: (r.model, r.configuration, r.task, r.case))


def worst_first(results: Iterable[Result]) -> list[Result]:
    ranks = {REGRESSION: 0, "waived": 2, "skipped": 3, RECORDED: 4, PASSED: 5, "ran": 6}
    return sorted(in_order(results), key=lambda result: ranks.get(result.status, 1))


def by_reason(results: Iterable[Result]) -> list[list[Result]]:
    """So that what befell many tests is told once."""
    found: dict[tuple[str, ...], list[Result]] = {}
    for result in results:
        found.setdefault((result.status, result.summary, *result.details), []).append(result)
    return list(found.values())


def figures(result: Result) -> list[str]:
    """What was measured, and its limit. Results of earlier releases have only the numbers."""
    if isinstance(shown := result.data.get("shown"), list | tuple) and len(shown) == 2:
        return [cut(str(words), 60) for words in shown]
    unit = "x" if result.gate == "drift" else ""
    return ["-" if n is None else f"{n:.2f}{unit}" for n in (result.measured, result.limit)]


def names(result: Result) -> tuple[str, str, str]:
    """Its model, configuration and task. A test of the user's own goes by its name."""
    own = result.case.partition("::")[2]
    task = f"{own} ({result.task})" if own and result.task else own or result.task
    return result.model or result.test, result.configuration, task


def engine(result: Result) -> str:
    return f"{result.backend} on {result.device}" if result.device else ""


def facts(run: Run) -> dict[str, str]:
    counts = ", ".join(f"{count:,} {status}" for status, count in sorted(run.counts.items()))
    tokens = sum(result.tokens for result in run.results)
    return {
        "Results": counts or "no results",
        "Engines": " and ".join(sorted({*map(engine, run.results)} - {""}))
        or "no engine was judged",
        "Cost": f"{tokens:,} tokens; {len(run.loads):,} model load{'s' * (len(run.loads) != 1)}",
        "Started": run.started,
        "Judged again with": limits_text(run),
    }


def limits_text(run: Run) -> str:
    return " ".join(f"--{name.replace('_', '-')} {value}" for name, value in run.limits.items())
