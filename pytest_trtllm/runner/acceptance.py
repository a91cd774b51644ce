"""Accepting a run as a baseline, under --trtllm-accept."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..core.check_names import task_label
from ..core.frozen import thaw
from ..core.llm import LLM
from ..core.verdict import ACCEPTED, NOTICE, PASSED, Finding
from ..gates import baseline_rules
from ..gates.rules import deciding_finding, note
from ..store.references import Reference
from ..tasks.task import BaselineCandidate, JudgeInputs
from .baselines import Layouts, baseline_name, engine_baseline_names
from .check import Check
from .flow import CheckRun, examine
from .session import Session
from .tokenization import tokenization_faults


@dataclass(frozen=True)
class Review:
    """Whether a run may become a baseline. `candidate` is what to store, or None if it may not.

    `findings` are the run's own, followed by the objections to it and any refusal.
    """

    candidate: BaselineCandidate | None
    findings: Sequence[Finding]


def review(llm: LLM, run: CheckRun, reason: str | None) -> Review:
    """Decide whether a measured run may become a baseline, given the user's `reason` if any.

    Nothing is stored. The engine is only called to test how it tokenises the prompts.
    """
    candidate = run.candidate()
    objections = candidate.objections if candidate else ()
    misreadings = tokenization_faults(llm, run.task, run.inputs.reference)
    findings = [*run.findings, *misreadings, *objections, note(accepting=True)]
    refusals = baseline_rules.refusals(findings, reason)
    return Review(None if refusals else candidate, findings + refusals)


def accept(session: Session, layouts: Layouts, check: Check, alpha: float) -> list[Finding] | None:
    """Measure the engine, store the run as its baseline unless refused, and return the findings.

    Return None without measuring if this run has set that baseline already. Parallel layouts share
    a baseline: the one with the fewest GPUs sets it, and the caller judges the rest against it.
    """
    llm, key, references = check.llm, check.key, session.references
    assert key
    names = engine_baseline_names(llm)
    # A lone server accepts into the shared baseline, so that its address is free to change.
    name = names[0] if llm.spec.server_id else baseline_name(references, key, names)
    with references.guard(f"{key.stem}.{name}", f"accepting {name}"):
        earlier = references.find(key, name)
        already_set = earlier is not None and earlier.provenance.get("run") == session.run
        layouts.admit(session, llm.deployment, key, name, accepted=already_set)
        if already_set:
            return None
        inputs = JudgeInputs(check.reference, None, alpha, accepting=True, replaced=earlier)
        run = examine(llm, check.task, inputs)
        outcome = review(llm, run, session.settings.accept_reason)
        if not outcome.candidate:
            return list(outcome.findings)
        path = references.save(key, _as_baseline(session, check, outcome.candidate), name)
    summary = f"accepted as the baseline in {path}"
    decisive = deciding_finding(outcome.findings)
    accepted = replace(decisive, kind=ACCEPTED, rule="accepted", summary=summary)
    if decisive.shown and (decisive.kind != PASSED or session.settings.accept_reason):
        # With a reason no limit applies, and a measurement over one would contradict the verdict.
        accepted = replace(accepted, shown=(decisive.shown[0], "-"))
    return [accepted, *outcome.findings, *_replacement_notices(name, run)]


def _as_baseline(session: Session, check: Check, candidate: BaselineCandidate) -> Reference:
    """Return a run in its stored form, with its reference's checksum and the user's reason."""
    provenance = session.provenance_with_files(check.llm) | {
        "run": session.run,
        "layout": check.llm.spec.label,
        "reason": session.settings.accept_reason,
    }
    facts = {**candidate.facts, "reference": check.reference.checksum}
    return Reference(thaw(candidate.rows), thaw(facts), provenance)


def _replacement_notices(name: str, run: CheckRun) -> list[Finding]:
    """Return a notice of how an accepted run fares against any baseline that it replaces."""
    replaced = run.inputs.replaced
    if not replaced:
        return []
    if replaced.facts.get("reference") in run.inputs.reference.checksums:
        verdict = replace(run, inputs=replace(run.inputs, baseline=replaced)).verdict()
        comparison = f"Against the old one, its verdict would have been '{verdict.status}'"
        if verdict.status != PASSED:
            comparison += f": {verdict.summary}"
    else:
        comparison = "The old one belonged to another recording of the reference"
    date = replaced.provenance.get("date", "an unknown date")
    task = task_label(run.task.name)
    notice = f"this run of {task} replaced the baseline {name} of {date}. {comparison}"
    return [Finding(notice, kind=NOTICE)]
