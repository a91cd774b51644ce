"""Turning the runs of two engines, and perhaps the oracle's, into a check's findings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

from ...core.backend_registry import is_server
from ...core.deployment import ModelShape
from ...core.statistics.parity import ParityStats, StageDistance
from ...core.verdict import CAUSE, HARD_FAILURE, INCONCLUSIVE, NOTICE, PASSED, Finding
from ...gates.intervals import confidence_half_width
from ...gates.rules import fails, note, of_kind
from . import rules
from .comparison import Comparison, Step
from .measure import EngineRun
from .rules import Stage, percent
from .twins import COPYING, PROMPTS, Twins

# The one-sided error probability of saying which engine is nearer, which changes no status.
_NEARER_ALPHA = 0.005


@dataclass(frozen=True)
class ParityRun:
    """Everything that was measured: the engine under test and then the other, on `pairs`.

    `texts` has the text of the tokens that a message may name. `oracle` is the oracle's run along
    the same paths, and `no_oracle` says why there is none although it was wanted.
    """

    pairs: Sequence[Twins]
    engines: tuple[EngineRun, EngineRun]
    texts: Mapping[int, str] = field(default_factory=dict)
    oracle: EngineRun | None = None
    no_oracle: str = ""


def stages_of(
    pairs: Sequence[Twins], runs: tuple[EngineRun, EngineRun], shape: ModelShape, alpha: float
) -> list[Stage]:
    """Return the comparison of two runs on each stage. The stages share `alpha` evenly."""
    names = (PROMPTS, COPYING)
    return [Stage(Comparison(name, pairs, runs), shape, alpha / len(names)) for name in names]


def steps_of(stages: Sequence[Stage]) -> list[Step]:
    """Return the compared steps of all the stages, in order."""
    return [step for stage in stages for step in stage.comparison.steps]


def judge(run: ParityRun, shape: ModelShape, alpha: float) -> list[Finding]:
    """Return the findings on two engines, with notes on how far apart they are and where."""
    stages = stages_of(run.pairs, run.engines, shape, alpha)
    steps = steps_of(stages)
    is_identical = bool(steps) and all(step.is_identical for step in steps)
    findings = [finding for stage in stages for finding in rules.judge(stage)]
    passes = of_kind(findings, PASSED)
    if len(passes) == len(findings):
        findings = [_pass(run, steps, passes[-1], is_identical)]
    if is_identical:
        findings += _doubts_on_identity(run)
    elif not of_kind(findings, HARD_FAILURE):
        # Invalid steps are not compared, so the rest would make the engines look alike.
        findings.append(note(*map(_stage_line, stages), _first_difference(run, steps)))
    nearer, oracle_findings = _nearer_to_oracle(run, shape, alpha)
    stats = ParityStats(
        against=run.engines[1].name,
        identical=is_identical,
        distances={stage.comparison.stage: _distance(stage.comparison) for stage in stages},
        nearer=nearer,
    )
    return [*findings, *oracle_findings, note(*map(_describe, run.engines), **stats.to_data())]


def _pass(run: ParityRun, steps: Sequence[Step], last: Finding, is_identical: bool) -> Finding:
    """Return the one finding of a check whose stages all passed. `last` is the copying stage's."""
    first, second = (engine.name for engine in run.engines)
    if is_identical:
        summary = f"{first} and {second} are identical on {len(steps):,} tokens"
        return Finding(summary, kind=PASSED, rule="identical", shown=("identical", "-"))
    drift = percent(fmean(step.drift for step in steps))
    summary = f"{first} and {second} are {drift} apart on {len(steps):,} tokens, within rounding"
    return replace(last, summary=summary, part="")


def _doubts_on_identity(run: ParityRun) -> list[Finding]:
    """Return findings on identical engines that may be one engine, reached in two ways."""
    first, second = (engine.info for engine in run.engines)
    if replace(first.precision, tf32=False) != replace(second.precision, tf32=False):
        summary = (
            f"a {first.precision} engine and a {second.precision} one cannot give identical "
            "logprobs, so both rows reach the same engine or one declares the wrong precision"
        )
        return [Finding(summary, kind=INCONCLUSIVE, rule="same-engine")]
    if first == second:
        summary = (
            "the two engines also report the same versions, device and settings; make sure that "
            "the rows do not reach the same one"
        )
        return [Finding(summary, kind=NOTICE)]
    return []


def _other_tokens(steps: Sequence[Step]) -> list[Step]:
    """Return the steps at which the engines chose different tokens."""
    return [step for step in steps if step.choices[0].token != step.choices[1].token]


def _distance(comparison: Comparison) -> StageDistance:
    """Return the statistics that a result stores of one stage."""
    return StageDistance(
        tokens=len(comparison.steps),
        other_tokens=len(_other_tokens(comparison.steps)),
        drift=comparison.drift,
        systematic=comparison.share,
    )


