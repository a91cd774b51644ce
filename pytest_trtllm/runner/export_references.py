"""What a check does differently for a quantised export, which can have two references.

One is recorded from the original model, and one from the export's own dequantised weights. The
second is preferred, as it leaves the error of quantisation out of the drift. A baseline that was
accepted against the first still applies, and several exports may share it. Weights that
the engine quantises at load are treated as an export.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ..core.statistics.rounding import FittingFloor
from ..core.verdict import INCONCLUSIVE, NOTICE, PASSED, RECORDED, REGRESSION, Finding
from ..gates.rules import STATUS, deciding_finding, headline, note, of_kind
from ..store.references import Key
from .baselines import baseline_name, engine_baseline_names
from .check import Check
from .session import Session

_WORST_FIRST = (REGRESSION, INCONCLUSIVE, RECORDED, PASSED)


def with_advice_to_record(findings: list[Finding], record_command: str) -> list[Finding]:
    """Return the findings, with any `no-floor` reworded to ask for the export's own reference."""
    advice = f"this quantised model has no reference of its own yet; to record it: {record_command}"
    return [replace(f, summary=advice) if f.rule == "no-floor" else f for f in findings]


def with_original_baseline(
    session: Session,
    check: Check,
    findings: list[Finding],
    original_key: Key,
    judge_against: Callable[[Key], list[Finding]],
) -> list[Finding]:
    """Return the worse of an export's `findings` and those against the original model's baseline.

    `findings` are against the export's own reference. If the original's reference has a baseline,
    or is about to get the one that the row names, `judge_against` measures the engine again.
    """
    findings = [*findings, _own_reference_note(check, findings)]
    named_baseline = check.llm.spec.baseline
    name = baseline_name(session.references, original_key, engine_baseline_names(check.llm))
    is_stored = session.references.find(original_key, name) is not None
    if not is_stored and not named_baseline:
        return findings
    if not is_stored and not session.settings.accept:
        notice = f"the baseline {named_baseline} is not accepted yet"
        return [*findings, Finding(notice, kind=NOTICE)]
    against_original = [*judge_against(original_key), note(f"judged by the baseline {name}")]
    worse, better = sorted((findings, against_original), key=_rank)
    return [*worse, *of_kind(better, NOTICE), note(f"also: {headline(deciding_finding(better))}")]


def _rank(findings: list[Finding]) -> int:
    """Return a sort key by the status that the findings give, which is lowest for the worst."""
    return _WORST_FIRST.index(STATUS[deciding_finding(findings).kind])


def _own_reference_note(check: Check, findings: list[Finding]) -> Finding:
    """Return a note that the reference is from the export's weights, and what else it simulates."""
    text = "the reference is of the export's own dequantised weights"
    if not check.llm.deployment.is_export:
        text = "the reference is of the model's own weights"
    if check.llm.deployment.rounding:
        text = "the reference is of the model's weights as this engine rounds them at load"
    has_finer_floor = any(FittingFloor.is_in(finding.data) for finding in findings)
    if check.reference.facts["simulated"] and not has_finer_floor:
        text += ", and the floor simulates its activations and KV cache"
    return note(text)
