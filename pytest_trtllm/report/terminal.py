"""The table of verdicts that ends a run in the terminal."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from ..core.verdict import PASSED, RAN, RECORDED, Result
from . import run_status
from .escapes import one_line
from .results import RunResults
from .wording import first_line, short_list, table

_HEADINGS = ("verdict", "model", "configuration", "task", "measured", "limit", "tokens", "seconds")
_COLOURS = {"good": "green", "bad": "red", "neutral": "yellow"}


def lines(run: RunResults, explained: Collection[str] = ()) -> Iterator[tuple[str, str | None]]:
    """Yield each line of the run's terminal report, with its colour or None for the default.

    The table comes first, then the reasons for results that did not pass, the notices and the
    overall status. `explained` has the ids of tests whose failure pytest has already printed.
    """
    results = run_status.in_order(run.results)
    rows = [_cells(result) for result in results]
    colours = [None, *(_COLOURS[run_status.tone(result.status)] for result in results)]
    yield from zip(table(_HEADINGS, rows, "<<<<<>>>"), colours, strict=False)

    unexplained = [
        result
        for result in results
        if result.status not in (PASSED, RECORDED, RAN) and result.test not in explained
    ]
    for group in run_status.group_by_reason(unexplained):
        names = short_list([result.case or result.test for result in group], 3)
        yield one_line(f"{group[0].status}: {names}: {first_line(group[0].summary)}"), None
    for note in (*run_status.notices(run), *run.notes):
        yield one_line(note), "yellow"

    status = run_status.overall_status(run)
    yield f"{status.headline}: {status.explanation}", _COLOURS[status.tone]
    totals = "accuracy: {Results}; {Engines}; {Cost}".format_map(run_status.overview(run))
    yield one_line(totals), None


def _cells(result: Result) -> Sequence[str]:
    """Return the cells of one result's row in the table, with "-" for those that are empty."""
    tokens = str(result.tokens) if result.gate or result.tokens else ""
    seconds = f"{result.seconds:.1f}" if result.gate else ""
    cells = (
        run_status.status_text(result),
        *run_status.row_names(result),
        *run_status.measured_and_limit(result),
        tokens,
        seconds,
    )
    return [one_line(cell) or "-" for cell in cells]
