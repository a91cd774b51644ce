"""The rules for an export's files. The table is at the end."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ...core.quantization import Stretch, TensorFault
from ...core.statistics.export import DamagedTensors
from ...core.verdict import HARD_FAILURE, INCONCLUSIVE, NOTICE, PASSED, Finding
from ...gates.rules import Rule, with_cells

_FAULTS_SHOWN = 20


@dataclass(frozen=True)
class ExportInspection:
    """What was found by comparing an export's files with its original's, and by running both.

    `matrices` is how many were compared. `alteration` is "rotated" or "derived" if the export's
    values cannot be compared with the original's, and otherwise empty. `stretches` are its metrics
    on a text, if it ran, and `run_error` says why it could not run.
    """

    matrices: int
    faults: Sequence[TensorFault]
    alteration: str = ""
    stretches: Sequence[Stretch] = ()
    run_error: str = ""


def damage_finding(faults: Sequence[TensorFault], *advice: str) -> Finding:
    """Return a finding that names the first damaged tensor, lists the next ones and adds advice."""
    lines = [f"{fault.tensor} {fault.text}" for fault in faults]
    summary = lines[0] if len(lines) == 1 else f"{lines[0]}, and {len(lines) - 1:,} more"
    details = [
        *lines[1:_FAULTS_SHOWN],
        "No engine ran: the fault is in the files. Export the model again.",
        *advice,
    ]
    stats = DamagedTensors(tensors=[fault.tensor for fault in faults])
    shown = f"damaged tensors: {len(faults):,}", "0"
    return Finding(summary, details, data=stats.to_data(), shown=shown)


def _damaged(export: ExportInspection) -> Finding | None:
    """Return a finding if any tensor is faulty, and suggest `derived` if most matrices differ."""
    if not export.faults:
        return None
    if 2 * sum(fault.unlike for fault in export.faults) > export.matrices:
        return damage_finding(
            export.faults,
            "Most matrices differ. If the checkpoint was trained further, or rotated without its "
            "config saying so, set `derived: true` in its row.",
        )
    return damage_finding(export.faults)


def _not_run(export: ExportInspection) -> str | None:
    """Return a message if a rotated or derived export, which must be run, could not run."""
    if not (export.alteration and export.run_error):
        return None
    return f"a {export.alteration} export is judged by running it, which failed: {export.run_error}"


def _scales_not_run(export: ExportInspection) -> str | None:
    """Return a notice if the export could not run, so its static scales were not tried on text."""
    if not export.run_error:
        return None
    return (
        "its activation and KV cache scales are present and positive, but could not be tried on a "
        f"text: {export.run_error}"
    )


def _incomparable(export: ExportInspection) -> str | None:
    """Return a notice if the export is rotated or derived, so its values were not compared."""
    if not export.alteration:
        return None
    return (
        f"the export is {export.alteration}, so its values were judged by what they cost on a text"
    )


def _faithful(export: ExportInspection) -> Finding | None:
    """Return the finding on an export that passes, or None if no matrix was compared."""
    if not export.matrices:
        return None
    matrices = f"{export.matrices:,} matrices"
    if export.alteration:
        summary = f"its {matrices} are intact, and it behaves like its original"
        return with_cells(summary, f"{matrices} intact", "-")
    return with_cells(f"its {matrices} match the original's", f"{matrices} match", "-")


RULES: tuple[Rule[ExportInspection], ...] = (
    Rule("damaged", HARD_FAILURE, _damaged, "A tensor or a scale is wrong"),
    Rule("not-run", INCONCLUSIVE, _not_run, "It is rotated or derived, and cannot run", final=True),
    Rule("scales-not-run", NOTICE, _scales_not_run, "It has static scales, and cannot run"),
    Rule("incomparable", NOTICE, _incomparable, "It is rotated or derived"),
    Rule("faithful", PASSED, _faithful, "No rule above found a fault"),
)
