"""The summary table."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..core.verdict import Result
from .results import HARMLESS, Run

_HEADINGS = ("verdict", "model", "configuration", "task", "measured", "limit", "tokens", "seconds")
_TEXT_COLUMNS = 4
_UNITS = {"drift": "x"}
NOTHING_COMPARED = "Accuracy tests were selected, but none compared anything, so the run fails."


def lines(run: Run) -> Iterator[tuple[str, str | None]]:
    """Each line with its colour."""
    results = sorted(run.results, key=lambda r: (r.model, r.configuration, r.task, r.case))
    shown = [result for result in results if result.status != "ran"]
    if shown:
        heading, *rows = _table([_HEADINGS, *map(_cells, shown)])
        yield heading, None
        yield from zip(rows, map(_colour, shown), strict=True)
    for result in shown:
        if result.status not in ("passed", "recorded"):
            first = result.summary.split("\n")[0]
            yield _printable(f"{result.status}: {result.case or result.test}: {first}"), None
    for note in run.notes:
        yield _printable(note), "yellow"
    if not run.compared_something:
        yield NOTHING_COMPARED, "red"
    yield last_line(run), None


def last_line(run: Run) -> str:
    counts = ", ".join(f"{count} {status}" for status, count in sorted(run.counts.items()))
    engines = sorted({f"{r.backend} on {r.device}" for r in run.results if r.device})
    tokens = sum(result.tokens for result in run.results)
    ran = f"{' and '.join(engines)}; {tokens:,} tokens" if engines else "no engine was judged"
    return f"accuracy: {counts or 'no results'}; {ran}; {len(run.loads)} model loads"


def _cells(result: Result) -> Sequence[str]:
    unit = _UNITS.get(result.gate, "")
    figures = ["-" if v is None else f"{v:.2f}{unit}" for v in (result.measured, result.limit)]
    status = result.status if result.status in HARMLESS else result.status.upper()
    names = (result.model or result.test, result.configuration, result.task)
    cost = (str(result.tokens), f"{result.seconds:.1f}") if result.gate else ("-", "-")
    return (status, *(_printable(name) or "-" for name in names), *figures, *cost)


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) if column < _TEXT_COLUMNS else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in rows
    ]


def _colour(result: Result) -> str:
    if result.status not in HARMLESS:
        return "red"
    return "green" if result.status == "passed" else "yellow"


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
