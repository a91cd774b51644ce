"""The `export` suite's check of a quantised checkpoint, as a condition of every other check.

An engine runs a damaged export as faithfully as a sound one, and the export's own oracle has the
same damage. So only the files can show it, whichever suites a row names.
"""

from __future__ import annotations

from ...core.deployment import Deployment
from ...core.verdict import HARD_FAILURE, INCONCLUSIVE, PASSED, REGRESSION, Finding
from ...pool.exports import ExportHandle
from ...store.references import Reference
from ...tasks.export.task import Export
from ...tasks.task import JudgeInputs
from ..flow import examine
from ..session import Session

_EXPORT = Export()
_NO_ENGINE = "No engine ran, nothing was stored, and no baseline can excuse this."


def export_fault(session: Session, deployment: Deployment, alpha: float) -> Finding | None:
    """Return why no check of this checkpoint may pass, unless it is a sound export or none."""
    if not deployment.is_export:
        return None
    task, _ = session.bind(deployment, _EXPORT)
    inputs = JudgeInputs(Reference((), {}, {}), None, alpha)
    verdict = examine(ExportHandle(session.pool, deployment), task, inputs).verdict()
    if verdict.status == PASSED:
        return None
    details = [*verdict.details, _NO_ENGINE]
    if verdict.status == REGRESSION:
        summary = f"the export is damaged: {verdict.summary}"
        return Finding(summary, details, HARD_FAILURE, "damaged-export", gate="checkpoint files")
    summary = f"the export could not be verified: {verdict.summary}"
    return Finding(summary, details, INCONCLUSIVE, "unverified-export", gate="checkpoint files")
