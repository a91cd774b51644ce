"""Judges stored results again under other limits. No engine runs, and no reference is read."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..core import validation as check
from ..core.errors import ConfigError
from ..core.frozen import thaw
from ..core.statistics.export import ExportCostStats
from ..core.statistics.findings import VerdictFindings
from ..core.statistics.record import UNUSABLE_STATISTICS, DamagedStatistics
from ..core.verdict import INCONCLUSIVE, PASSED, RECORDED, REGRESSION, Finding, Result, Verdict
from ..gates import paired
from ..gates.rules import decide, headline
from ..report import run_status
from ..report.results import RunResults
from ..tasks.benchmarks import scored
from ..tasks.drift import judging
from ..tasks.drift.rules import RATIO_RULE_NAMES
from ..tasks.similarity import rules as similarity_rules

# The gate that each limit belongs to.
LIMITS = {"margin": "drift", "far_out": "drift", "threshold": "similarity", "budget": "paired"}
# These gates store too little to be judged again, but enough to show that a pass is over a limit.
_LIMIT_OF_OTHER_GATES = {"beams": "margin", "export-cost": "budget"}
# By gate, the rules that are applied again. The findings of all others stay as they were stored.
_REAPPLIED_RULES = {
    "drift": RATIO_RULE_NAMES,
    "similarity": [rule.name for rule in similarity_rules.RULES],
    "paired": [rule.name for rule in paired.RULES],
}
_VERDICT_STATUSES = (PASSED, RECORDED, REGRESSION, INCONCLUSIVE)


class _CannotJudge(Exception):
    """A result cannot be judged under the new limits. The message gives the reason."""


def judge_again(run: RunResults, limits: Mapping[str, Any]) -> RunResults:
    """Return a copy of the run with its verdicts decided under `limits`, keyed as in LIMITS.

    A pass that the limits bear on and that cannot be judged again becomes inconclusive. The run's
    notes list those results, and the ones whose status changed.
    """
    _validate_limits(limits)
    if run.limits:
        raise ConfigError(
            f"these results were already judged again, with {run_status.limits_text(run)}; "
            "give those that the run wrote"
        )
    rejudged = replace(run, results=[], limits=dict(limits))
    gates = {LIMITS[name] for name in limits}
    changed, refused = [], []
    judged_count = 0
    for old in run.results:
        new = old
        name = old.case or old.test
        try:
            if _limited_gate(old) in gates and old.status in _VERDICT_STATUSES:
                new = _with_verdict(old, _new_verdict(old, limits))
                judged_count += 1
            elif old.status in (PASSED, RECORDED) and _may_exceed_limit(old, limits):
                flag = f"--{_LIMIT_OF_OTHER_GATES[old.gate]}"
                raise _CannotJudge(f"it is over {flag}, and only a run can judge that")
        except _CannotJudge as reason:
            new = _mark_not_judged(old, str(reason))
            refused.append(f"Not judged again: {name} is {new.status}, as {reason}.")
        if new.status != old.status:
            changed.append(f"Changed: {name}, from {old.status} to {new.status}.")
        rejudged.results.append(new)

    overview = (
        f"Judged again with {run_status.limits_text(rejudged)}: {judged_count} of "
        f"{len(run.results)} results; {len(changed)} changed, and {len(refused)} could not be "
        "judged again."
    )
    absent_gates = sorted(gates - set(map(_limited_gate, run.results)))
    unused = [
        f"No result is of the {gate} gate, so its limit did nothing." for gate in absent_gates
    ]
    rejudged.notes = [overview, *unused, *run.notes, *changed, *refused]
    return rejudged


def _validate_limits(limits: Mapping[str, Any]) -> None:
    """Raise ConfigError, naming the flag, if one of the new limits is out of range."""
    check.number("--margin", limits.get("margin"), 1, optional=True)
    check.number("--far-out", limits.get("far_out"), 1, above=True, optional=True)
    check.number("--threshold", limits.get("threshold"), 0, 1, above=True, optional=True)
    paired.check_budget("--budget", limits.get("budget"))


def _limited_gate(result: Result) -> str:
    """Return the gate whose limits apply to a result: its own, or drift for a speculation check."""
    return "drift" if result.gate == "speculation" else result.gate


def _may_exceed_limit(result: Result, limits: Mapping[str, Any]) -> bool:
    """Return whether a beam search's drift or an export's cost may be above its new limit."""
    limit = limits.get(_LIMIT_OF_OTHER_GATES.get(result.gate, ""))
    if limit is None:
        return False
    if result.gate == "beams":
        return result.measured is not None and result.measured > limit
    try:
        cost = ExportCostStats.from_data(result.data)
    except DamagedStatistics:
        return True
    return cost.after - cost.before > paired.Metric("perplexity").allowed(limit, cost.before)


def _was_accepting(result: Result) -> bool:
    """Return whether the result says that its run was accepting baselines; False if damaged."""
    try:
        return bool(VerdictFindings.from_data(result.data).accepting)
    except DamagedStatistics:
        return False


def _new_verdict(result: Result, limits: Mapping[str, Any]) -> Verdict:
    """Return the result's verdict under the new limits, or raise _CannotJudge with the reason.

    As a control, its statistics must first give the stored status under the original limits.
    """
    if _was_accepting(result):
        raise _CannotJudge("its run was accepting baselines")
    old_status = PASSED if result.status == RECORDED else result.status
    try:
        control, verdict = _decide_from_stored(result, {}), _decide_from_stored(result, limits)
    except UNUSABLE_STATISTICS:
        control = verdict = None
    if control is None or control.status != old_status:
        if old_status != PASSED:
            raise _CannotJudge("it does not rest on these limits, or its figures are missing")
        if control is None:
            raise _CannotJudge("its figures are missing or damaged")
        raise _CannotJudge(f"its own figures now give {control.status}: {control.summary}")
    if verdict is None:
        raise _CannotJudge("it stopped early, and these limits need the other samples")
    turns_into_pass = verdict.status == PASSED and old_status != PASSED
    if turns_into_pass and VerdictFindings.from_data(result.data).findings_incomplete:
        raise _CannotJudge("only a run can show that it meets its task's other conditions")
    return verdict


def _decide_from_stored(result: Result, limits: Mapping[str, Any]) -> Verdict | None:
    """Decide a verdict from a result's statistics, with `limits` in place of the stored ones.

    Returns None if that needs samples that the run did not reach.
    """
    gate = _limited_gate(result)
    new_findings: list[Finding] | None
    if gate == "drift":
        new_findings = judging.judge_again(result.data, limits)
    elif gate == "similarity":
        threshold = limits.get("threshold", result.limit)
        if threshold is None:
            raise DamagedStatistics("the result has no threshold")
        new_findings = similarity_rules.judge_again(result.data, threshold)
    else:
        new_findings = scored.judge_again(result.data, limits.get("budget"))
    if not new_findings:
        return None
    unaffected_findings = [
        Finding(stored.summary, kind=stored.kind, rule=stored.rule, part=stored.part)
        for stored in VerdictFindings.from_data(result.data).findings
        if stored.rule not in _REAPPLIED_RULES[gate]
    ]
    # A rule that decided the first verdict, and is not applied again, keeps its row.
    texts = run_status.report_texts(result)
    unaffected_findings = [
        replace(finding, shown=texts.shown) if headline(finding) == result.summary else finding
        for finding in unaffected_findings
    ]
    stored_data = Finding("", data=result.data)
    return decide(gate, [stored_data, *unaffected_findings, *new_findings])


def _with_verdict(old: Result, verdict: Verdict) -> Result:
    """Return the result with a new verdict, and with its earlier verdict added to the details."""
    earlier_details = [f"  {line}" for line in old.details if line not in verdict.details]
    details = [*verdict.details, f"at first {old.status}: {old.summary}", *earlier_details]
    stays_recorded = old.status == RECORDED and verdict.status == PASSED
    status = RECORDED if stays_recorded else verdict.status
    return replace(old, **thaw(verdict) | {"status": status, "details": details})


def _mark_not_judged(old: Result, reason: str) -> Result:
    """Return the result with a line on why it was not judged again, making a pass inconclusive.

    A pass under the original limits says nothing about the new ones.
    """
    line = f"could not be judged again, as {reason}"
    # A check that recorded its reference has passed too, but one that accepted a baseline has not.
    had_passed = old.status == PASSED or (old.status == RECORDED and not _was_accepting(old))
    if not had_passed:
        return replace(old, details=[*old.details, line])
    details = [f"at first {old.status}: {old.summary}", *old.details]
    return replace(old, status=INCONCLUSIVE, summary=line, details=details, limit=None)
