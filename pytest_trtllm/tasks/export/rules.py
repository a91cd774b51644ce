"""The rules for an export's files. The table is at the end."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ...core.quantization import Stretch, TensorFault
from ...core.verdict import HARD_FAILURE, INCONCLUSIVE, NOTICE, PASSED, Finding
from ...gates.rules import Rule

_SHOWN = 20


@dataclass(frozen=True)
class Examined:
    """What was found in an export's files.

    `altered` is "rotated" or "derived" where its values cannot be compared with the original's.
    `stretches` are its figures on a text, if it ran, and `not_run` says why it could not.
    """

    matrices: int
    faults: Sequence[TensorFault]
    altered: str = ""
    stretches: Sequence[Stretch] = ()
    not_run: str = ""


def damage(faults: Sequence[TensorFault], *advice: str) -> Finding:
    """Return a finding that names the first damaged tensor and lists the next ones."""
    lines = [f"{fault.tensor} {fault.text}" for fault in faults]
    summary = lines[0] if len(lines) == 1 else f"{lines[0]}, and {len(lines) - 1:,} more"
    details = [
        *lines[1:_SHOWN],
        "No engine ran: the fault is in the files. Export the model again.",
    ]
    return Finding(summary, [*details, *advice], data={"tensors": [f.tensor for f in faults]})


def _damaged(export: Examined) -> Finding | None:
    if not export.faults:
        return None
    if 2 * sum(fault.unlike for fault in export.faults) > export.matrices:
        return damage(
            export.faults,
            "Most matrices differ. If the checkpoint was trained further, or rotated without its "
            "config saying so, set `derived: true` in its row.",
        )
    return damage(export.faults)


def _not_judged(export: Examined) -> str | None:
    if not (export.altered and export.not_run):
        return None
    return f"a {export.altered} export is judged by running it, which failed: {export.not_run}"


def _scales_not_run(export: Examined) -> str | None:
    if not export.not_run:
        return None
    return (
        "its activation and KV cache scales are present and positive, but could not be tried on a "
        f"text: {export.not_run}"
    )


def _incomparable(export: Examined) -> str | None:
    if not export.altered:
        return None
    return f"the export is {export.altered}, so its values were judged by what they cost on a text"


def _faithful(export: Examined) -> str | None:
    if not export.matrices:
        return None
    if export.altered:
        return f"its {export.matrices:,} matrices are whole, and it behaves like its original"
    return f"its {export.matrices:,} matrices match the original's"


RULES: tuple[Rule[Examined], ...] = (
    Rule("damaged", HARD_FAILURE, _damaged, "A tensor or a scale is wrong"),
    Rule("not-run", INCONCLUSIVE, _not_judged, "It is rotated or derived, and cannot run", True),
    Rule("scales-not-run", NOTICE, _scales_not_run, "It has static scales, and cannot run"),
    Rule("incomparable", NOTICE, _incomparable, "It is rotated or derived"),
    Rule("faithful", PASSED, _faithful, "No rule above found a fault"),
)
