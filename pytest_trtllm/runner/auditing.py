"""How an audit joins the other checks: among an export's defaults, and under a high noise floor."""

from __future__ import annotations

import time
from collections.abc import Sequence
from pathlib import Path

from ..core.errors import Unavailable, Unsupported
from ..core.verdict import HARD_FAILURE, PASSED, Finding
from ..gates.rules import STATUS, deciding_finding, note, of_kind
from ..pool.handles import PooledLLM
from ..pool.launcher import may_leave_host
from ..store.checkpoint_files import weights_gib
from ..store.references import Reference
from ..tasks.audit.task import Audit
from ..tasks.drift.prompts import Drift
from ..tasks.task import JudgeInputs, Task
from .check import Check
from .checkpoint.components import component_findings
from .checkpoint.faults import file_faults
from .flow import EarlyRun, examine
from .session import LARGEST_ON_CPU_GIB, Session

_HIGH_FLOOR = "high-floor"
_NO_REFERENCE = Reference((), {}, {})


def reason_not_to_audit(session: Session, llm: PooledLLM, task: Task, alpha: float) -> str | None:
    """Return why an audit that nobody asked for should be left out, or None if it should run.

    This loads the engine, unless the checkpoint's files are faulty, which the check then reports.
    """
    pool, deployment = session.pool, llm.deployment
    components = of_kind(component_findings(pool, deployment), HARD_FAILURE)
    if components or file_faults(session, deployment, task, alpha):
        return None
    has_gpu = deployment.spec.device != "cpu" and bool(pool.gpus)
    if not has_gpu and not may_leave_host(pool.oracle_launcher):
        gib = weights_gib(Path(deployment.model_dir))
        if gib > LARGEST_ON_CPU_GIB:
            return f"the oracle has no GPU for {gib:.0f} GiB of weights; name the suite to use CPUs"
    bound, _ = session.bind(deployment, task)
    return bound.obstacle(llm.info, JudgeInputs(_NO_REFERENCE, None, alpha))


def with_high_floor_audited(
    session: Session, check: Check, findings: Sequence[Finding], alpha: float
) -> list[Finding]:
    """Return a drift check's findings, without `high-floor` if the engine passes its audit.

    That finding says that gross faults could hide in the noise, as with NVFP4, and an audit passes
    only if it could have seen those. Nothing changes unless it is the only objection, and the run
    has an audit of this engine. That then runs now, which may unload the engine.
    """
    objections = {finding.rule for finding in of_kind(findings, *STATUS) if finding.kind != PASSED}
    if objections != {_HIGH_FLOOR} or not isinstance(check.task, Drift):
        return list(findings)
    llm = check.llm
    audit = next((task for task in session.plan.tasks(llm.spec) if isinstance(task, Audit)), None)
    if not audit or reason_not_to_audit(session, llm, audit, alpha):
        return list(findings)
    bound, _ = session.bind(llm.deployment, audit)
    tokens_before, started = llm.tokens, time.monotonic()
    try:
        run = examine(llm, bound, JudgeInputs(_NO_REFERENCE, None, alpha))
    except (Unsupported, Unavailable):
        # The audit's own test reports that.
        return list(findings)
    tokens, seconds = llm.tokens - tokens_before, time.monotonic() - started
    session.early_runs[bound] = EarlyRun(run, tokens, seconds)
    if deciding_finding(run.findings).kind != PASSED:
        return list(findings)
    vouched = note("the noise floor is high enough to hide gross faults, but the audit found none")
    return [*(finding for finding in findings if finding.rule != _HIGH_FLOOR), vouched]
