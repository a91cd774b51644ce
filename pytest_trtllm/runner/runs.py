"""A run's report on disk: writing its three files, and reading an earlier results.json."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..core import validation as check
from ..core.errors import ConfigError
from ..formats.text import naming, read_json_object
from ..report.page import page
from ..report.results import Run
from ..report.summary import summary
from ..store.files import write_atomically, writing

RESULTS = "results.json"
_FILES = {RESULTS: Run.to_json, "report.html": page, "summary.md": summary}
_KINDS = {
    **dict.fromkeys(("planned", "loads", "notes"), list),
    **dict.fromkeys(("durations", "limits"), dict),
    "started": str,
    "complete": bool,
}
_TEXTS = ("status", "test", "case", "model", "configuration", "task", "gate", "backend", "device")
_RESULT_KINDS = {
    **dict.fromkeys((*_TEXTS, "summary"), str),
    **dict.fromkeys(("data", "provenance"), Mapping),
    "details": list | tuple,
}
_MOST_LEVELS = 40


def write_report(folder: Path, run: Run) -> None:
    for name, render in _FILES.items():
        write_atomically(folder / name, render(run))


def start_report(folder: Path) -> None:
    """An incomplete one in place of an earlier run's, which goes even if the disk is full."""
    for name in _FILES:
        with writing(folder / name):
            (folder / name).unlink(missing_ok=True)
    write_report(folder, Run.starting())


def read_run(path: Path) -> Run:
    stored = read_json_object(path)
    with naming(path):
        run = Run.from_stored(stored)
        if not _fits(run) or not _tame(stored):
            raise ConfigError("it is not a results.json as a run writes it; make it again")
        for group, seconds in run.durations.items():
            check.number(f"the duration of {group}", seconds, 0)
        for result in run.results:
            for name in ("tokens", "seconds", "measured", "limit"):
                check.number(name, getattr(result, name), optional=name in ("measured", "limit"))
    return run


def _fits(run: Run) -> bool:
    parts: list[tuple[object, Any]] = [
        (run, _KINDS),
        *((one, _RESULT_KINDS) for one in run.results),
    ]
    if not all(isinstance(getattr(p, n), kind) for p, kinds in parts for n, kind in kinds.items()):
        return False
    details = (line for result in run.results for line in result.details)
    return all(isinstance(text, str) for text in (*run.planned, *run.notes, *details))


def _tame(stored: Any) -> bool:
    """Whether it is shallow enough to walk, and each whole number fits a float."""
    level = [stored]
    for _ in range(_MOST_LEVELS):
        if any(isinstance(one, int) and abs(one) > sys.float_info.max for one in level):
            return False
        nested = (one for one in level if isinstance(one, dict | list))
        level = [item for one in nested for item in (one.values() if type(one) is dict else one)]
    return not level


def read_durations(path: Path | None) -> dict[str, float]:
    """Never the machine's own cache: jobs that saw different durations would divide differently."""
    if path is None:
        return {}
    durations = read_run(path).durations
    if not durations:
        raise ConfigError(
            f"{path} has no durations; give the results.json of a run that tested something, "
            "and keep it out of this run's --trtllm-report folder"
        )
    return durations
