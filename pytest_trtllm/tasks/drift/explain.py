"""Where a stage went wrong, and what that points to. No verdict's status rests on these hints."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

from ...core.credentials import contains_token
from ...core.statistics.drift import (
    DriftDiagnosis,
    DriftStats,
    PositionDrift,
    RequestDrift,
    RequestTokens,
    StepLocation,
    TokenDrift,
)
from ...core.verdict import Finding
from ...gates.distance import token_probability
from .comparison import StageComparison
from .steps import PHASES, ComparedRequest, MeasuredStep, Step, grouped, mean, ratio

# How many requests a failing verdict keeps token by token. A passing one keeps one.
_REQUESTS_SHOWN_ON_FAILURE = 4
# An output loops if a smaller share than this of its pairs of neighbouring tokens are distinct.
_LEAST_DISTINCT_PAIRS = 0.7
_EVIDENCE_NAMES = {"top-k": "the top 5 logprobs", "chosen": "one logprob", "tokens": "token ids"}
# Some steps are only called healthy beside others if they are this many, and with this contrast.
_MINIMUM_HEALTHY_STEPS = 12
_CONTRAST = 1.8
# Rounding itself grows with the position, so a sudden onset must stand out more.
_ONSET_CONTRAST = 3.0
# A failure is put down to batch rows if at most one request in this many is an outlier.
_REQUESTS_PER_BAD_ROW = 8

# A pattern has the form "where: likely causes".
EVERYWHERE = "everywhere: the weights, quantisation, sharding or a kernel of every step"
SAMPLER = "the tokens alone, as the probabilities are right: the sampler, or a penalty left on"
MODEL_OR_SAMPLER = "in the probabilities too: the weights or a kernel, and only then the sampler"
_CAUSES_BY_PHASE = {
    "decode": "the KV cache, positions, CUDA graphs or a decode kernel",
    "prefill": "chunked prefill or a context kernel",
}


def finding_at_step(
    comparison: StageComparison, index: int, step: Step, summary: str, pattern: str | None = None
) -> Finding:
    """Return a finding whose details quote one step of request `index`, with its tokens."""
    actual = _describe_token(comparison, step, step.token)
    if step.token == step.expected_token and step.actual:
        tokens = f"the engine chose the expected token {actual}"
        most_moved = most_moved_token(step)
        if most_moved != step.token:
            tokens += f", and is furthest off on {_describe_token(comparison, step, most_moved)}"
    else:
        tokens = f"expected {_describe_token(comparison, step, step.expected_token)}, got {actual}"
    where = f"at {comparison.requests[index].name}, position {step.position}, {step.phase}:"
    location = StepLocation(request=index, position=step.position, phase=step.phase)
    diagnosis = DriftDiagnosis(worst=location, pattern=pattern)
    return Finding(summary, (where, f"  {tokens}"), data=diagnosis.to_data())


def _describe_token(comparison: StageComparison, step: Step, token: int) -> str:
    """Return a token's text with its probability at this step, by the engine and by the oracle."""
    probabilities = []
    for lead, logprobs in (("", step.actual), ("should be ", step.expected)):
        if logprobs:
            bound = "" if token in logprobs else "<= "
            probabilities.append(f"{lead}{bound}{token_probability(logprobs, token):.3f}")
    return f"{comparison.texts.get(token, token)!r} (probability {', '.join(probabilities)})"


def most_moved_token(step: MeasuredStep) -> int:
    """Return the one of the oracle's top tokens whose probability the engine changed most.

    If either side has no logprobs, return the engine's token.
    """
    if not step.expected or not step.actual:
        return step.token

    def change(token: int) -> float:
        """Return the absolute difference between the two sides' probabilities of a token."""
        expected = token_probability(step.expected, token)
        return abs(expected - token_probability(step.actual, token, expected))

    return max(step.expected, key=change)


def worst_step(
    comparison: StageComparison, index: int, phases: Sequence[str] = PHASES
) -> Step | None:
    """Return the request's step, in these phases, that is furthest above its floor, or None."""
    steps = (step for step in comparison.counted[index].steps if step.phase in phases)
    return max(steps, key=lambda step: step.drift - step.floor, default=None)


