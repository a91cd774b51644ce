"""The summary table."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from ..core.verdict import PASSED, RECORDED, Result
from . import run_status
from .escapes import one_line
from .results import Run
from .wording import first_line, some, table

_HEADINGS = ("verdict", "model", "configuration", "task", "measured", "limit", "tokens", "seconds")
_COLOURS = {"good": "green", "bad": "red", "neutral": "yellow"}


def lines(run: Run, told: Collection[str] = ()) -> Iterator[tuple[str, str | None]]:
    """Each line with its colour. pytest has already `told` why some tests failed."""
    shown = run_status.in_order(run.results)
    colours = [None, *(_COLOURS[run_status.tone(result.status)] for result in shown)]
    yield from zip(table(_HEADINGS, [*map(_cells, shown)], "<<<<<>>>"), colours, strict=False)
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
    names = (run_status.verdict(result), *run_status.names(result))
    cost = (str(result.tokens), f"{result.seconds:.1f}") if result.gate else ("-", "-")
    return [one_line(text) or "-" for text in (*names, *run_status.figures(result), *cost)]
