"""The faults of a checkpoint's files that stop a check before any engine loads."""

from __future__ import annotations

from ...core.deployment import Deployment
from ...core.verdict import Finding
from ...tasks.task import Task
from ..session import Session
from .export import export_faults


def file_faults(
    session: Session, deployment: Deployment, task: Task, alpha: float
) -> list[Finding]:
    """Return what is wrong with a checkpoint's tokenizer, config or quantised tensors.

    The list is empty if nothing is, and otherwise starts with a failure. `alpha` is the false-alarm
    probability for the check of the tensors.
    """
    differences = session.checkpoints.differences(deployment)
    # The export suite's own tasks need no engine, and report damaged tensors themselves.
    if differences or not task.needs_engine:
        return differences
    return export_faults(session, deployment, alpha)
