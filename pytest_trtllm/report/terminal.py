"""The summary table."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..core.verdict import Result
from . import run_status
from .escapes import one_line
from .results import Run

_HEADINGS = ("verdict", "model", "configuration", "task", "measured", "limit", "tokens", "seconds")
_TEXT_COLUMNS = 4
_COLOURS = {"good": "green", "bad": "red", "neutral": "yellow"}


def lines(run: Run) -> Iterator[tuple[str, str | None]]:
    """Each line with its colour."""
    shown = [result for result in run_status.in_order(run.results) if result.status != "ran"]
    if shown:
        heading, *rows = _table([_HEADINGS, *map(_cells, shown)])
        yield heading, None
        yield from zip(rows, (_COLOURS[run_status.tone(r.status)] for r in shown), strict=True)
    for result in shown:
        if result.status not in ("passed", "recorded"):
            first = result.summary.split("\n")[0]
            yield one_line(f"{result.status}: {result.case or result.test}: {first}"), None
    for note in (*run_status.notices(run), *run.notes):
        yield one_line(note), "yellow"
    stands = run_status.standing(run)
    yield f"{stands.headline}: {stands.explanation}", _COLOURS[stands.tone]
    yield one_line(last_line(run)), None


def last_line(run: Run) -> str:
    counts = ", ".join(f"{count} {status}" for status, count in sorted(run.counts.items()))
    engines = run_status.engines(run)
    tokens = sum(result.tokens for result in run.results)
    ran = f"{' and '.join(engines)}; {tokens:,} tokens" if engines else "no engine was judged"
    return f"accuracy: {counts or 'no results'}; {ran}; {len(run.loads)} model loads"


def _cells(result: Result) -> Sequence[str]:
    figures = [run_status.figure(result, value) for value in (result.measured, result.limit)]
    status = run_status.status_word(result.status) + run_status.caveat(result)
    names = (status, result.model or result.test, result.configuration, result.task)
    cost = (str(result.tokens), f"{result.seconds:.1f}") if result.gate else ("-", "-")
    return (*(one_line(name) or "-" for name in names), *figures, *cost)


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) if column < _TEXT_COLUMNS else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in rows
    ]
