"""Judging stored results again under other limits. No engine runs, and no reference is read."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..core import validation as check
from ..core.errors import ConfigError
from ..core.frozen import thaw
from ..core.verdict import INCONCLUSIVE, PASSED, RECORDED, REGRESSION, Finding, Result, Verdict
from ..gates import paired
from ..gates.rules import decide, note
from ..report import run_status
from ..report.results import Run
from ..tasks.benchmarks import scored
from ..tasks.drift import judging
from ..tasks.drift.rules import LIMITED
from ..tasks.similarity import rules as similarity

LIMITS = {"margin": "drift", "far_out": "drift", "threshold": "similarity", "budget": "paired"}
# These gates store too little to be judged again, but enough to show that a pass is over a limit.
_ALSO_LIMITED = {"beams": "margin", "export-cost": "budget"}
# By gate, the rules that are asked again. The findings of all others stand as they were stored.
_ASKED_AGAIN = {
    "drift": LIMITED,
    "similarity": [rule.name for rule in similarity.RULES],
    "paired": [rule.name for rule in paired.RULES],
}


def judge_again(run: Run, limits: Mapping[str, Any]) -> Run:
    """`limits` has some of the names in LIMITS. The notes tell what became of each verdict."""
    _check(limits)
    if run.limits:
        raise ConfigError(
            f"these results were already judged again, with {run_status.limits_text(run)}; "
            "give those that the run wrote"
        )
    again = replace(run, results=[], limits=dict(limits))
    gates = {LIMITS[name] for name in limits}
    changed, refused, judged = [], [], 0
    for old in run.results:
        new, name = old, old.case or old.test
        if _gate(old) in gates and old.status in (PASSED, RECORDED, REGRESSION, INCONCLUSIVE):
            found = _verdict(old, limits)
            if isinstance(found, Verdict):
                new = _replaced(old, found)
                judged += 1
            else:
                new = _kept(old, found)
                refused.append(f"Not judged again: {name} is {new.status}, as {found}.")
        elif old.status in (PASSED, RECORDED) and _is_over_limit(old, limits):
            reason = f"it is over --{_ALSO_LIMITED[old.gate]}, and only a run can judge that"
            new = _kept(old, reason)
            refused.append(f"Not judged again: {name} is {new.status}, as {reason}.")
        if new.status != old.status:
            changed.append(f"Changed: {name}, from {old.status} to {new.status}.")
        again.results.append(new)
    overview = (
        f"Judged again with {run_status.limits_text(again)}: {judged} of {len(run.results)} "
        f"results; {len(changed)} changed, and {len(refused)} could not be judged again."
    )
    unused = sorted(gates - set(map(_gate, run.results)))
    idle = [f"No result is of the {gate} gate, so its limit did nothing." for gate in unused]
    again.notes = [overview, *idle, *run.notes, *changed, *refused]
    return again


def _gate(result: Result) -> str:
    """Return the gate whose limits apply. A speculation check judges the drift as well."""
    return "drift" if result.gate == "speculation" else result.gate


def _is_over_limit(result: Result, limits: Mapping[str, Any]) -> bool:
    """Return whether a beam search's drift or an export's cost may be above its new limit."""
    limit = limits.get(_ALSO_LIMITED.get(result.gate, ""))
    if limit is None:
        return False
    if result.gate == "beams":
        return result.measured is not None and result.measured > limit
    try:
        before, after = result.data["before"], result.data["after"]
        return bool(after - before > paired.Metric("perplexity").allowed(limit, before))
    except (LookupError, TypeError):
        return True


def _was_accepting(result: Result) -> bool:
    return bool(result.data.get("accepting")) or result.provenance.get("decided_by") == "accept"


def _check(limits: Mapping[str, Any]) -> None:
    check.number("--margin", limits.get("margin"), 1, optional=True)
    check.number("--far-out", limits.get("far_out"), 1, above=True, optional=True)
    check.number("--threshold", limits.get("threshold"), 0, 1, above=True, optional=True)
    paired.check_budget("--budget", limits.get("budget"))


def _verdict(result: Result, limits: Mapping[str, Any]) -> Verdict | str:
    """The new verdict, or why there is none."""
    if _was_accepting(result):
        return "its run was accepting baselines"
    status = PASSED if result.status == RECORDED else result.status
    try:
        control, verdict = _under(result, {}), _under(result, limits)
    except (AttributeError, LookupError, TypeError, ValueError, ArithmeticError):
        control = verdict = None
    if control is None or control.status != status:
        if control and status == PASSED:
            return f"its own figures now give {control.status}: {control.summary}"
        if status == PASSED:
            return "its figures are missing or damaged"
        return "it does not rest on these limits, or its figures are missing"
    if verdict is None:
        return "it stopped early, and these limits need the other samples"
    # In format 1, a task did not look at its other conditions once its gate had failed.
    unknown = "findings" not in result.data and result.provenance.get("decided_by") != "gate"
    if verdict.status == PASSED != status and unknown:
        return "only a run can show that it meets its task's other conditions"
    return verdict


def _under(result: Result, limits: Mapping[str, Any]) -> Verdict | None:
    data, gate = result.data, _gate(result)
    if gate == "drift":
        found: list[Finding] | None = judging.judge_again(data, limits)
    elif gate == "similarity":
        found = similarity.judge_again(data, limits.get("threshold", result.limit))
    else:
        found = scored.judge_looks(data, limits.get("budget"))
    kept = [one for one in _stored_findings(data) if one.rule not in _ASKED_AGAIN[gate]]
    return decide(gate, [note(**data), *kept, *found]) if found else None


def _stored_findings(data: Mapping[str, Any]) -> list[Finding]:
    if "findings" in data:
        return [Finding(**stored) for stored in data["findings"]]
    # Format 1 kept one finding a stage that no margin changes.
    fixed = (stage.get("fixed") for stage in (data.get("stages") or {"": data}).values())
    return [Finding(summary, kind=status) for status, summary in filter(None, fixed)]


def _replaced(old: Result, verdict: Verdict) -> Result:
    earlier = (f"  {line}" for line in old.details if line not in verdict.details)
    details = [*verdict.details, f"at first {old.status}: {old.summary}", *earlier]
    status = RECORDED if (old.status, verdict.status) == (RECORDED, PASSED) else verdict.status
    return replace(old, **thaw(verdict) | {"status": status, "details": details})


def _kept(old: Result, reason: str) -> Result:
    """A pass under other limits says nothing of these."""
    line = f"could not be judged again, as {reason}"
    # A check that recorded its reference has passed too, but one that accepted a baseline has not.
    if old.status != PASSED and (old.status != RECORDED or _was_accepting(old)):
        return replace(old, details=[*old.details, line])
    details = [f"at first {old.status}: {old.summary}", *old.details]
    return replace(old, status=INCONCLUSIVE, summary=line, details=details, limit=None)
