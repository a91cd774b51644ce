"""Shows how baselines accepted into a temporary copy of the references differ from stored ones."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from ...core.verdict import RECORDED
from ...gates.distance import LEVELS
from ...report.redaction import redacted
from ...report.results import RunResults
from ...runner.provenance import changes
from ...store.references import Reference, files_in, read
from ...tasks.drift.oracle_paths import unpack_drift


def copy_references(folders: Sequence[Path], scratch: Path) -> None:
    """Copy the references and baselines of all the folders into `scratch`; earlier folders win."""
    for folder in reversed(folders):
        for path in files_in(folder):
            (scratch / path.parent.name).mkdir(exist_ok=True)
            shutil.copyfile(path, scratch / path.relative_to(folder))


def describe_accepted(scratch: Path, folders: Sequence[Path], run: RunResults) -> list[str]:
    """Return lines on each file that `run` created or changed in `scratch`, a copy of `folders`.

    Further lines say why the other checks of the run stored nothing.
    """
    lines = []
    for path in files_in(scratch):
        name = path.relative_to(scratch)
        old_path = next((folder / name for folder in folders if (folder / name).is_file()), None)
        if old_path and old_path.read_bytes() == path.read_bytes():
            continue
        lines.append(f"would {'replace' if old_path else 'create'} {folders[0] / name}")
        old = read(old_path).reference if old_path else None
        lines += [f"  {line}" for line in _describe_change(old, read(path).reference)]
    if not lines:
        lines.append("An accept would store no baseline.")
    for result in run.results:
        if result.status != RECORDED:
            lines.append(f"nothing from {result.case}, {result.status}: {result.summary}")
            lines += [f"  {line}" for line in result.details if line.startswith("Not accepted")]
    return [redacted(line) for line in lines]


def _describe_change(old: Reference | None, new: Reference) -> list[str]:
    """Return lines on a new baseline's reason and drift, and on how it differs from the old one."""
    lines = []
    if new.provenance.get("reason"):
        lines.append(f"reason: {new.provenance['reason']}")
    baselines = [old, new] if old else [new]
    for level in LEVELS:
        drifts = [_mean_drift(baseline, level) for baseline in baselines]
        if None not in drifts:
            change = " -> ".join(f"{drift:.2g}" for drift in drifts)
            lines.append(f"drift from the reference: {change}")
            break
    if old is None:
        return lines
    differing = sum(before != after for before, after in zip(old.rows, new.rows, strict=False))
    differing += abs(len(old.rows) - len(new.rows))
    lines.append(f"{differing} of {len(new.rows)} requests differ")
    return [*lines, *changes(old.provenance, new.provenance, most=None)]


def _mean_drift(baseline: Reference, level: str) -> float | None:
    """Return a baseline's mean drift at one level of evidence, or None if it stores none."""
    packed = [value for row in baseline.rows for value in row.get("drift", {}).get(level, ())]
    drifts = [drift for drift in unpack_drift(packed) if drift is not None]
    return fmean(drifts) if drifts else None
