"""The table of verdicts that ends a run in the terminal."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from ..core.verdict import PASSED, RAN, RECORDED, Result
from . import blind_spots, run_status
from .escapes import one_line
from .results import RunResults
from .wording import first_line, short_list, table

_RIGHT_ALIGNED = ("limit", "tokens", "seconds")
_COLOURS = {"good": "green", "bad": "red", "neutral": "yellow"}


def lines(run: RunResults, explained: Collection[str] = ()) -> Iterator[tuple[str, str | None]]:
    """Yield each line of the run's terminal report, with its colour or None for the default.

    The table comes first, then the reasons for results that did not pass, the notices, what a
    pass could not have seen, and the overall status. `explained` has the ids of tests whose failure
    pytest has already printed.
    """
    results = run_status.in_order(run.results)
    headings = [*run_status.headings(results), "tokens", "seconds"]
    rows = [_cells(result, headings) for result in results]
    alignments = "".join(">" if heading in _RIGHT_ALIGNED else "<" for heading in headings)
    colours = [None, *(_COLOURS[run_status.tone(result.status)] for result in results)]
    yield from zip(table(headings, rows, alignments), colours, strict=False)

    unexplained = [
        result
        for result in results
        if result.status not in (PASSED, RECORDED, RAN) and result.test not in explained
    ]
    for group in run_status.group_by_reason(unexplained):
        names = short_list(list(map(run_status.check_name, group)), 3)
        yield one_line(f"{group[0].status}: {names}: {first_line(group[0].summary)}"), None
    for note in (*run_status.notices(run), *run.shown_notes):
        yield one_line(note), "yellow"
    for line in blind_spots.lines(run):
        yield one_line(line), None

    status = run_status.overall_status(run)
    yield f"{status.headline}: {status.explanation}", _COLOURS[status.tone]
    totals = "accuracy: {Results}; {Engines}; {Cost}".format_map(run_status.overview(run))
    yield one_line(totals), None


def _cells(result: Result, headings: Sequence[str]) -> Sequence[str]:
    """Return one result's cells under these headings, with "-" for those that are empty."""
    cells = run_status.cells(result) | {
        "tokens": str(result.tokens or ""),
        "seconds": f"{result.seconds:.1f}" if result.gate else "",
    }
    return [one_line(cells[heading]) or "-" for heading in headings]
