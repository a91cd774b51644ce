"""The figures that the drift gate's rules look at."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import Any

from ...core.precision import Precision
from ...gates import outliers
from ...gates.distance import EPSILON
from ...gates.intervals import least_share, reach
from .direction import Direction
from .steps import PHASES, ComparedRequest, Step, mean

# One for each phase's mean, and one for the count.
_TESTS = len(PHASES) + 1
# In float32 the floor is nil, so the margin is in effect one EPSILON of drift.
MARGINS = {"float32": 2.0, "float16": 1.25, "bfloat16": 1.5}
# With signatures, as older references keep their verdicts.
_PROBED_MARGINS = MARGINS | {"bfloat16": 1.25}
# The share of a healthy engine's requests that may lie above the margin: against a floor that is
# the worst of several runs, and against any other, which is as likely to be lucky as the engine.
_SHARE_OF_ENVELOPE, _SHARE = 0.2, 0.5
# A request is shrunk towards the average by this many steps, so that a short one is no outlier
# by chance.
PRIOR_STEPS = 4


@dataclass(frozen=True)
class Ratios:
    """The statistical tests. A result stores these few numbers, and can so be judged again.

    The lists hold each request's logarithmic ratio to its floor. `whole` and `phases` are of its
    mean drift, and `stepwise` of its typical step, in which a few large steps do not count. By
    that, at most `allowed_share` of a healthy engine's requests are above the margin. `worst` is
    the ratio of the request that drifts most, and `furthest` is from `outliers.failing_ratio`.
    """

    whole: Sequence[float]
    phases: Mapping[str, Sequence[float]]
    stepwise: Sequence[float]
    furthest: float
    alpha: float
    allowed_share: float
    margin: float
    floor: float
    worst: float = 1.0
    outlier: float = outliers.OUTLIER
    yardstick: str = "floor"

    def stored(self) -> dict[str, Any]:
        rest = asdict(self)
        rest["strays"] = rest.pop("allowed_share")
        return {"margin": rest.pop("margin"), "floor": rest.pop("floor"), "ratios": rest}

    @classmethod
    def from_stored(cls, data: Mapping[str, Any]) -> Ratios:
        rest = dict(data["ratios"])
        share = rest.pop("strays")
        # Earlier results kept only the ratio that a quarter of the requests reached.
        rest.setdefault("worst", rest.pop("quarter", 1.0))
        return cls(**rest, allowed_share=share, margin=data["margin"], floor=data["floor"])

    @property
    def typical(self) -> float:
        return math.exp(mean(self.whole))

    def shown(self, name: str, times: float, limit: float) -> dict[str, Any]:
        """A finding's figures."""
        words = f"{name} {times:.2f}x {self.yardstick}", f"{limit:.2f}x"
        return {"measured": times, "limit": limit, "shown": words}

    def _least(self, logs: Sequence[float]) -> float:
        return mean(logs) - reach(logs, self.alpha / _TESTS)

    def phases_over_margin(self) -> list[str]:
        """Those in which the geometric mean is surely above the margin."""
        margin = math.log(self.margin)
        return [phase for phase, logs in self.phases.items() if self._least(logs) > margin]

    def requests_over_margin(self) -> int:
        """How many are above it, if that is too many."""
        above = sum(log > math.log(self.margin) for log in self.stepwise)
        return above if above >= self._too_many() else 0

    @property
    def limit(self) -> float:
        """The `typical` at which this run would fail, if all its ratios grew alike."""
        tested = [self._least(logs) for logs in self.phases.values()]
        if (count := self._too_many()) <= len(self.whole):
            tested.append(sorted(self.stepwise)[-count])
        return min(self.margin * math.exp(min(mean(self.whole) - max(tested), 9.0)), self.outlier)

    def _too_many(self) -> int:
        total, alpha, share = len(self.whole), self.alpha / _TESTS, self.allowed_share
        counts = range(math.ceil(total * share), total + 1)
        return next((n for n in counts if least_share(n, total, alpha) > share), total + 1)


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
class Comparison:
    """`texts` spells tokens for messages. `crossings` is how many a pass needs.

    With `envelope`, the steps' floors are the worst of several healthy runs of the same steps.
    With `against_own_prefill`, the engine's own prefill stands in for the oracle, and the floors
    are estimates that no baseline replaces step by step.
    `is_moe` is for a mixture of experts whose steps do not know their routers' near-ties.
    `original_alpha` is the false-alarm budget of the test for an export's original weights, or
    zero if the steps have no `original_drift`. `gaps` is what the stored files lack.
    """

    requests: Sequence[ComparedRequest]
    precision: Precision
    evidence_level: str
    alpha: float
    has_floor: bool = True
    has_baseline: bool = False
    against_own_prefill: bool = False
    envelope: bool = False
    texts: Mapping[int, str] = field(default_factory=dict)
    crossings: int = 0
    block_size_known: bool = True
    is_moe: bool = False
    direction: Direction | None = None
    original_alpha: float = 0.0
    gaps: StoredGaps = StoredGaps()

    @cached_property
    def counted(self) -> dict[int, ComparedRequest]:
        """By their index, the requests with steps that count, and with only those."""
        kept = (replace(r, steps=[step for step in r.steps if step.counts]) for r in self.requests)
        return {index: request for index, request in enumerate(kept) if request.steps}

    @cached_property
    def steps(self) -> list[Step]:
        return [step for request in self.counted.values() for step in request.steps]

    @cached_property
    def drift(self) -> float:
        return mean([step.drift for step in self.steps])

    @cached_property
    def floor(self) -> float:
        return mean([step.floor for step in self.steps])

    @cached_property
    def noise(self) -> float:
        return mean([step.noise for step in self.steps])

    @cached_property
    def how_far(self) -> dict[int, float]:
        """By request, the furthest first. Each unbroken run counts on its own too.

        A bad row of the batch parts from the oracle at once, and is then re-anchored in another
        row, where the healthy rest of the request would hide it.
        """
        each = {i: max(map(self._shrunk, (r.steps, *r.runs()))) for i, r in self.counted.items()}
        return dict(sorted(each.items(), key=lambda pair: -pair[1]))

    @property
    def outliers(self) -> list[int]:
        return [index for index, ratio in self.how_far.items() if ratio > outliers.OUTLIER]

    @cached_property
    def ratios(self) -> Ratios:
        each = [request.steps for request in self.counted.values()]
        phases: dict[str, list[float]] = {}
        for phase, steps in product(PHASES, each):
            if own := [step for step in steps if step.phase == phase]:
                phases.setdefault(phase, []).append(self._log_ratio(own))
        envelope = self.envelope and self.evidence_level != "tokens"
        return Ratios(
            [self._log_ratio(steps) for steps in each],
            phases,
            [round(mean([step.log_ratio for step in steps]), 5) for steps in each],
            outliers.failing_ratio(self.how_far.values(), self.is_moe),
            self.alpha,
            _SHARE_OF_ENVELOPE if envelope else _SHARE,
            (_PROBED_MARGINS if self.direction else MARGINS)[self.precision.lowest],
            self.floor,
            max(self.how_far.values(), default=1.0),
            yardstick="baseline" if self.has_baseline else "floor",
        )

    def _log_ratio(self, steps: Sequence[Step]) -> float:
        floor = mean([step.floor for step in steps])
        if self.evidence_level == "tokens":
            # Tokens differ rarely, so one request's own floor is mostly luck.
            floor = max(floor, self.floor)
        return round(math.log((mean([s.drift for s in steps]) + EPSILON) / (floor + EPSILON)), 5)

    def _shrunk(self, steps: Sequence[Step]) -> float:
        tokens_only = self.evidence_level == "tokens"
        prior = PRIOR_STEPS * (self.noise if tokens_only else self.floor)
        prior += EPSILON * (PRIOR_STEPS + len(steps))
        floor = sum(step.noise if tokens_only else step.floor for step in steps)
        drift = sum(max(s.drift - s.rerouted, min(s.drift, s.floor)) for s in steps)
        return (drift + prior) / (floor + prior)
