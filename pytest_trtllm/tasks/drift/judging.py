"""Judging a drift check: applying the rules to each stage, and joining the stages' findings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...core.statistics.drift import DriftDiagnosis, DriftRatios, DriftStages, StageStats
from ...core.statistics.record import DamagedStatistics, parse
from ...core.verdict import CAUSE, HARD_FAILURE, INCONCLUSIVE, NOTICE, PASSED, REGRESSION, Finding
from ...gates import baseline_rules
from ...gates.distance import is_finite
from ...gates.rules import STATUS, Rule, apply, deciding_finding, fails, note, of_kind
from . import explain, identical, naming, own_noise
from .check import DriftCheck, evidence_level
from .compare import compare
from .comparison import Ratios, StageComparison
from .fitting_floor import with_fitting_floor
from .plan import Coverage, Stage
from .pooled_spread import with_pooled_spread
from .rules import DIRECTION_RULES, RATIO_RULES, RULES
from .steps import DriftRun, mean, ratio

_BASELINE_WITHOUT_LOGPROBS = Finding(
    "the baseline was accepted without logprobs, so only tokens were compared although the engine "
    "now gives logprobs; to use them, run a version that you trust with --trtllm-accept",
    kind=NOTICE,
)


@dataclass(frozen=True)
class StageOutcome:
    """What the drift rules found in one stage.

    `ratios` are those of the try that the findings describe, or None if the rules ended before
    looking at them. `pattern` says where a failure shows, as "where: likely causes".
    `needs_retry` is set if an outlier is the only regression, and no retry has been judged.
    """

    findings: Sequence[Finding]
    ratios: Ratios | None = None
    pattern: str | None = None
    needs_retry: bool = False

    @property
    def status(self) -> str:
        """The status that this stage alone would give: passed, regression or inconclusive."""
        return STATUS[deciding_finding(self.findings).kind]

    @property
    def is_within_limits(self) -> bool:
        """Whether this stage passed, or lacks nothing but decodes across a larger cache block."""
        others = [finding for finding in self.findings if finding.rule != "few-crossings"]
        return deciding_finding(others).kind == PASSED

    def statistics(self) -> StageStats:
        """Return this stage's status, its measured ratio and limit, and its ratios, for storing."""
        decisive = deciding_finding(self.findings)
        stats = StageStats(status=self.status, measured=decisive.measured, limit=decisive.limit)
        if self.ratios is None:
            return stats
        if decisive.measured is None:
            stats = replace(stats, measured=self.ratios.typical, limit=self.ratios.limit)
        ratios = self.ratios.to_record()
        return replace(stats, ratios=ratios, margin=self.ratios.margin, floor=self.ratios.floor)


def judge_run(check: DriftCheck, run: DriftRun) -> list[Finding]:
    """Compare and judge each stage of a run, and return the findings of all stages in one list."""
    check, floor_findings = with_fitting_floor(check, run)
    comparisons = _compare_first_tries(check, run)
    outcomes = _judge_stages(check, run, comparisons)
    if check.baseline:
        for stage in check.stages:
            outcome = outcomes[stage.name]
            findings = [*outcome.findings, *_baseline_notes(check, run, stage)]
            outcomes[stage.name] = replace(outcome, findings=findings)
    diagnoses = {stage.name: stage.diagnosis for stage in check.stages}
    coverage = check.task.coverage(check.info, comparisons, check.inputs)
    findings = with_coverage(combine_stages(outcomes, diagnoses), coverage)
    if check.baseline:
        match = identical.match_with(check.baseline.checksums, run.stages)
        findings = identical.with_match(findings, match)
    findings += own_noise.finer_dtype_notice(list(comparisons.values()), findings)
    if evidence_level(check.info) != "top-k":
        # The engine's notes say why its evidence is weak.
        findings.append(note(*check.info.notes))
    return [*findings, *floor_findings, note(*check.task.notes(check.info))]


def stage_to_retry(check: DriftCheck, run: DriftRun) -> Stage | None:
    """Return the stage whose lone outlier would decide the verdict and has not been retried.

    Return None if the verdict does not rest on such an outlier.
    """
    check, _ = with_fitting_floor(check, run)
    outcomes = _judge_stages(check, run, _compare_first_tries(check, run))
    decisive = deciding_finding(_labelled_findings(outcomes))
    name = decisive.part or check.stages[0].name
    if decisive.rule != "outlier" or not outcomes[name].needs_retry:
        return None
    return next(stage for stage in check.stages if stage.name == name)


def _compare_first_tries(check: DriftCheck, run: DriftRun) -> dict[str, StageComparison]:
    """Return the comparison of each stage's first try with the reference, by the stage's name."""
    return {
        stage.name: compare(check, stage, run.stages[stage.name], run.texts)
        for stage in check.stages
    }