def _stage_line(stage: Stage) -> str:
    """Return a line that says how far apart the engines are in one stage."""
    distance = _distance(stage.comparison)
    if not distance.tokens:
        return f"{stage.comparison.stage}: no step could be compared"
    return (
        f"{stage.comparison.stage}: {percent(distance.drift)} apart, {distance.systematic:.0%} of "
        f"it systematic (limit {min(stage.limit, 1):.0%}); another token at "
        f"{distance.other_tokens} of {distance.tokens} steps"
    )


def first_difference(steps: Sequence[Step]) -> Step | None:
    """Return the first step with different tokens, or else the first with different logprobs.

    The prompts as they were given come before their twins.
    """
    in_order = sorted(steps, key=lambda step: step.twin)
    differing = _other_tokens(in_order) or [step for step in in_order if not step.is_identical]
    return differing[0] if differing else None


def _first_difference(run: ParityRun, steps: Sequence[Step]) -> str:
    """Return a line on where the engines first differ, with each one's token and its logprob."""
    step = first_difference(steps)
    if step is None:
        return ""
    choices = []
    for engine, (token, logprobs) in zip(run.engines, step.choices, strict=True):
        # The answer to a logged request may repeat its text, which no report may contain.
        text = "its token" if step.pair.source.origin else repr(run.texts.get(token, token))
        choices.append(f"{engine.name} has {text} at logprob {logprobs[token]:.6g}")
    what = "tokens" if _other_tokens([step]) else "logprobs"
    return f"their {what} first differ at {step.place}: {', and '.join(choices)}"


def _describe(engine: EngineRun) -> str:
    """Return a line with what an engine reports of itself."""
    info = engine.info
    versions = ", ".join(f"{name} {version}" for name, version in info.versions.items())
    what = f"{info.backend} on {info.device}"
    if is_server(info.backend):
        what = f"a {info.device}".removesuffix(f" at {engine.name}")
    line = f"{engine.name} is {what}, judged as {info.precision}"
    return f"{line} ({versions})" if versions else line


def _nearer_to_oracle(
    run: ParityRun, shape: ModelShape, alpha: float
) -> tuple[str | None, list[Finding]]:
    """Return the name of the engine that is nearer to the oracle, if either is, and the evidence.

    A precise engine with a small fault can drift less than a healthy one in bfloat16. So if only
    one of them fails against the oracle, the other counts as nearer.
    """
    if run.oracle is None:
        return None, [note(run.no_oracle)]
    by_engine = [stages_of(run.pairs, (run.oracle, engine), shape, alpha) for engine in run.engines]
    lines = [
        f"{engine.name} {_drift_from_oracle(stages)}"
        for engine, stages in zip(run.engines, by_engine, strict=True)
    ]
    names = [engine.name for engine in run.engines]
    failing = [any(fails(rules.judge(stage)) for stage in stages) for stages in by_engine]
    if failing.count(True) == 1:
        wrong, nearer = names[failing.index(True)], names[failing.index(False)]
        cause = f"{wrong}, which differs from the oracle beyond rounding, while {nearer} does not"
        return nearer, [Finding(cause, kind=CAUSE), note(*lines)]
    closer = _significantly_nearer(*by_engine)
    if closer is None:
        return None, [note(*lines, "neither is significantly nearer to the oracle")]
    return names[closer], [note(*lines, f"{names[closer]} is nearer to the oracle")]


def _drift_from_oracle(stages: Sequence[Stage]) -> str:
    """Return an engine's mean drift from the oracle, and its worst stage's systematic share."""
    drifts = [step.drift for step in steps_of(stages)]
    if not drifts or any(of_kind(rules.judge(stage), HARD_FAILURE) for stage in stages):
        return "could not be compared with the float32 oracle"
    worst = max(stages, key=lambda stage: stage.comparison.share - stage.limit)
    return (
        f"is {percent(fmean(drifts))} from the float32 oracle, {worst.comparison.share:.0%} of it "
        f"systematic (limit {min(worst.limit, 1):.0%})"
    )


def _significantly_nearer(first: Sequence[Stage], second: Sequence[Stage]) -> int | None:
    """Return which engine drifts less from the oracle (0 or 1), by a paired t-test over pairs.

    It is None if the difference is not statistically significant.
    """
    drifts = {(step.pair.name, step.twin, step.position): step.drift for step in steps_of(second)}
    gaps_by_pair: dict[str, list[float]] = {}
    for step in steps_of(first):
        other = drifts.get((step.pair.name, step.twin, step.position))
        if other is not None:
            gaps_by_pair.setdefault(step.pair.name, []).append(step.drift - other)
    gaps = [fmean(values) for values in gaps_by_pair.values()]
    if not gaps or abs(fmean(gaps)) <= confidence_half_width(gaps, _NEARER_ALPHA):
        return None
    return 0 if fmean(gaps) < 0 else 1
