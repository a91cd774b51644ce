"""A run's report on disk: writing its three files, and reading an earlier results.json."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from ..core import validation as check
from ..core.errors import ConfigError
from ..core.verdict import Result
from ..formats.schema import validated
from ..formats.text import prefix_errors, read_json_object
from ..store.files import explaining_write_errors, write_atomically
from .page import page
from .results import RunResults
from .summary import summary

RESULTS_FILE = "results.json"
_RENDERERS = {RESULTS_FILE: RunResults.to_json, "report.html": page, "summary.md": summary}


def write_report(folder: Path, run: RunResults) -> None:
    """Write the run's results.json, report.html and summary.md into the folder.

    Raises ConfigError if one cannot be written. That fails the run, so the files of a run that had
    otherwise passed are then removed.
    """
    try:
        for name, render in _RENDERERS.items():
            write_atomically(folder / name, render(run))
    except ConfigError:
        if not run.failed:
            _remove_report(folder)
        raise


def start_report(folder: Path) -> None:
    """Replace any earlier report in the folder with one that says that the run is incomplete.

    The earlier files are removed first, so that they go even if the disk is full.
    """
    _remove_report(folder)
    write_report(folder, RunResults.starting())


def _remove_report(folder: Path) -> None:
    """Delete those of the report's three files that the folder has."""
    for name in _RENDERERS:
        with explaining_write_errors(folder / name):
            (folder / name).unlink(missing_ok=True)


def read_run(path: Path) -> RunResults:
    """Read and validate a results.json of any release, or raise a ConfigError that names it."""
    stored = read_json_object(path)
    with prefix_errors(path):
        run = RunResults.from_stored(stored)
    run.results = [_with_integer_tokens(result) for result in run.results]
    with prefix_errors(f"{path}: it is not a results.json as a run writes it"):
        validated(RunResults, run)
        for group, seconds in run.durations.items():
            check.number(f"the duration of {group}", seconds, 0)
    return run


def _with_integer_tokens(result: Result) -> Result:
    """Return the result with a token count such as 72.0, as some JSON tools write it, as an int."""
    if isinstance(result.tokens, float) and result.tokens % 1 == 0:
        return replace(result, tokens=int(result.tokens))
    return result


def read_durations(path: Path | None) -> dict[str, float]:
    """Return the seconds that each group of tests took in a results.json, or {} without a path.

    The machine's own cache is never used, as jobs that saw different durations would divide the
    tests differently. Raises ConfigError if the file has no durations.
    """
    if path is None:
        return {}
    durations = read_run(path).durations
    if not durations:
        raise ConfigError(
            f"{path} has no durations; give the results.json of a run that tested something, "
            "and keep it out of this run's --trtllm-report folder"
        )
    return durations
