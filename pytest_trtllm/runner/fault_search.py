"""Loading the oracle after a failed check, to search for the known fault that explains it."""

from __future__ import annotations

from collections.abc import Sequence

from ..core.errors import TrtllmError
from ..core.precision import Precision
from ..core.verdict import Finding
from ..gates.rules import note
from ..tasks.drift.search import Failure
from .check import Check
from .session import Session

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
    obstacle = session.oracle_obstacle(deployment)
    if not obstacle:
        try:
            with session.oracle(deployment, check.key) as oracle:
                return failure.searched(oracle, precision, seconds)
        except TrtllmError as error:
            obstacle = str(error).partition("\n")[0]
    return [*findings, note(f"{_NOT_SEARCHED}: {obstacle}")]
