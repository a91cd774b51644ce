"""Judging stored results again under other limits. No engine runs, and no reference is read."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..core import validation as check
from ..core.errors import ConfigError
from ..core.frozen import thaw
from ..core.verdict import INCONCLUSIVE, PASSED, RECORDED, REGRESSION, Result, Verdict
from ..gates import drift, similarity
from ..report import run_status
from ..report.results import Run
from ..tasks import scored
from ..tasks.benchmarks import perplexity
from ..tasks.task import Task

LIMITS = {"margin": "drift", "far_out": "drift", "threshold": "similarity", "budget": "paired"}
# The tasks whose `judge` adds no condition after its gate's verdict. Any other may have one that
# it did not look at once the gate had failed, so its failure must never become a pass.
GATE_ALONE = ("Drift", "Similarity", "ScoredTask", "Perplexity", "JsonSchema", "BeamSummarization")
_OF_PERPLEXITY = "log-likelihood"


def labelled(result: Result, task: Task, accepting: bool) -> Result:
    """With what, besides its gate, the result rests on."""
    judge = type(task).judge
    ours = judge.__module__.startswith("pytest_trtllm.")
    alone = ours and judge.__qualname__.removesuffix(".judge") in GATE_ALONE
    basis = "accept" if accepting else "gate" if alone else "task"
    return replace(result, provenance={**result.provenance, "decided_by": basis})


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
        if old.gate in gates and old.status in (PASSED, RECORDED, REGRESSION, INCONCLUSIVE):
            found = _verdict(old, limits)
            if isinstance(found, Verdict):
                new = _replaced(old, found)
                judged += 1
            else:
                new = _kept(old, found)
                refused.append(f"Not judged again: {name} is {new.status}, as {found}.")
        if new.status != old.status:
            changed.append(f"Changed: {name}, from {old.status} to {new.status}.")
        again.results.append(new)
    overview = (
        f"Judged again with {run_status.limits_text(again)}: {judged} of {len(run.results)} "
        f"results; {len(changed)} changed, and {len(refused)} could not be judged again."
    )
    unused = sorted(gates - {result.gate for result in run.results})
    idle = [f"No result is of the {gate} gate, so its limit did nothing." for gate in unused]
    again.notes = [overview, *idle, *run.notes, *changed, *refused]
    return again


def _check(limits: Mapping[str, Any]) -> None:
    check.number("--margin", limits.get("margin"), 1, optional=True)
    check.number("--far-out", limits.get("far_out"), 1, above=True, optional=True)
    check.number("--threshold", limits.get("threshold"), 0, 1, above=True, optional=True)
    scored.check_budget("--budget", limits.get("budget"))


def _verdict(result: Result, limits: Mapping[str, Any]) -> Verdict | str:
    """The new verdict, or why there is none."""
    basis = result.provenance.get("decided_by")
    if basis == "accept":
        return "its run was accepting baselines"
    status = PASSED if result.status == RECORDED else result.status
    fields = {name: getattr(result, name) for name in Verdict.__dataclass_fields__}
    stored, judge = Verdict(**{**fields, "status": status}), _JUDGES[result.gate]
    try:
        control, verdict = judge(stored, {}), judge(stored, limits)
    except (AttributeError, LookupError, TypeError, ValueError, ArithmeticError):
        control = verdict = None
    if control is None or control.status != status:
        if status == PASSED:
            return "its figures are missing or damaged"
        return "it does not rest on these limits, or its figures are missing"
    if verdict is None:
        return "it stopped early, and these limits need the other samples"
    if verdict.status == PASSED != status and basis != "gate":
        return "only a run can show that it meets its task's other conditions"
    return verdict


def _replaced(old: Result, verdict: Verdict) -> Result:
    earlier = (f"  {line}" for line in old.details if line not in verdict.details)
    details = [*verdict.details, f"at first {old.status}: {old.summary}", *earlier]
    status = RECORDED if (old.status, verdict.status) == (RECORDED, PASSED) else verdict.status
    return replace(old, **thaw(verdict) | {"status": status, "details": details})


def _kept(old: Result, reason: str) -> Result:
    """A pass under other limits says nothing of these."""
    line = f"could not be judged again, as {reason}"
    if old.status != PASSED:
        return replace(old, details=[*old.details, line])
    details = [f"at first {old.status}: {old.summary}", *old.details]
    return replace(old, status=INCONCLUSIVE, summary=line, details=details, limit=None)


def _drift(verdict: Verdict, limits: Mapping[str, Any]) -> Verdict | None:
    return drift.judge_again(verdict, margin=limits.get("margin"), far_out=limits.get("far_out"))


def _similarity(verdict: Verdict, limits: Mapping[str, Any]) -> Verdict | None:
    return similarity.judge_again(verdict, threshold=limits.get("threshold"))


def _paired(verdict: Verdict, limits: Mapping[str, Any]) -> Verdict | None:
    """The budget means what it does in a config, which for perplexity is not points of score."""
    if (budget := limits.get("budget")) is None:
        return scored.judge_again(verdict)
    score = verdict.data["score"]
    if verdict.data["metric"]["name"] == _OF_PERPLEXITY:
        task = perplexity.from_config(Path(), budget=budget)
        return scored.judge_again(verdict, budget=task.allowance(score, 0.0))
    return scored.judge_again(verdict, budget=scored.points(budget, score))


_JUDGES: dict[str, Callable[[Verdict, Mapping[str, Any]], Verdict | None]] = {
    "drift": _drift,
    "similarity": _similarity,
    "paired": _paired,
}
