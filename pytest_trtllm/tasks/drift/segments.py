"""Judging transcripts by their timed segments, where a server gives no logprobs by token.

Such a server reports one logprob for each segment, the sum over its tokens. Where those tokens are
the oracle's, the sum is compared with the oracle's. The server leaves out a segment that the model
did not close with a timestamp, so an output that ends early is judged here too.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from ...core.llm import SEGMENTS, EngineInfo
from ...core.verdict import PASSED, REGRESSION, Finding
from ...gates.intervals import confidence_half_width, proportion_lower_bound
from ...gates.rules import Rule, apply, note, of_kind
from .check import DriftCheck
from .oracle_paths import OraclePath
from .steps import DriftRun, MeasuredRequest

# The fact of a baseline that has each request's errors, by the position of each segment's end.
FACT = "segment errors"
# How many noise floors the typical error may reach, and how many any single one may.
MARGIN, OUTLIER = 1.5, 12.0
# The share of the check's false-alarm probability that these rules get.
_ALPHA_SHARE = 0.5
# In nats. No segment's noise floor is lower, which covers float32 kernels.
_LEAST_FLOOR = 1e-3
# Rounding can swap two tokens whose logprobs are within this many times that step's noise floor.
_NEAR_TIE = 30.0
# The share of a healthy engine's transcripts that a near-tie may leave without a last timestamp.
_ALLOWED_LOST = 0.1


@dataclass(frozen=True)
class ComparedTranscript:
    """How one request's segments compare with the oracle's.

    `ratios` has each compared segment's error divided by its noise floor. `is_lost` says that the
    output ends where the oracle goes on to close a segment, and `has_near_tie` that rounding could
    explain that.
    """

    name: str
    ratios: Sequence[float]
    is_lost: bool
    has_near_tie: bool


@dataclass(frozen=True)
class Transcripts:
    """All of a check's transcripts. `alpha` is the false-alarm probability of each test on them."""

    requests: Sequence[ComparedTranscript]
    alpha: float
    yardstick: str

    def finding(self, subject: str, ratio: float, limit: float) -> Finding:
        """Return a finding that gives an error as a multiple of its noise floor, with its limit."""
        return Finding(
            f"{subject} {ratio:.2f}x as far off as the {self.yardstick}; the limit is {limit:.2f}x",
            measured=ratio,
            limit=limit,
            shown=(f"segments {ratio:.2f}x {self.yardstick}", f"{limit:.2f}x"),
        )


def _typical_error(transcripts: Transcripts) -> Finding | None:
    """State the typical ratio of error to floor and its limit, if any segment was compared.

    An error can be nil by chance, so 1 is added to each request's ratio before its logarithm.
    """
    ratios = [request.ratios for request in transcripts.requests if request.ratios]
    if not ratios:
        return None
    subject = f"the logprobs of {sum(map(len, ratios))} segments are"
    log_ratios = [math.log1p(fmean(of_request)) for of_request in ratios]
    if not all(map(math.isfinite, log_ratios)):
        return transcripts.finding(subject, math.inf, MARGIN)
    width = confidence_half_width(log_ratios, transcripts.alpha)
    limit = math.expm1(min(math.log1p(MARGIN) + width, math.log1p(OUTLIER)))
    return transcripts.finding(subject, math.expm1(fmean(log_ratios)), limit)


def _over_margin(transcripts: Transcripts) -> Finding | None:
    """Report a typical error that is significantly above the margin."""
    finding = _typical_error(transcripts)
    return finding if finding and (finding.measured or 0.0) > (finding.limit or 0.0) else None


def _outlier(transcripts: Transcripts) -> Finding | None:
    """Report the segment with the largest error, if that is far above its noise floor."""
    worst = max(transcripts.requests, key=lambda request: max(request.ratios, default=0.0))
    ratio = max(worst.ratios, default=0.0)
    if ratio <= OUTLIER:
        return None
    return transcripts.finding(f"a segment's logprob in {worst.name} is", ratio, OUTLIER)


def _lost(transcripts: Transcripts) -> str | None:
    """Report a transcript that ends early for no reason, or significantly too many that do."""
    count = len(transcripts.requests)
    lost = [request for request in transcripts.requests if request.is_lost]
    unexplained = [request for request in lost if not request.has_near_tie]
    share = proportion_lower_bound(len(lost), count, transcripts.alpha)
    if not unexplained and share <= _ALLOWED_LOST:
        return None
    return (
        f"{len(lost)} of {count} transcripts end where the model's goes on, such as that of "
        f"{(unexplained or lost)[0].name}"
    )


