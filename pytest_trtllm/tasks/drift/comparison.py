"""One stage of a drift check as the rules see it, and the statistical tests of its drift's size."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property

from ...core.precision import Precision
from ...core.statistics.drift import DriftRatios, Spread
from ...gates import outliers
from ...gates.distance import EPSILON
from ...gates.intervals import confidence_half_width, proportion_lower_bound, t_critical_value
from .direction import Direction
from .steps import PHASES, ComparedRequest, Step, mean

# A margin is how many times the noise floor a healthy engine may drift, by dtype. These apply where
# only the size of the drift is judged: in workloads without probes, in beams, and by tokens alone.
# In float32 the floor is nil, so the margin is in effect one EPSILON of drift.
MARGINS_WITHOUT_DIRECTION = {"float32": 2.0, "float16": 1.25, "bfloat16": 1.5}
# These apply where the direction is tested too, as it normally is in `drift`, `long` and `lora`.
# They also apply to a workload's control, which takes the same plain path through the engine.
MARGINS_WITH_DIRECTION = MARGINS_WITHOUT_DIRECTION | {"bfloat16": 1.25}
# Where the engine's own noise is known, the margin is at most this many times that. A run that adds
# rounding of its own, as large as all that the plainest path has, drifts 1.41 times as far.
OWN_NOISE_MARGIN = 1.5
# That never makes it lower than this. Against the engine's own prefill it is the higher value: a
# decode that is identical to its prefill at first, and then rounds afresh, is 0.71 floors from it.
_LEAST_MARGIN, _LEAST_MARGIN_AGAINST_PREFILL = 0.4, 0.75
# An outlier is then over this many times the own noise, but never under half of the usual ratio.
_OWN_NOISE_OUTLIER = 5.0
# The name under which the late stretches of an unbroken decode are tested, as a phase is.
LATE = "late"
# A request's ratio is shrunk towards 1 by this many healthy steps, so that a short request is no
# outlier by luck.
PRIOR_STEPS = 4
# The tests that share a stage's alpha: one for each phase's mean, and one for the count. An
# unbroken decode has no prefill, and tests its late stretches instead. A pooled spread adds one.
_TESTS = len(PHASES) + 1
# The share of a healthy engine's requests that may lie above the margin: against a floor that is
# the worst of several runs, and against any other, which is as likely to be lucky as the engine.
_ALLOWED_SHARE_OVER_ENVELOPE = 0.2
_ALLOWED_SHARE = 0.5
# Keeps an infinitely wide confidence interval from overflowing the limit.
_LARGEST_LOG_WIDTH = 9.0


@dataclass(frozen=True, kw_only=True)
class Ratios(DriftRatios):
    """A stage's ratios of drift to noise floor, with the statistical tests on them.

    A result stores these few numbers, and can so be judged again. `margin` is how many times the
    noise floor a healthy engine may drift, and `floor` is the stage's mean noise floor.
    """

    margin: float
    floor: float

    @classmethod
    def from_record(cls, record: DriftRatios, margin: float, floor: float) -> Ratios:
        """Combine the ratios that a result stores with the margin and floor stored beside them."""
        return cls(**vars(record), margin=margin, floor=floor)

    def to_record(self) -> DriftRatios:
        """Return the ratios as a result stores them, without the margin and the floor."""
        names = [stored.name for stored in fields(DriftRatios)]
        return DriftRatios(**{name: getattr(self, name) for name in names})

    @property
    def typical(self) -> float:
        """The geometric mean over the requests of drift divided by noise floor."""
        return math.exp(mean(self.whole))

    @property
    def limit(self) -> float:
        """The geometric mean ratio at which this stage would fail, if all its ratios grew alike."""
        tested = [self._lower_bound(phase) for phase in self.phases]
        failing_count = self._failing_count()
        if failing_count <= len(self.whole):
            tested.append(sorted(self.stepwise)[-failing_count])
        log_width = min(mean(self.whole) - max(tested), _LARGEST_LOG_WIDTH)
        return min(self.margin * math.exp(log_width), self.outlier)

    @property
    def failing_outlier(self) -> float:
        """The ratio that the outlier rule tests: that of the worst requests, or the mean."""
        return max(self.furthest, self.typical)

    def table_cells(self, subject: str, measured: float, limit: float) -> tuple[str, str]:
        """Return a ratio and its limit as the verdict table prints them: "drift 1.02x floor"."""
        return f"{subject} {measured:.2f}x {self.yardstick}", f"{limit:.2f}x"

    def phases_over_margin(self) -> list[str]:
        """Return the phases in which the geometric mean ratio is significantly above the margin."""
        return [phase for phase in self.phases if self._lower_bound(phase) > math.log(self.margin)]

    def requests_over_margin(self) -> int:
        """Return how many requests are above the margin if significantly too many are, else 0."""
        count = sum(log_ratio > math.log(self.margin) for log_ratio in self.stepwise)
        return count if count >= self._failing_count() else 0

    @property
    def _alpha_per_test(self) -> float:
        """The false-alarm probability of each of the tests that share the stage's."""
        return self.alpha / (_TESTS + 1 if self.spread else _TESTS)

    def _lower_bound(self, phase: str) -> float:
        """Return the lower confidence bound of the mean of a phase's log ratios, by Student's t.

        A pooled spread never widens it, as that may include another stage's fault.
        """
        log_ratios = self.phases[phase]
        width = confidence_half_width(log_ratios, self._alpha_per_test)
        if self.spread and phase == "decode":
            t = t_critical_value(self.spread.freedom, self._alpha_per_test)
            width = min(width, t * self.spread.deviation / math.sqrt(len(log_ratios)))
        return mean(log_ratios) - width

    def _failing_count(self) -> int:
        """Return the fewest requests above the margin that are significantly too many.

        If no count would be significant, return one more than the number of requests.
        """
        total = len(self.whole)
        for count in range(math.ceil(total * self.allowed_share), total + 1):
            if proportion_lower_bound(count, total, self._alpha_per_test) > self.allowed_share:
                return count
        return total + 1


