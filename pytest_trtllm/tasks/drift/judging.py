"""The drift rules applied to a run and its repeat, to stages, to baselines and to results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from ...core.verdict import CAUSE, HARD_FAILURE, INCONCLUSIVE, PASSED, REGRESSION, Finding, Verdict
from ...gates import accepting
from ...gates.rules import Rule, apply, decide, deciding, fails, note, of_kind
from . import explanation, naming
from .comparison import Comparison, Ratios
from .rules import LIMITED, OF_THE_DIRECTION, RULES
from .steps import mean

_RETRY = "on a second try, "
_STORED = ("ratios", "margin", "floor")


def judge(
    run: Comparison, repeated: Comparison | None = None, rules: Sequence[Rule[Comparison]] = RULES
) -> list[Finding]:
    """An outlier alone asks for the same batch once more, to see whether it stays."""
    findings = _explained(run, rules)
    if [one.rule for one in of_kind(findings, REGRESSION)] != ["outlier"]:
        return findings
    if repeated is None:
        return [replace(one, repeat="again") if one.rule == "outlier" else one for one in findings]
    later = _explained(repeated, rules)
    if fails(later):
        # It is the repeat that would be stored as a baseline, so whatever bars that must count.
        barring = of_kind(later, HARD_FAILURE, INCONCLUSIVE)
        return [*findings, *(replace(one, summary=f"{_RETRY}{one.summary}") for one in barring)]
    outlier = deciding(findings).summary
    if lacking := [i for i in run.outliers if not _healthy_again(run, repeated, i)]:
        name = run.requests[lacking[0]].name
        summary = f"{outlier}, and a second try did not show {name} healthy"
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
    blame = [] if placed else [explanation.blame(run)]
    figures = explanation.figures(run, failed, by_size), *naming.figures(run, failed)
    return [*findings, *blame, *figures]


def _healthy_again(run: Comparison, repeated: Comparison, index: int) -> bool:
    worst = explanation.worst_step(run, index)
    steps = repeated.counted[index].steps if index in repeated.counted else ()
    reached = worst and any(step.position == worst.position for step in steps)
    return bool(reached) and index not in repeated.outliers


def objections(run: Comparison, bits: int | None) -> list[Finding]:
    """To a run, held against the oracle, as a baseline."""
    each = {one.name: mean([step.drift for step in one.steps]) for one in run.counted.values()}
    floor = run.floor if run.has_floor else None
    drifts = accepting.Drifts(run.precision, bits, floor, run.drift, each)
    return apply(accepting.OBJECTIONS, drifts)


def judge_again(data: Mapping[str, Any], limits: Mapping[str, Any]) -> list[Finding]:
    """The findings of the rules in `LIMITED`, on each stage of a result that has ratios."""
    stages, findings = data.get("stages") or {"": data}, []
    rules: list[Rule[Any]] = [rule for rule in RULES if rule.name in LIMITED]
    for name, stage in stages.items():
        ratios = Ratios.from_stored(stage)
        margin, outlier = limits.get("margin", ratios.margin), limits.get("far_out", ratios.outlier)
        run = SimpleNamespace(ratios=replace(ratios, margin=margin, outlier=outlier))
        findings += [replace(one, part=name * (len(stages) > 1)) for one in apply(rules, run)]
    return findings


def combined(stages: Mapping[str, Sequence[Finding]], signs: Mapping[str, str]) -> list[Finding]:
    """The findings of a task's stages as one list, with the pattern of a failure."""
    several = len(stages) > 1
    findings = [replace(one, part=name * several) for name in stages for one in stages[name]]
    verdicts = {name: decide("drift", found) for name, found in stages.items()}
    if fails(findings):
        findings += _pattern(deciding(findings).part or next(iter(stages)), verdicts, signs)
    if any(stages):
        overview = f"by stage: {', '.join(f'{n} {_figure(v)}' for n, v in verdicts.items())}"
        figures = {
            name: {"status": verdict.status, "measured": verdict.measured, "limit": verdict.limit}
            | {key: verdict.data[key] for key in _STORED if key in verdict.data}
            for name, verdict in verdicts.items()
        }
        findings.append(note(overview * several, stages=figures))
    return findings


def _pattern(name: str, verdicts: Mapping[str, Verdict], signs: Mapping[str, str]) -> list[Finding]:
    pattern = verdicts[name].data.get("pattern")
    healthy = [other for other, verdict in verdicts.items() if verdict.status == PASSED]
    if signs[name] and not all(map(signs.get, healthy)):
        pattern = signs[name]
    elif pattern == explanation.EVERYWHERE and (sign := max(signs.values())):
        # No stage is there to show that plain requests are right.
        pattern = f"all through this workload: if the drift suite passes, {sign.partition(': ')[2]}"
    if not pattern:
        return []
    where, _, causes = pattern.rpartition(": ")
    # A fault that a probe has named needs no guess beside it.
    guess = [] if "fault" in verdicts[name].data else [f"{causes} (it shows: {where})"]
    return [note(pattern=pattern), *(Finding(one, kind=CAUSE) for one in guess)]


def _figure(verdict: Verdict) -> str:
    ratio = "" if verdict.measured is None else f"{verdict.measured:.2f}x"
    return ratio if verdict.status == PASSED else f"{ratio} ({verdict.status})".lstrip()
