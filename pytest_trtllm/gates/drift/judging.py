"""The drift rules applied to a run and its repeat, to a baseline, and to a stored result."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ...core.verdict import INCONCLUSIVE, PASSED, REGRESSION, Finding
from .. import accepting
from ..rules import Rule, apply, deciding, fails, note, of_kind
from . import explanation, naming
from .comparison import Comparison
from .ratios import Ratios
from .rules import LIMITED, OF_THE_DIRECTION, RULES, Stored
from .steps import mean


def judge(
    run: Comparison, repeated: Comparison | None = None, rules: Sequence[Rule[Comparison]] = RULES
) -> list[Finding]:
    """An outlier alone asks for the same batch once more, to see whether it stays."""
    findings = _explained(run, rules)
    if [one.rule for one in of_kind(findings, REGRESSION)] != ["outlier"]:
        return findings
    if repeated is None:
        return [replace(one, repeat="again") if one.rule == "outlier" else one for one in findings]
    if fails(later := _explained(repeated, rules)):
        return findings
    outlier = deciding(findings).summary
    if lacking := [i for i in run.outliers if not _healthy_again(run, repeated, i)]:
        summary = (
            f"{outlier}, and a second try did not show {run.requests[lacking[0]].name} healthy"
        )
        return [Finding(summary, kind=INCONCLUSIVE, rule="unrepeated"), *later]
    return [*later, note(f"Not so when tried again: {outlier}")]


def _explained(run: Comparison, rules: Sequence[Rule[Comparison]]) -> list[Finding]:
    findings = apply(rules, run)
    if not of_kind(findings, PASSED):
        # The table ended before any ratio was looked at.
        return findings
    failed = fails(findings)
    by_size = fails(one for one in findings if one.rule not in OF_THE_DIRECTION)
    placed = not failed or deciding(findings).details
    return [
        *findings,
        *([] if placed else [explanation.blame(run)]),
        explanation.figures(run, failed, by_size),
        naming.figures(run, failed),
        *naming.advice(run, failed),
    ]


def _healthy_again(run: Comparison, repeated: Comparison, index: int) -> bool:
    worst = explanation.worst_step(run, index)
    steps = repeated.counted[index].steps if index in repeated.counted else ()
    reached = worst and any(step.position == worst.position for step in steps)
    return bool(reached) and index not in repeated.outliers


def objections(run: Comparison, bits: int | None) -> list[Finding]:
    """To a run, held against the oracle, as a baseline."""
    each = {one.name: mean([step.drift for step in one.steps]) for one in run.counted.values()}
    floor = run.floor if run.has_floor else None
    return apply(
        accepting.OBJECTIONS, accepting.Drifts(run.precision, bits, floor, run.drift, each)
    )


def judge_again(data: Mapping[str, Any], limits: Mapping[str, Any]) -> list[Finding]:
    """The findings of the rules in `LIMITED`, on each stage of a result that has ratios."""
    stages, findings = data.get("stages") or {"": data}, []
    for name, stage in stages.items():
        ratios = Ratios.from_stored(stage)
        margin, outlier = limits.get("margin", ratios.margin), limits.get("far_out", ratios.outlier)
        ratios = replace(ratios, margin=margin, outlier=outlier)
        rules: list[Rule[Any]] = [rule for rule in RULES if rule.name in LIMITED]
        part = name if len(stages) > 1 else ""
        findings += [replace(one, part=part) for one in apply(rules, Stored(ratios))]
    return findings
