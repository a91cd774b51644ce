"""Tables of named rules, and the one function that makes a verdict of their findings."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from ..core.verdict import (
    ACCEPTED,
    ADVICE,
    CAUSE,
    HARD_FAILURE,
    INCONCLUSIVE,
    NEEDS_BASELINE,
    NEEDS_REASON,
    NOTE,
    NOTICE,
    PASSED,
    RECORDED,
    REGRESSION,
    Finding,
    Verdict,
)

Subject = TypeVar("Subject")
# The status that each kind of finding gives. The first of these kinds that is found decides.
STATUS = {
    ACCEPTED: RECORDED,
    HARD_FAILURE: REGRESSION,
    REGRESSION: REGRESSION,
    INCONCLUSIVE: INCONCLUSIVE,
    NEEDS_BASELINE: INCONCLUSIVE,
    NEEDS_REASON: INCONCLUSIVE,
    PASSED: PASSED,
}
# No finding against an engine is not yet one for it.
_NOTHING = Finding("nothing was compared", kind=INCONCLUSIVE, rule="nothing")


@dataclass(frozen=True)
class Rule(Generic[Subject]):
    """`test` gives what it finds, or a false value. `when` says that in words, for the manual.

    After a hard failure or a `final` rule's finding, the rules below it are not asked.
    """

    name: str
    kind: str
    test: Callable[[Subject], Finding | str | None]
    when: str
    final: bool = False


def apply(rules: Iterable[Rule[Subject]], subject: Subject) -> list[Finding]:
    findings = []
    for rule in rules:
        if found := rule.test(subject):
            finding = Finding(found) if isinstance(found, str) else found
            findings.append(replace(finding, kind=rule.kind, rule=rule.name))
            if rule.final or rule.kind == HARD_FAILURE:
                break
    return findings


def note(*lines: str, **data: Any) -> Finding:
    """Empty lines are left out."""
    return Finding("", lines, data=data)


def of_kind(findings: Iterable[Finding], *kinds: str) -> list[Finding]:
    return [finding for finding in findings if finding.kind in kinds]


def fails(findings: Iterable[Finding]) -> bool:
    return bool(of_kind(findings, HARD_FAILURE, REGRESSION))


def deciding(findings: Sequence[Finding]) -> Finding:
    """Among findings of one kind, the first about the part that is nearest to its limit."""
    near = {one.part: one.measured / one.limit for one in findings if one.measured and one.limit}
    return min(
        of_kind(findings, *STATUS),
        key=lambda one: (list(STATUS).index(one.kind), -near.get(one.part, 0.0)),
        default=_NOTHING,
    )


def decide(gate: str, findings: Sequence[Finding], *, new_reference: bool = False) -> Verdict:
    """It tells what happened, the likely cause, the evidence and the next step, in that order.

    Its data keeps the findings other than passes, so that it can be judged again.
    """
    first = deciding(findings)
    own = [one for one in findings if one.part in ("", first.part)]
    notes = of_kind(own, NOTE)
    cause, advice = ([f"{k}: {one.summary}" for one in of_kind(own, k)] for k in (CAUSE, ADVICE))
    doubts = [_said(one) for one in of_kind(findings, INCONCLUSIVE) if one is not first]
    lines = [*first.details, *doubts, *(x for one in notes for x in (one.summary, *one.details))]
    data = {key: value for one in (first, *notes) for key, value in one.data.items()}
    kept = [one for one in of_kind(findings, *STATUS) if one.kind != PASSED]
    data["findings"] = [
        {key: getattr(one, key) for key in ("rule", "kind", "part", "summary")} for one in kept
    ]
    if notices := [one.summary for one in of_kind(findings, NOTICE)]:
        data["notices"] = notices
    figures = next(filter(_has_figures, (first, *notes)), first)
    data["shown"] = figures.shown
    return Verdict(
        RECORDED if new_reference and first.kind == PASSED else STATUS[first.kind],
        first.gate or gate,
        _said(first),
        figures.measured,
        figures.limit,
        [line for line in (*cause, *lines, *advice) if line],
        data,
    )


def _has_figures(finding: Finding) -> bool:
    return bool(finding.shown) or (finding.measured, finding.limit) != (None, None)


def _said(finding: Finding) -> str:
    named = finding.part and finding.kind != ACCEPTED
    return f"{finding.part}: {finding.summary}" if named else finding.summary
