"""A run's report on disk: writing its three files, and reading an earlier results.json."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from ..core import validation as check
from ..core.errors import ConfigError
from ..formats.schema import validated
from ..formats.text import naming, read_json_object
from ..store.files import write_atomically, writing
from .page import page
from .results import Run
from .summary import summary

RESULTS = "results.json"
_FILES = {RESULTS: Run.to_json, "report.html": page, "summary.md": summary}


def write_report(folder: Path, run: Run) -> None:
    try:
        for name, render in _FILES.items():
            write_atomically(folder / name, render(run))
    except ConfigError:
        # The run now fails, so no file may say otherwise.
        if not run.failed:
            _remove(folder)
        raise


def start_report(folder: Path) -> None:
    """An incomplete one in place of an earlier run's, which goes even if the disk is full."""
    _remove(folder)
    write_report(folder, Run.starting())


def _remove(folder: Path) -> None:
    for name in _FILES:
        with writing(folder / name):
            (folder / name).unlink(missing_ok=True)


def read_run(path: Path) -> Run:
    stored = read_json_object(path)
    with naming(path):
        run = Run.from_stored(stored)
    # Tools that rewrite JSON may spell 72 as 72.0.
    run.results = [
        replace(r, tokens=int(r.tokens)) if isinstance(r.tokens, float) and r.tokens % 1 == 0 else r
        for r in run.results
    ]
    with naming(f"{path}: it is not a results.json as a run writes it"):
        validated(Run, run)
        for group, seconds in run.durations.items():
            check.number(f"the duration of {group}", seconds, 0)
    return run


def read_durations(path: Path | None) -> dict[str, float]:
    """Never the machine's own cache: jobs that saw different durations would divide differently."""
    durations = read_run(path).durations if path else {}
    if path and not durations:
        raise ConfigError(
            f"{path} has no durations; give the results.json of a run that tested something, "
            "and keep it out of this run's --trtllm-report folder"
        )
    return durations