def worst_step_note(comparison: StageComparison) -> Finding:
    """Return a note that quotes the worst step of the worst request, and counts the outliers.

    If only some phases are above the margin, the step is from one of those.
    """
    over_margin = comparison.ratios.phases_over_margin()
    phases = [phase for phase in PHASES if phase in over_margin] or PHASES
    summary = ""
    if comparison.outliers:
        summary = f"{len(comparison.outliers)} of {len(comparison.counted)} requests stand out"
    steps = ((index, worst_step(comparison, index, phases)) for index in comparison.outlier_ratios)
    return next(finding_at_step(comparison, index, step, summary) for index, step in steps if step)


def statistics_note(comparison: StageComparison, failed: bool) -> Finding:
    """Return a note that sums up a stage's drift, with its `DriftStats` as data for the results.

    If the stage `failed`, more of its worst requests are kept token by token.
    """
    ratios, requests = comparison.ratios, list(comparison.counted.values())
    by_position = sorted(grouped((step.position, step) for step in comparison.steps).items())
    shown = _requests_to_show(comparison)[: _REQUESTS_SHOWN_ON_FAILURE if failed else 1]
    stats = DriftStats(
        margin=ratios.margin,
        floor=ratios.floor,
        ratios=ratios.to_record(),
        evidence=comparison.evidence_level,
        drift=comparison.drift,
        steps=len(comparison.steps),
        phases={phase: math.exp(mean(logs)) for phase, logs in ratios.phases.items()},
        requests=[_mean_drift(request.steps) for request in requests],
        positions=[PositionDrift(position, *_mean_drift(steps)) for position, steps in by_position],
        texts=[_request_tokens(comparison, comparison.counted[index]) for index in shown],
        outlier_ratios=_outlier_ratios(comparison),
    )
    by_phase = ", ".join(f"{phase} {value:.2f}x" for phase, value in stats.phases.items())
    summary = (
        f"{by_phase} the {ratios.yardstick}; mean drift {stats.drift:.2g}, {ratios.yardstick} "
        f"{stats.floor:.2g}, over {stats.steps} compared steps of {len(requests)} requests, by "
        f"{_EVIDENCE_NAMES[stats.evidence]}"
    )
    return Finding(
        summary,
        measured=ratios.typical,
        limit=ratios.limit,
        data=stats.to_data(),
        shown=ratios.table_cells("drift", ratios.typical, ratios.limit),
    )


def _outlier_ratios(comparison: StageComparison) -> list[float] | None:
    """Return the outlier rule's ratio of each request in order, or None if none is an outlier."""
    if not comparison.outliers:
        return None
    indices = range(len(comparison.requests))
    return [round(comparison.outlier_ratios.get(index, 0.0), 2) for index in indices]


def _requests_to_show(comparison: StageComparison) -> list[int]:
    """Return the requests' indices, by how far each drifts, without those whose output loops.

    A small model's greedy output often repeats itself, which looks like the engine's fault and is
    not. An outlier may be the very evidence, so it is kept. If all loop, the worst is returned.
    """

    def is_distraction(index: int) -> bool:
        """Return whether the oracle's own output for this request loops, and it is no outlier."""
        is_outlier = comparison.outlier_ratios[index] > comparison.outlier_limit
        return _loops(comparison.counted[index]) and not is_outlier

    worst_first = list(comparison.outlier_ratios)
    return [index for index in worst_first if not is_distraction(index)] or worst_first[:1]


def _loops(request: ComparedRequest) -> bool:
    """Return whether the oracle's own output for a request repeats itself."""
    pairs = list(pairwise(step.expected_token for step in request.steps))
    return len(set(pairs)) < _LEAST_DISTINCT_PAIRS * len(pairs)


def _mean_drift(steps: Sequence[Step]) -> RequestDrift:
    """Return the steps' mean drift and mean noise floor, rounded to millionths."""
    drift = mean([step.drift for step in steps])
    floor = mean([step.floor for step in steps])
    return RequestDrift(round(drift, 6), round(floor, 6))


def _request_tokens(comparison: StageComparison, request: ComparedRequest) -> RequestTokens:
    """Return a request's steps with their tokens as text, for the report.

    If the output may repeat a logged prompt or spells an API token, the tokens are replaced by
    marks that show only whether the two sides agree.
    """
    steps = [
        TokenDrift(
            step.position,
            step.phase,
            comparison.texts.get(step.expected_token, str(step.expected_token)),
            comparison.texts.get(step.token, str(step.token)),
            *_mean_drift([step]),
        )
        for step in request.steps
    ]
    expected_text = "".join(step.expected for step in steps)
    actual_text = "".join(step.actual for step in steps)
    if (
        comparison.has_logged_prompts
        or contains_token(expected_text)
        or contains_token(actual_text)
    ):
        steps = [
            step._replace(expected=".", actual="." if step.expected == step.actual else "x")
            for step in steps
        ]
    return RequestTokens(name=request.name, loops=_loops(request) or None, steps=steps)


