"""The `export` suite's check of a quantised checkpoint, as a condition of every other check.

An engine runs a damaged export as faithfully as a sound one, and the export's own oracle has the
same damage. So only the files can show it, whichever suites a row names.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...core.deployment import Deployment
from ...core.verdict import (
    ADVICE,
    CAUSE,
    HARD_FAILURE,
    INCONCLUSIVE,
    NOTE,
    PASSED,
    REGRESSION,
    Finding,
)
from ...gates.rules import STATUS, deciding, note, of_kind
from ...pool.exports import ExportHandle
from ...store.references import Reference
from ...tasks.export.task import Export
from ...tasks.task import JudgeInputs
from ..flow import examine
from ..session import Session

_EXPORT = Export()
_NO_ENGINE = "No engine ran, nothing was stored, and no baseline can excuse this."


def export_faults(session: Session, deployment: Deployment, alpha: float) -> list[Finding]:
    """Return a finding that an export is damaged or unverified, then the notes that explain it.

    The list is empty for a sound export, and for a checkpoint that is not a quantised export.
    """
    if not deployment.is_export:
        return []
    task, _ = session.bind(deployment, _EXPORT)
    inputs = JudgeInputs(Reference((), {}, {}), None, alpha)
    findings = examine(ExportHandle(session.pool, deployment), task, inputs).findings
    worst = deciding(findings)
    if STATUS[worst.kind] == PASSED:
        return []
    if STATUS[worst.kind] == REGRESSION:
        problem, kind, rule = "is damaged", HARD_FAILURE, "damaged-export"
    else:
        problem, kind, rule = "could not be verified", INCONCLUSIVE, "unverified-export"
    summary = f"the export {problem}: {worst.summary}"
    fault = Finding(summary, worst.details, kind, rule, gate="checkpoint files")
    return [fault, *_explanations(findings, worst), note(_NO_ENGINE)]


def _explanations(findings: Sequence[Finding], worst: Finding) -> list[Finding]:
    """Return the doubts, causes, notes and advice beside the `worst` finding, as text alone.

    Their statistics are left out, as they are the export suite's and not the stopped check's.
    """
    doubts = [note(f.summary) for f in of_kind(findings, INCONCLUSIVE) if f is not worst]
    remarks = [Finding(f.summary, f.details, f.kind) for f in of_kind(findings, CAUSE, NOTE, ADVICE)]
    return [*doubts, *remarks]