def _judge_stages(
    check: DriftCheck, run: DriftRun, first_tries: Mapping[str, StageComparison]
) -> dict[str, StageOutcome]:
    """Judge each stage's first try together with its retry, if any; return outcomes by name."""
    outcomes = {}
    for stage in check.stages:
        first = _beside_others(check, stage, first_tries[stage.name], first_tries)
        retry = None
        if stage.name in run.retries:
            retry = compare(check, stage, run.retries[stage.name], run.texts)
            retry = _beside_others(check, stage, retry, first_tries)
        outcomes[stage.name] = judge_stage(first, retry, check.task.rules)
    return outcomes


def _beside_others(
    check: DriftCheck,
    stage: Stage,
    comparison: StageComparison,
    first_tries: Mapping[str, StageComparison],
) -> StageComparison:
    """Return a try of a stage with what the other stages show of the engine's noise and spread."""
    comparison = check.task.with_own_noise(stage, comparison, first_tries)
    return with_pooled_spread(comparison, stage, check.stages, first_tries)


def judge_stage(
    first: StageComparison,
    retry: StageComparison | None = None,
    rules: Sequence[Rule[StageComparison]] = RULES,
) -> StageOutcome:
    """Apply the rules to one stage, and let its retry settle an outlier that fails alone.

    The outlier is cleared only if the retry reached the same step and was healthy there.
    """
    outcome = _apply_and_explain(first, rules)
    if [finding.rule for finding in of_kind(outcome.findings, REGRESSION)] != ["outlier"]:
        return outcome
    if retry is None:
        return replace(outcome, needs_retry=True)

    second = _apply_and_explain(retry, rules)
    if fails(second.findings):
        # It is the retry that would be stored as a baseline, so whatever bars that must count.
        barring = [
            replace(finding, summary=f"on a second try, {finding.summary}")
            for finding in of_kind(second.findings, HARD_FAILURE, INCONCLUSIVE)
        ]
        return replace(outcome, findings=[*outcome.findings, *barring])
    outlier = deciding_finding(outcome.findings).summary
    for index in first.outliers:
        if not _is_healthy_on_retry(first, retry, index):
            summary = (
                f"{outlier}, and a second try did not show {first.requests[index].name} healthy"
            )
            doubt = Finding(summary, kind=INCONCLUSIVE, rule="unrepeated")
            return replace(second, findings=[doubt, *second.findings])
    return replace(second, findings=[*second.findings, note(f"Not so when tried again: {outlier}")])


def _apply_and_explain(
    comparison: StageComparison, rules: Sequence[Rule[StageComparison]]
) -> StageOutcome:
    """Apply the rules to one try of a stage, and add its statistics and the hints on a failure."""
    findings = apply(rules, comparison)
    # The table's last rule always gives a finding of the kind PASSED, even beside a regression.
    reached_last_rule = bool(of_kind(findings, PASSED))
    if not reached_last_rule:
        # A hard failure or too little evidence ended it, before any ratio was looked at.
        return StageOutcome(findings)
    failed = fails(findings)
    pattern = None
    if fails(finding for finding in findings if finding.rule not in DIRECTION_RULES):
        pattern = explain.failure_pattern(comparison)
    if failed and not deciding_finding(findings).details:
        findings.append(explain.worst_step_note(comparison))
    findings.append(explain.statistics_note(comparison, failed))
    findings.append(own_noise.margin_note(comparison))
    findings += naming.probe_notes(comparison, failed)
    return StageOutcome(findings, comparison.ratios, pattern)


def _is_healthy_on_retry(first: StageComparison, retry: StageComparison, index: int) -> bool:
    """Return whether a request's retry reached the first try's worst step, and is no outlier."""
    worst = explain.worst_step(first, index)
    if worst is None or index not in retry.counted or index in retry.outliers:
        return False
    return any(step.position == worst.position for step in retry.counted[index].steps)


def _baseline_notes(check: DriftCheck, run: DriftRun, stage: Stage) -> list[Finding]:
    """Return the notes on a stage that was judged by a baseline, with its drift from the oracle.

    The oracle never moves, so a series of small accepted changes stays visible as a sum.
    """
    without_baseline = replace(check, baseline=None, inputs=replace(check.inputs, baseline=None))
    from_oracle = compare(without_baseline, stage, run.stages[stage.name], run.texts)
    line = "compared with the accepted baseline"
    # Steps with NaN are left out of the ratio, so the rest could make a broken engine look sound.
    steps = (step for request in from_oracle.requests for step in request.steps)
    has_nan = any(step.actual and not is_finite(step.actual, step.token) for step in steps)
    if from_oracle.has_floor and not has_nan:
        line += (
            f"; from the float32 reference, the engine drifts {ratio(from_oracle.steps):.2f}x as "
            f"far as {check.dtype} rounding explains"
        )
    if check.evidence_level == "tokens" and from_oracle.evidence_level != "tokens":
        return [note(line), _BASELINE_WITHOUT_LOGPROBS]
    return [note(line)]


