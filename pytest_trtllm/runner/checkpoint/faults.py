"""The faults of a checkpoint's files that stop a check before any engine loads."""

from __future__ import annotations

from ...core.deployment import Deployment
from ...core.verdict import Finding
from ...tasks.task import Task
from ..session import Session
from .export import export_fault


def file_faults(
    session: Session, deployment: Deployment, task: Task, alpha: float
) -> list[Finding]:
    """Return a finding for each fault of a checkpoint's tokenizer, config or quantised tensors.

    `alpha` is the false-alarm probability for the check of the tensors.
    """
    differences = session.checkpoints.differences(deployment)
    # The export suite's own tasks need no engine, and report damaged tensors themselves.
    if differences or not task.needs_engine:
        return differences
    fault = export_fault(session, deployment, alpha)
    return [fault] if fault else []
