"""Tables of named rules, and the one function that makes a verdict of their findings."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from ..core.statistics.findings import ReportTexts, StoredFinding, VerdictFindings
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
# The status that each kind of finding gives, in order of precedence.
STATUS = {
    ACCEPTED: RECORDED,
    HARD_FAILURE: REGRESSION,
    REGRESSION: REGRESSION,
    INCONCLUSIVE: INCONCLUSIVE,
    NEEDS_BASELINE: INCONCLUSIVE,
    NEEDS_REASON: INCONCLUSIVE,
    PASSED: PASSED,
}
# The plugin completes a command that ends a line with the flags of the run.
TRY_BISECT = Finding("to see which engine option causes it, run: pytest-trtllm bisect", kind=ADVICE)
# A check passes only if a rule says so. The mere absence of failures is inconclusive.
_NOTHING_COMPARED = Finding("nothing was compared", kind=INCONCLUSIVE, rule="nothing")


@dataclass(frozen=True)
class Rule(Generic[Subject]):
    """One named condition that is tested on a check's measurements.

    Attributes:
        kind: The kind of the finding, such as REGRESSION, if the condition is met.
        test: Returns a finding or its summary if the condition is met, and otherwise a false value.
        when: The condition in words, for the manual.
        final: Whether a finding ends the table, so that later rules are not tested. A hard failure
            always does.
    """

    name: str
    kind: str
    test: Callable[[Subject], Finding | str | None]
    when: str
    final: bool = False


def apply(rules: Iterable[Rule[Subject]], subject: Subject) -> list[Finding]:
    """Test the rules on the subject in order, and return a finding for each that is met.

    It stops after a hard failure or a `final` rule's finding.
    """
    findings = []
    for rule in rules:
        outcome = rule.test(subject)
        if not outcome:
            continue
        finding = Finding(outcome) if isinstance(outcome, str) else outcome
        findings.append(replace(finding, kind=rule.kind, rule=rule.name))
        if rule.final or rule.kind == HARD_FAILURE:
            break
    return findings


def with_cells(summary: str | None, measured: str, limit: str) -> Finding | None:
    """Return a finding whose row shows this measurement and limit, or None without a summary."""
    return Finding(summary, shown=(measured, limit)) if summary else None


def note(*lines: str, **data: Any) -> Finding:
    """Return a finding that adds detail lines and data to a verdict without affecting its status.

    The verdict leaves out lines that are empty.
    """
    return Finding("", lines, data=data)


def of_kind(findings: Iterable[Finding], *kinds: str) -> list[Finding]:
    """Return the findings that are of one of these kinds, in their order."""
    return [finding for finding in findings if finding.kind in kinds]


def fails(findings: Iterable[Finding]) -> bool:
    """Return whether any of the findings is a regression or a hard failure."""
    return bool(of_kind(findings, HARD_FAILURE, REGRESSION))


def deciding_finding(findings: Sequence[Finding]) -> Finding:
    """Return the finding that sets the verdict's status: one of the kind that ranks first.

    Among those, it is the first about the stage that has the highest ratio of measured value to
    limit. If no finding bears on the status, an inconclusive one is returned.
    """
    share_of_limit = {
        finding.part: finding.measured / finding.limit
        for finding in findings
        if finding.measured and finding.limit
    }
    precedence = list(STATUS)
    return min(
        of_kind(findings, *STATUS),
        key=lambda finding: (precedence.index(finding.kind), -share_of_limit.get(finding.part, 0)),
        default=_NOTHING_COMPARED,
    )


def decide(gate: str, findings: Sequence[Finding], *, new_reference: bool = False) -> Verdict:
    """Return the verdict of a check from all its findings.

    The deciding finding gives the status. The verdict's data is that of this finding and of the
    notes on its stage, plus the findings themselves, so that it can be judged again. With
    `new_reference`, a pass has the status "recorded".
    """
    decisive = deciding_finding(findings)
    with_data = [decisive, *of_kind(_about_stage(findings, decisive.part), NOTE)]
    with_figures = next(filter(_has_figures, with_data), decisive)
    with_numbers = next(filter(_has_numbers, with_data), with_figures)
    notices = [notice.summary for notice in of_kind(findings, NOTICE)]

    data: dict[str, Any] = {}
    for finding in with_data:
        data.update(finding.data)
    data.update(_findings_record(findings).to_data())
    is_objection = decisive.kind not in (PASSED, ACCEPTED)
    rule = decisive.rule if is_objection else ""
    shown = with_figures.shown
    if is_objection and with_figures is not decisive and with_figures.limit is not None:
        # Another rule's figures may lie within their limit, and would contradict the verdict.
        shown = ("-", "-")
    # Data that is judged again may name the rule of its first verdict.
    data.pop("rule", None)
    data.update(ReportTexts(notices=notices or None, shown=shown, rule=rule or None).to_data())

    summary, details = describe(findings)
    is_recorded = new_reference and decisive.kind == PASSED
    return Verdict(
        status=RECORDED if is_recorded else STATUS[decisive.kind],
        gate=decisive.gate or gate,
        summary=summary,
        measured=with_numbers.measured,
        limit=with_numbers.limit,
        details=details,
        data=data,
    )


def describe(findings: Sequence[Finding]) -> tuple[str, list[str]]:
    """Return the summary line and the detail lines of the verdict that these findings give.

    The details give the likely cause, the evidence and the next step, in that order. Notes about
    stages other than the deciding one are left out.
    """
    decisive = deciding_finding(findings)
    relevant = _about_stage(findings, decisive.part)
    details = [f"{CAUSE}: {cause.summary}" for cause in of_kind(relevant, CAUSE)]
    details += decisive.details
    for finding in of_kind(findings, INCONCLUSIVE):
        if finding is not decisive:
            details.append(headline(finding))
    for finding in of_kind(relevant, NOTE):
        details += [finding.summary, *finding.details]
    details += [f"{ADVICE}: {advice.summary}" for advice in of_kind(relevant, ADVICE)]
    return headline(decisive), [line for line in details if line]


def headline(finding: Finding) -> str:
    """Return a finding's summary, after its stage's name if it has one and is not an acceptance."""
    if finding.part and finding.kind != ACCEPTED:
        return f"{finding.part}: {finding.summary}"
    return finding.summary


def _about_stage(findings: Sequence[Finding], stage: str) -> list[Finding]:
    """Return the findings that are about this stage or about the whole check."""
    return [finding for finding in findings if finding.part in ("", stage)]


def _findings_record(findings: Sequence[Finding]) -> VerdictFindings:
    """Return the record that a verdict stores of the findings that bear on it, except passes."""
    return VerdictFindings(
        findings=[
            StoredFinding(
                rule=finding.rule, kind=finding.kind, part=finding.part, summary=finding.summary
            )
            for finding in of_kind(findings, *STATUS)
            if finding.kind != PASSED
        ]
    )


def _has_figures(finding: Finding) -> bool:
    """Return whether the finding has a measured value or a limit, as a number or as text."""
    return bool(finding.shown) or _has_numbers(finding)


def _has_numbers(finding: Finding) -> bool:
    """Return whether the finding has a measured value or a limit as a number."""
    return finding.measured is not None or finding.limit is not None