def combine_stages(
    outcomes: Mapping[str, StageOutcome], diagnoses: Mapping[str, str]
) -> list[Finding]:
    """Return the stages' findings as one list, with a failure's likely cause and an overview.

    `diagnoses` has, by name, what each stage's failure would point to, or "".
    """
    findings = _labelled_findings(outcomes)
    if fails(findings):
        failing_stage = deciding_finding(findings).part or next(iter(outcomes))
        findings += _likely_cause(failing_stage, outcomes, diagnoses)
    has_named_stages = any(name != "" for name in outcomes)
    if has_named_stages:
        stages = {name: outcome.statistics() for name, outcome in outcomes.items()}
        overview = ""
        if len(stages) > 1:
            entries = (f"{name} {_stage_summary(stats)}" for name, stats in stages.items())
            overview = f"by stage: {', '.join(entries)}"
        findings.append(note(overview, **DriftStages(stages=stages).to_data()))
    return findings


def with_coverage(findings: Sequence[Finding], coverage: Coverage) -> list[Finding]:
    """Return the findings with the task's notes on coverage, and an inconclusive one for a miss."""
    findings = [*findings, note(*coverage.notes)]
    if coverage.missed:
        findings.insert(0, Finding(coverage.missed, kind=INCONCLUSIVE, rule="coverage"))
    return findings


def _labelled_findings(outcomes: Mapping[str, StageOutcome]) -> list[Finding]:
    """Return all the stages' findings, each labelled with its stage if there are several."""
    return [
        replace(finding, part=name if len(outcomes) > 1 else "")
        for name, outcome in outcomes.items()
        for finding in outcome.findings
    ]


def _likely_cause(
    name: str, outcomes: Mapping[str, StageOutcome], diagnoses: Mapping[str, str]
) -> list[Finding]:
    """Return findings that say where the named stage's failure shows, and what may cause it.

    The stage's own diagnosis is used if a stage without one passed. The list may be empty.
    """
    decisive = DriftDiagnosis.from_data(deciding_finding(outcomes[name].findings).data)
    pattern = outcomes[name].pattern or decisive.pattern
    a_plain_stage_passed = any(
        outcome.is_within_limits and not diagnoses[other] for other, outcome in outcomes.items()
    )
    if diagnoses[name] and a_plain_stage_passed:
        pattern = diagnoses[name]
    elif pattern == explain.EVERYWHERE and any(diagnoses.values()):
        # No stage is there to show that plain requests are right.
        causes = max(diagnoses.values()).partition(": ")[2]
        pattern = f"all through this workload: if the drift suite passes, {causes}"
    if not pattern:
        return []
    findings = [note(**DriftDiagnosis(pattern=pattern).to_data())]
    # A fault that a probe has named needs no guess beside it.
    if decisive.fault is None:
        where, _, causes = pattern.rpartition(": ")
        findings.append(Finding(f"{causes} (it shows: {where})", kind=CAUSE))
    return findings


def _stage_summary(stats: StageStats) -> str:
    """Return a stage's ratio as text, followed by its status unless it passed."""
    measured = "" if stats.measured is None else f"{stats.measured:.2f}x"
    return measured if stats.status == PASSED else f"{measured} ({stats.status})".lstrip()


def objections(comparison: StageComparison, bits: int | None) -> list[Finding]:
    """Return what speaks against accepting a stage as a baseline, given its drift from the oracle.

    `bits` is the width of the engine's narrowest number format, or None if that is unknown.
    """
    by_request = {
        request.name: mean([step.drift for step in request.steps])
        for request in comparison.counted.values()
    }
    floor = comparison.floor if comparison.has_floor else None
    drifts = baseline_rules.CandidateDrift(
        comparison.precision, bits, floor, comparison.drift, by_request
    )
    return apply(baseline_rules.OBJECTIONS, drifts)


def judge_again(data: Mapping[str, Any], limits: Mapping[str, Any]) -> list[Finding]:
    """Apply the rules that read only ratios to each stage of a stored verdict's data.

    `limits` may replace the "margin", and the outlier ratio as "far_out". Raise DamagedStatistics
    if a stage has no ratios, or damaged ones.
    """
    stages = _stored_ratios(data)
    findings = []
    for name, stored in stages.items():
        margin = limits.get("margin", stored.margin)
        outlier = limits.get("far_out", stored.outlier)
        for finding in apply(RATIO_RULES, replace(stored, margin=margin, outlier=outlier)):
            findings.append(replace(finding, part=name if len(stages) > 1 else ""))
    return findings


def _stored_ratios(data: Mapping[str, Any]) -> dict[str, Ratios]:
    """Parse each stage's ratios from a verdict's data, by name, or raise DamagedStatistics."""
    record = DriftStages.find(data)
    if record is None or not record.stages:
        ratios = parse(DriftRatios, data.get("ratios"), "ratios")
        margin, floor = (parse(float, data.get(key), key) for key in ("margin", "floor"))
        return {"": Ratios.from_record(ratios, margin, floor)}
    stages = {}
    for name, stage in record.stages.items():
        if stage.ratios is None or stage.margin is None or stage.floor is None:
            raise DamagedStatistics(f"the stage {name} has no drift ratios")
        stages[name] = Ratios.from_record(stage.ratios, stage.margin, stage.floor)
    return stages
