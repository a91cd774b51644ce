"""The summary table."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..core.verdict import PASSED, RECORDED, Result
from . import run_status
from .escapes import first_line, one_line
from .results import Run

_HEADINGS = ("verdict", "model", "configuration", "task", "measured", "limit", "tokens", "seconds")
_ALIGNMENTS = "<<<<>>>>"
_COLOURS = {"good": "green", "bad": "red", "neutral": "yellow"}


def lines(run: Run) -> Iterator[tuple[str, str | None]]:
    """Each line with its colour."""
    shown = [result for result in run_status.in_order(run.results) if result.status != "ran"]
    if shown:
        heading, *rows = _table([_HEADINGS, *map(_cells, shown)])
        yield heading, None
        yield from zip(rows, (_COLOURS[run_status.tone(r.status)] for r in shown), strict=True)
    for r in shown:
        if r.status not in (PASSED, RECORDED):
            yield one_line(f"{r.status}: {r.case or r.test}: {first_line(r.summary)}"), None
    for note in (*run_status.notices(run), *run.notes):
        yield one_line(note), "yellow"
    stands = run_status.standing(run)
    yield f"{stands.headline}: {stands.explanation}", _COLOURS[stands.tone]
    yield one_line("accuracy: {Results}; {Engines}; {Cost}".format_map(run_status.facts(run))), None


def _cells(result: Result) -> Sequence[str]:
    names = (
        run_status.verdict(result),
        result.model or result.test,
        result.configuration,
        result.task,
    )
    cost = (str(result.tokens), f"{result.seconds:.1f}") if result.gate else ("-", "-")
    return (*(one_line(name) or "-" for name in names), *run_status.figures(result), *cost)


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map("{:{}{}}".format, row, _ALIGNMENTS, widths)) for row in rows]