def failure_pattern(comparison: StageComparison) -> str:
    """Return where a stage's excess drift shows and its likely causes, as "where: causes"."""
    requests, margin = list(comparison.counted.values()), comparison.ratios.margin
    return (
        _group_pattern(requests, margin)
        or _batch_row_pattern(comparison)
        or _position_pattern(requests, margin)
        or EVERYWHERE
    )


def _stands_out(suspects: Sequence[Step], others: Sequence[Step], margin: float) -> bool:
    """Return whether the suspect steps are clearly over the margin while enough others are not."""
    if not suspects or len(others) < _MINIMUM_HEALTHY_STEPS:
        return False
    suspect_ratio, other_ratio = ratio(suspects), ratio(others)
    return other_ratio <= margin < suspect_ratio and suspect_ratio >= _CONTRAST * other_ratio


def _group_pattern(requests: Sequence[ComparedRequest], margin: float) -> str | None:
    """Return a pattern that names the adapters whose requests alone drift, or None."""
    groups = grouped((request.group, step) for request in requests for step in request.steps)
    failing = [name for name, steps in groups.items() if ratio(steps) > margin]
    suspects = [step for name in failing for step in groups[name]]
    others = [step for name in groups if name not in failing for step in groups[name]]
    if not _stands_out(suspects, others, margin):
        return None
    return f"{' and '.join(failing)} only: how adapters are loaded, scaled or given to requests"


def _batch_row_pattern(comparison: StageComparison) -> str | None:
    """Return a pattern that blames batch rows if only a few outliers drift, or else None."""
    outliers, requests = comparison.outliers, comparison.counted
    if not 0 < len(outliers) <= max(1, len(requests) // _REQUESTS_PER_BAD_ROW):
        return None
    others = [step for index in requests if index not in outliers for step in requests[index].steps]
    if not others or ratio(others) > comparison.ratios.margin:
        return None
    rows = "one batch row" if len(outliers) == 1 else f"{len(outliers)} batch rows"
    return f"{rows} only: batching, padding, or what sets {requests[outliers[0]].name} apart"


def _position_pattern(requests: Sequence[ComparedRequest], margin: float) -> str | None:
    """Return a pattern for drift in only one phase, or only from some position on, or else None."""
    steps_by_unit = {
        "position": [
            (request.offset + step.position, step) for request in requests for step in request.steps
        ],
        "output token": [(step.position, step) for request in requests for step in request.steps],
    }
    onsets = [(_onset(steps, margin), unit) for unit, steps in steps_by_unit.items()]
    (_, start), unit = max(onsets)
    since = f"from {unit} {start} on"
    later = [step for place, step in steps_by_unit[unit] if place >= start]
    for phase, causes in _CAUSES_BY_PHASE.items():
        suspects = [step for step in later if step.phase == phase]
        others = [step for step in later if step.phase != phase]
        if _stands_out(suspects, others, margin):
            return f"{phase} only, {since}: {causes}" if start else f"{phase} only: {causes}"
    if not start:
        return None
    return f"{since}: a limit there, such as a cache block, a window or RoPE's range"


def _onset(placed_steps: Sequence[tuple[int, Step]], margin: float) -> tuple[float, int]:
    """Find the change point from which these (position, step) pairs suddenly drift.

    Return its score, which is higher for a clearer change, and its position; or zeros if none.
    """
    placed_steps = sorted(placed_steps, key=lambda pair: pair[0])
    places = [place for place, _ in placed_steps]
    steps = [step for _, step in placed_steps]
    log_ratios = [step.log_ratio for step in steps]
    centre, total = mean(log_ratios), len(steps)
    running_sums = list(accumulate(log_ratio - centre for log_ratio in log_ratios))
    scores = [
        (-running_sums[cut - 1] / math.sqrt(cut * (total - cut)), cut)
        for cut in range(1, total)
        if places[cut - 1] < places[cut]
    ]
    score, cut = max(scores, default=(0.0, 0))
    # Without healthy decode steps before it, the onset is only the end of the prefill.
    before = [step for step in steps[:cut] if step.phase == "decode"]
    after = steps[cut:]
    if _stands_out(after, before, margin) and ratio(after) >= _ONSET_CONTRAST * ratio(before):
        return score, places[cut]
    return 0.0, 0
