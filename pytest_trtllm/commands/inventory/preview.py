"""How the baselines accepted into a copy of the references differ from the stored ones."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from ...core.verdict import RECORDED
from ...gates.distance import LEVELS
from ...report.redaction import redacted
from ...report.results import Run
from ...runner.provenance import changes
from ...store.references import Reference, files_in, read
from ...tasks.drift.oracle_paths import unpack_drift


def copy_references(folders: Sequence[Path], scratch: Path) -> None:
    for folder in reversed(folders):
        for path in files_in(folder):
            (scratch / path.parent.name).mkdir(exist_ok=True)
            shutil.copyfile(path, scratch / path.relative_to(folder))


def preview(scratch: Path, folders: Sequence[Path], run: Run) -> list[str]:
    lines = []
    for path in files_in(scratch):
        name = path.relative_to(scratch)
        earlier = next((folder / name for folder in folders if (folder / name).is_file()), None)
        if earlier and earlier.read_bytes() == path.read_bytes():
            continue
        lines.append(f"would {'replace' if earlier else 'create'} {folders[0] / name}")
        old = read(earlier).reference if earlier else None
        lines += [f"  {line}" for line in _differences(old, read(path).reference)]
    lines = lines or ["An accept would store no baseline."]
    for result in run.results:
        if result.status != RECORDED:
            lines.append(f"nothing from {result.case}, {result.status}: {result.summary}")
            lines += [f"  {line}" for line in result.details if line.startswith("Not accepted")]
    return list(map(redacted, lines))


def _differences(old: Reference | None, new: Reference) -> list[str]:
    both = [old, new] if old else [new]
    lines = [f"reason: {new.provenance['reason']}"] if new.provenance.get("reason") else []
    for level in LEVELS:
        drifts = [_drift(baseline, level) for baseline in both]
        if None not in drifts:
            lines.append(f"drift from the reference: {' -> '.join(f'{d:.2g}' for d in drifts)}")
            break
    if old is None:
        return lines
    differing = sum(a != b for a, b in zip(old.rows, new.rows, strict=False))
    differing += abs(len(old.rows) - len(new.rows))
    lines.append(f"{differing} of {len(new.rows)} requests differ")
    return [*lines, *changes(old.provenance, new.provenance, most=None)]


def _drift(baseline: Reference, level: str) -> float | None:
    steps = [value for row in baseline.rows for value in row.get("drift", {}).get(level, ())]
    reached = [value for value in unpack_drift(steps) if value is not None]
    return fmean(reached) if reached else None