RULES: tuple[Rule[Transcripts], ...] = (
    Rule("lost-segment", REGRESSION, _lost, "A transcript lacks a segment of the oracle's", True),
    Rule(
        "segments-over-margin", REGRESSION, _over_margin, f"Errors are over {MARGIN} floors", True
    ),
    Rule("segment-outlier", REGRESSION, _outlier, f"An error is over {OUTLIER:g} floors", True),
    Rule("segments-within-limit", PASSED, _typical_error, "No rule above found anything"),
)


def reserved_alpha(info: EngineInfo, alpha: float) -> float:
    """Return the part of a check's false-alarm probability that is set aside for these rules."""
    return _ALPHA_SHARE * alpha if SEGMENTS in info.features else 0.0


def with_segment_findings(
    check: DriftCheck, run: DriftRun, findings: list[Finding]
) -> list[Finding]:
    """Return a drift check's findings on its tokens, with those on its segments if it has any.

    In a pass the segments' figure comes first, as it says far more than that of the tokens.
    """
    if SEGMENTS not in check.info.features or check.dtype not in check.reference.floor_dtypes:
        return findings
    [stage] = check.stages
    baseline = check.inputs.baseline
    accepted = baseline.facts.get(FACT) if baseline else None
    transcripts = []
    for index, request in enumerate(run.stages[stage.name]):
        path = check.reference.paths[index]
        noise = _logprob_floors(path, check.dtype)
        floors = {
            str(segment.stop): max(math.hypot(*noise[segment.start : segment.stop]), _LEAST_FLOOR)
            for segment in request.segments
        }
        if accepted:
            # Only the baseline says what a quantised engine's error may be.
            floors = {end: max(floors.get(end, 0), error) for end, error in accepted[index].items()}
        ratios = [error / floors[end] for end, error in errors_of(request).items() if end in floors]
        unseen = _unseen_segment(request, path, check.info.end_ids)
        has_near_tie = any(
            _lead(path, position) < _NEAR_TIE * max(noise[position], fmean(noise))
            for position in unseen
        )
        name, _ = check.task.labels(stage, index)
        transcripts.append(ComparedTranscript(name, ratios, bool(unseen), has_near_tie))
    alpha = reserved_alpha(check.info, check.inputs.alpha) / 2
    own_findings = apply(
        RULES, Transcripts(transcripts, alpha, "baseline" if accepted else "floor")
    )
    if not own_findings:
        return [
            *findings,
            note("no segment was closed within max_new_tokens, so only tokens count"),
        ]
    return [*of_kind(own_findings, PASSED), *findings, *of_kind(own_findings, REGRESSION)]


def errors_of(request: MeasuredRequest) -> dict[str, float]:
    """Return the error in nats of each segment on the oracle's path, by the position of its end.

    The positions are text, as a baseline stores them in JSON.
    """
    errors = {}
    for segment in request.segments:
        steps = request.steps[segment.start : segment.stop]
        # The closing timestamp often has near rivals. The oracle's logprobs of those are known too.
        if segment.stop <= len(request.steps) and steps[-1].token in steps[-1].expected:
            expected = sum(step.expected[step.token] for step in steps)
            errors[str(segment.stop)] = abs(segment.logprob - expected)
    return errors


def _logprob_floors(path: OraclePath, dtype: str) -> list[float]:
    """Return the noise floor of each step in nats, from that of its token's probability."""
    steps = zip(path.floor(dtype, "chosen"), path.expected, path.tokens, strict=True)
    return [(floor or 0.0) / math.exp(logprobs[token]) for floor, logprobs, token in steps]


def _unseen_segment(request: MeasuredRequest, path: OraclePath, end_ids: Sequence[int]) -> range:
    """Return the positions of the oracle's next closed segment, if the output ends just before it.

    The range is empty if the engine left the path, or the path closes no further segment.
    """
    start = len(request.steps)
    if any(step.token != step.expected_token for step in request.steps[-1:]):
        return range(0)
    # Timestamps have the highest ids, and the prompt ends with the first of them.
    first_timestamp = path.prompt[-1]
    for position in range(start + 1, len(path.tokens) - 1):
        before, token, after = path.tokens[position - 1 : position + 2]
        if before in end_ids:
            break
        is_last = after in end_ids or after >= first_timestamp
        if before < first_timestamp <= token and is_last:
            return range(start, position + 2)
    return range(0)


def _lead(path: OraclePath, position: int) -> float:
    """Return by how many nats the oracle's token at this position leads its nearest rival."""
    best, second = sorted(path.expected[position].values(), reverse=True)[:2]
    return best - second
