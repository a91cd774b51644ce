"""Loading the oracle after a failed check, to search for the known fault that explains it."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from ..core.deployment import Deployment
from ..core.errors import TrtllmError
from ..core.precision import Precision
from ..core.verdict import Finding
from ..gates.rules import note
from ..pool.launcher import may_leave_host
from ..pool.placement import oracle_capacity
from ..store.checkpoint_files import weight_files
from ..tasks.drift.search import Failure
from .check import Check
from .session import Session

# On CPUs, a larger model takes the oracle too long for work that nobody asked for.
LARGEST_ON_CPU_GIB = 4
_NOT_SEARCHED = "the oracle did not search for a known fault"


def with_fault_searched(
    session: Session, check: Check, precision: Precision, findings: Sequence[Finding]
) -> list[Finding]:
    """Return a check's findings, with the fault that the oracle finds behind a regression.

    `precision` is the engine's. The status never changes: if the oracle cannot run, a note says
    why. This may unload the engine, to make room for the oracle.
    """
    seconds = session.settings.search_timeout
    failure = Failure.to_search(check.task, check.reference, findings) if seconds else None
    if not failure:
        return list(findings)
    deployment = check.llm.deployment
    obstacle = _obstacle(session, deployment)
    if not obstacle:
        try:
            with session.oracle(deployment, check.key) as oracle:
                return failure.searched(oracle, precision, seconds)
        except TrtllmError as error:
            obstacle = str(error).partition("\n")[0]
    return [*findings, note(f"{_NOT_SEARCHED}: {obstacle}")]


def _obstacle(session: Session, deployment: Deployment) -> str | None:
    """Return why the oracle should not even be loaded for a search, or None if it may be."""
    if deployment.spec.oracle == "engine":
        return "the row has `oracle: engine`"
    pool = session.pool
    gib = sum(path.stat().st_size for path in weight_files(Path(deployment.model_dir))) / 2**30
    gpus = () if deployment.spec.device == "cpu" else pool.gpus
    if may_leave_host(pool.oracle_launcher) and not gpus:
        return "it would have to wait for another host"
    if gib > max(oracle_capacity(gpus), LARGEST_ON_CPU_GIB):
        return f"the model's {gib:.0f} GiB do not fit on a GPU here, and CPUs would take too long"
    return None
