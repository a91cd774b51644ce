"""The summary table."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from ..core.verdict import PASSED, RECORDED, Result
from . import run_status
from .escapes import first_line, one_line, some
from .results import Run

_HEADINGS = ("verdict", "model", "configuration", "task", "measured", "limit", "tokens", "seconds")
_COLOURS = {"good": "green", "bad": "red", "neutral": "yellow"}


def lines(run: Run, told: Collection[str] = ()) -> Iterator[tuple[str, str | None]]:
    """Each line with its colour. pytest has already `told` why some tests failed."""
    shown = run_status.in_order(run.results)
    if shown:
        heading, *rows = table([_HEADINGS, *map(_cells, shown)], "<<<<<>>>")
        yield heading, None
        yield from zip(rows, (_COLOURS[run_status.tone(r.status)] for r in shown), strict=True)
    untold = (r for r in shown if r.status not in (PASSED, RECORDED, "ran") and r.test not in told)
    for alike in run_status.by_reason(untold):
        names = some([result.case or result.test for result in alike], 3)
        yield one_line(f"{alike[0].status}: {names}: {first_line(alike[0].summary)}"), None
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
        run_status.task(result),
    )
    cost = (str(result.tokens), f"{result.seconds:.1f}") if result.gate else ("-", "-")
    return (*(one_line(name) or "-" for name in names), *run_status.figures(result), *cost)


def table(rows: Sequence[Sequence[str]], alignments: str) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map("{:{}{}}".format, row, alignments, widths)).rstrip() for row in rows]
