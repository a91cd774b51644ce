"""The `export` suite's check of a quantised checkpoint, as a condition of every other check.

An engine runs a damaged export as faithfully as a sound one, and the export's own oracle has the
same damage. So only the files can show it, whichever suites a row names.
"""

from __future__ import annotations

from ...core.deployment import Deployment
from ...core.verdict import HARD_FAILURE, INCONCLUSIVE, PASSED, REGRESSION, Finding
from ...gates.rules import STATUS, deciding_finding, describe
from ...pool.exports import ExportHandle
from ...store.references import Reference
from ...tasks.export.task import Export
from ...tasks.task import JudgeInputs
from ..flow import examine
from ..session import Session

_EXPORT = Export()
_NO_ENGINE = "No engine ran, nothing was stored, and no baseline can excuse this."


def export_fault(session: Session, deployment: Deployment, alpha: float) -> Finding | None:
    """Return a finding that a quantised export is damaged or could not be verified.

    None means that the export is sound, or that the checkpoint is not a quantised export of a
    language model.
    """
    if deployment.pooling or not deployment.is_export:
        return None
    task, _ = session.bind(deployment, _EXPORT)
    inputs = JudgeInputs(Reference((), {}, {}), None, alpha)
    findings = examine(ExportHandle(session.pool, deployment), task, inputs).findings
    status = STATUS[deciding_finding(findings).kind]
    if status == PASSED:
        return None
    if status == REGRESSION:
        problem, kind, rule = "is damaged", HARD_FAILURE, "damaged-export"
    else:
        problem, kind, rule = "could not be verified", INCONCLUSIVE, "unverified-export"
    summary, details = describe(findings)
    summary = f"the export {problem}: {summary}"
    return Finding(summary, [*details, _NO_ENGINE], kind, rule, gate="checkpoint files")
