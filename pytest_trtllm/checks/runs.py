"""Reading an earlier run's results.json."""

from __future__ import annotations

from pathlib import Path

from ..core import validation as check
from ..core.errors import ConfigError
from ..formats.text import naming, read_json_object
from ..report.results import Run

_KINDS = {"planned": list, "loads": list, "durations": dict, "notes": list, "complete": bool}
_TEXTS = ("status", "test", "case", "model", "configuration", "task", "gate", "summary")


def read_run(path: Path) -> Run:
    stored = read_json_object(path)
    with naming(path):
        run = Run.from_stored(stored)
        texts = [getattr(result, name) for result in run.results for name in _TEXTS]
        fits = all(isinstance(getattr(run, name), kind) for name, kind in _KINDS.items())
        if not fits or not all(
            isinstance(text, str) for text in (*texts, *run.planned, *run.notes)
        ):
            raise ConfigError("it is not a results.json as a run writes it; make it again")
        for group, seconds in run.durations.items():
            check.number(f"the duration of {group}", seconds, 0)
        for result in run.results:
            for name in ("tokens", "seconds", "measured", "limit"):
                check.number(name, getattr(result, name), optional=name in ("measured", "limit"))
    return run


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