@dataclass(frozen=True)
class StoredGaps:
    """What a reference or baseline lacks that recording or accepting it again would add.

    `signatures` and `baseline_residuals` are what the test of the drift's direction needs.
    `near_ties` are those of a mixture's routers. `original` is the logprobs of the model that an
    export was made from.
    """

    signatures: bool = False
    baseline_residuals: bool = False
    near_ties: bool = False
    original: bool = False


@dataclass(frozen=True)
class OwnNoise:
    """How far the engine drifts on its plainest path, in floors. `source` names that path."""

    level: float
    source: str


@dataclass(frozen=True)
class StageComparison:
    """One stage's steps beside their noise floors: all that the drift rules look at.

    Attributes:
        evidence_level: What is compared at each step: "top-k", "chosen" or "tokens".
        alpha: The false-alarm probability that the tests of the drift's size share.
        has_floor: Whether the reference has a noise floor for the engine's dtype.
        has_baseline: Whether the steps' floors are an accepted baseline's drift.
        against_own_prefill: Whether the engine's own prefill stands in for the oracle. The floors
            are then estimates, which no baseline replaces step by step.
        envelope: Whether the floors are the worst of several healthy runs of the same steps.
        is_control: Whether the stage is the engine's plainest path, by which others are judged.
        texts: The text of token ids, for messages.
        has_logged_prompts: Whether the prompts come from a request log, so that no output may be
            quoted in the results.
        crossings_needed: How many decodes must cross a KV cache block for a pass.
        block_size_known: Whether the engine's KV cache block size is known, and not assumed.
        is_moe: Whether the model is a mixture of experts whose routing flips are not recorded.
        direction: The fits to the fault signatures, or None if the direction is not tested.
        original_alpha: The false-alarm probability of the test for an export's original weights,
            or zero if the steps have no `original_drift`.
        gaps: What the stored files lack.
        own_noise: The engine's own noise, or None if no other run of it shows that.
        late_stretches: The late stretches of unbroken decodes, which are tested apart.
        spread: How much the requests' decode ratios scatter, if other stages help to estimate it.
    """

    requests: Sequence[ComparedRequest]
    precision: Precision
    evidence_level: str
    alpha: float
    has_floor: bool = True
    has_baseline: bool = False
    against_own_prefill: bool = False
    envelope: bool = False
    is_control: bool = False
    texts: Mapping[int, str] = field(default_factory=dict)
    has_logged_prompts: bool = False
    crossings_needed: int = 0
    block_size_known: bool = True
    is_moe: bool = False
    direction: Direction | None = None
    original_alpha: float = 0.0
    gaps: StoredGaps = StoredGaps()
    own_noise: OwnNoise | None = None
    late_stretches: Sequence[Sequence[Step]] = ()
    spread: Spread | None = None

    @property
    def usual_margin(self) -> float:
        """How many times the noise floor any healthy engine may drift in this stage."""
        if self.direction or (self.is_control and self.has_steady_floors):
            return MARGINS_WITH_DIRECTION[self.precision.lowest]
        return MARGINS_WITHOUT_DIRECTION[self.precision.lowest]

    @property
    def has_steady_floors(self) -> bool:
        """Whether the floors are the worst of several healthy runs, and are of logprobs."""
        return self.envelope and self.evidence_level != "tokens"

    @property
    def margin(self) -> float:
        """How many times the noise floor this engine may drift, given its own noise."""
        # In float32 a ratio measures the constant EPSILON, and not the engine's rounding.
        if self.own_noise is None or self.precision.lowest == "float32":
            return self.usual_margin
        least = _LEAST_MARGIN_AGAINST_PREFILL if self.against_own_prefill else _LEAST_MARGIN
        return min(max(OWN_NOISE_MARGIN * self.own_noise.level, least), self.usual_margin)

    @property
    def outlier_limit(self) -> float:
        """The ratio of drift to noise floor above which a request is an outlier."""
        # A routing flip is as large in a quiet engine as in any other.
        if self.margin == self.usual_margin or self.own_noise is None or self.is_moe:
            return outliers.OUTLIER
        lowered = max(_OWN_NOISE_OUTLIER * self.own_noise.level, outliers.OUTLIER / 2)
        return min(lowered, outliers.OUTLIER)

    @cached_property
    def counted(self) -> dict[int, ComparedRequest]:
        """The requests by index, cut to the steps that count as evidence, if they have any."""
        counted = {}
        for index, request in enumerate(self.requests):
            if steps := [step for step in request.steps if step.counts]:
                counted[index] = replace(request, steps=steps)
        return counted

    @cached_property
    def steps(self) -> list[Step]:
        """The steps of all requests that count as evidence."""
        return [step for request in self.counted.values() for step in request.steps]

    @cached_property
    def drift(self) -> float:
        """The mean drift over the steps that count as evidence."""
        return mean([step.drift for step in self.steps])

    @cached_property
    def floor(self) -> float:
        """The mean noise floor, or baseline's drift, over the steps that count as evidence."""
        return mean([step.floor for step in self.steps])

    @cached_property
    def noise(self) -> float:
        """The steps' mean of the larger of `floor` and the noise floor by top-k logprobs."""
        return mean([step.noise for step in self.steps])

    @cached_property
    def outlier_ratios(self) -> dict[int, float]:
        """Each request's ratio of drift to noise floor for the outlier test, highest first.

        It is the worst of the whole request and each of its unbroken decodes. A bad row of the
        batch diverges at once and is re-anchored in another row, where the healthy rest of the
        request would hide it.
        """
        ratios = {
            index: max(map(self._shrunk_ratio, (request.steps, *request.unbroken_decodes())))
            for index, request in self.counted.items()
        }
        return dict(sorted(ratios.items(), key=lambda pair: -pair[1]))

    @property
    def outliers(self) -> list[int]:
        """The indices of the requests that drift beyond `outlier_limit`, the worst first."""
        return [index for index, ratio in self.outlier_ratios.items() if ratio > self.outlier_limit]

    @cached_property
    def ratios(self) -> Ratios:
        """The requests' ratios of drift to noise floor, which the statistical tests work on."""
        steps_by_request = [request.steps for request in self.counted.values()]
        by_phase = {phase: list(self.log_ratios(phase).values()) for phase in PHASES}
        phases = {phase: log_ratios for phase, log_ratios in by_phase.items() if log_ratios}
        if self.late_stretches:
            phases[LATE] = [self._log_ratio(steps) for steps in self.late_stretches]
        allowed_share = _ALLOWED_SHARE_OVER_ENVELOPE if self.has_steady_floors else _ALLOWED_SHARE
        return Ratios(
            whole=[self._log_ratio(steps) for steps in steps_by_request],
            phases=phases,
            stepwise=[self._stepwise_log_ratio(steps) for steps in steps_by_request],
            furthest=outliers.failing_ratio(self.outlier_ratios.values(), self.is_moe),
            alpha=self.alpha,
            worst=max(self.outlier_ratios.values(), default=1.0),
            outlier=self.outlier_limit,
            yardstick="baseline" if self.has_baseline else "floor",
            allowed_share=allowed_share,
            spread=self.spread,
            margin=self.margin,
            floor=self.floor,
        )

    def log_ratios(self, phase: str) -> dict[int, float]:
        """Return the log ratio of each request's steps in a phase, by index, if it has any."""
        return {
            index: self._log_ratio(steps)
            for index, request in self.counted.items()
            if (steps := [step for step in request.steps if step.phase == phase])
        }

    def _log_ratio(self, steps: Sequence[Step]) -> float:
        """Return the logarithm of the steps' mean drift divided by their mean noise floor."""
        drift = mean([step.drift for step in steps])
        floor = mean([step.floor for step in steps])
        if self.evidence_level == "tokens":
            # Tokens differ rarely, so one request's own floor is mostly luck.
            floor = max(floor, self.floor)
        return round(math.log((drift + self._drift_offset) / (floor + EPSILON)), 5)

    def _stepwise_log_ratio(self, steps: Sequence[Step]) -> float:
        """Return the mean over the steps of the logarithm of drift divided by noise floor."""
        ratios = [(step.drift + self._drift_offset) / (step.floor + EPSILON) for step in steps]
        return round(mean([math.log(ratio) for ratio in ratios]), 5)

    @cached_property
    def _drift_offset(self) -> float:
        """What a ratio adds to the drift, as it adds EPSILON to the noise floor.

        A near-certain step has neither, so its ratio is that of the two offsets. It shrinks with
        the margin, or such steps would lie above a margin that is under 1.
        """
        return EPSILON * self.margin / self.usual_margin

    def _shrunk_ratio(self, steps: Sequence[Step]) -> float:
        """Return the steps' drift divided by their noise floor, shrunk towards 1 if they are few.

        Drift above the floor that a routing flip would explain is not counted.
        """
        if self.evidence_level == "tokens":
            mean_floor, floor = self.noise, sum(step.noise for step in steps)
        else:
            mean_floor, floor = self.floor, sum(step.floor for step in steps)
        prior = PRIOR_STEPS * mean_floor + EPSILON * (PRIOR_STEPS + len(steps))
        drift = sum(
            max(step.drift - step.routing_allowance, min(step.drift, step.floor)) for step in steps
        )
        return (drift + prior) / (floor + prior)
