"""The statistics of a drift check.

A check may run in several stages, each with its own requests. The verdict keeps `DriftStats` and
`ProbeStats` of the stage that decided it, and `DriftStages` with a summary of every stage.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .record import DamagedStatistics, Record, require_same_length


class RequestDrift(NamedTuple):
    """One request's drift and noise floor, each as the mean over its compared steps."""

    drift: float
    floor: float


class PositionDrift(NamedTuple):
    """The drift and noise floor at one output position, each as the mean over the requests."""

    position: int
    drift: float
    floor: float


class TokenDrift(NamedTuple):
    """One step of a request, with the reference's token and the engine's token as text."""

    position: int
    phase: str
    expected: str
    actual: str
    drift: float
    floor: float


class Spread(NamedTuple):
    """A standard deviation of requests' log ratios, and the degrees of freedom of that estimate."""

    deviation: float
    freedom: int


@dataclass(frozen=True, kw_only=True)
class RequestTokens(Record):
    """One request with each of its steps, for the report's token-by-token view.

    `loops` is True if the oracle's own output repeats itself.
    """

    name: str = ""
    loops: bool | None = None
    steps: Sequence[TokenDrift]


@dataclass(frozen=True, kw_only=True)
class DriftRatios(Record):
    """The ratios of drift to noise floor that the statistical tests need to judge a stage again.

    Attributes:
        whole: For each request, the logarithm of its mean drift over its mean noise floor.
        phases: The same for the steps of each phase ("prefill" or "decode") alone. An unbroken
            decode also has "late", with an entry for each of its late stretches.
        stepwise: For each request, the mean logarithm of its steps' ratios, in which a few large
            steps count for little.
        furthest: The ratio that enough requests reach for the outlier rule to count it.
        alpha: The stage's false-alarm probability.
        worst: The ratio of the request that drifts most.
        outlier: The ratio above which a request is an outlier.
        yardstick: What the drift is divided by: "floor" or "baseline".
        allowed_share: The share of a healthy engine's requests that may be above the margin.
        spread: The spread of the "decode" ratios in all stages, if the others add requests.
    """

    whole: Sequence[float]
    phases: Mapping[str, Sequence[float]]
    stepwise: Sequence[float]
    furthest: float
    alpha: float
    worst: float
    outlier: float
    yardstick: str
    allowed_share: float = field(metadata={"key": "strays"})
    spread: Spread | None = None

    def validate(self) -> None:
        """Raise DamagedStatistics if ratios are missing, or a field is out of its range."""
        require_same_length(whole=self.whole, stepwise=self.stepwise)
        if not self.whole or not self.phases:
            raise DamagedStatistics("the drift ratios cover no request")
        if not 0 <= self.allowed_share <= 1:
            raise DamagedStatistics(f"strays is {self.allowed_share}, and should be from 0 to 1")
        if self.spread and (self.spread.deviation < 0 or self.spread.freedom < 1):
            raise DamagedStatistics(f"spread is {list(self.spread)}, and should be positive")
        if self.yardstick not in ("floor", "baseline"):
            raise DamagedStatistics(
                f"yardstick is {self.yardstick!r:.40}, and should be floor or baseline"
            )


@dataclass(frozen=True, kw_only=True)
class DriftStats(Record):
    """The drift of one stage.

    Attributes:
        margin: How many times the noise floor a healthy engine may drift.
        floor: The mean noise floor, or the baseline's mean drift if there is a baseline.
        evidence: What the engine reported of each step: "top-k", "chosen" or "tokens".
        drift: The mean drift over all compared steps.
        steps: How many steps were compared.
        phases: For each phase, the geometric mean of the requests' ratios to their noise floors.
        texts: The requests that drift most, token by token.
        outlier_ratios: Each request's ratio for the outlier rule, or None if none is an outlier.
    """

    MARKER = "requests"

    margin: float
    floor: float
    ratios: DriftRatios
    evidence: str
    drift: float
    steps: int
    phases: Mapping[str, float]
    requests: Sequence[RequestDrift]
    positions: Sequence[PositionDrift]
    texts: Sequence[RequestTokens]
    outlier_ratios: Sequence[float] | None = None


@dataclass(frozen=True, kw_only=True)
class StageStats(Record):
    """The outcome of one named stage, with the fields of its `DriftStats` that judging needs.

    `measured` and `limit` are multiples of the noise floor. `ratios`, `margin` and `floor` are None
    if the stage ended before any drift was computed, as it does on a hard failure.
    """

    status: str
    measured: float | None
    limit: float | None
    ratios: DriftRatios | None = None
    margin: float | None = None
    floor: float | None = None


@dataclass(frozen=True, kw_only=True)
class DriftStages(Record):
    """The outcome of each stage by name. A check with a single unnamed stage stores none."""

    MARKER = "stages"

    stages: Mapping[str, StageStats]


@dataclass(frozen=True, kw_only=True)
class StepLocation(Record):
    """Identifies one step by its request's index, its output position and its phase."""

    request: int
    position: int
    phase: str


class ValueRange(NamedTuple):
    """The ends of a range of values. An upper end of None stands for infinity."""

    low: float | None
    high: float | None


@dataclass(frozen=True, kw_only=True)
class FaultSize(Record):
    """The size of a named fault.

    Attributes:
        value: What the model's number acts like. For a discrete fault it is the share of its effect
            that the engine shows, or a number of tokens. None stands for infinity.
        low: The lower end of that value's confidence interval, or None likewise.
        high: Its upper end, or None likewise.
        share: The share of the error that the fault explains, if the oracle has searched for it.
        expected: The model's own value, which is 0 for a discrete fault.
        allowed: The values at which the check passes, if it has a test for this very fault.
    """

    value: float | None = None
    low: float | None = None
    high: float | None = None
    share: float | None = None
    expected: float | None = None
    allowed: ValueRange | None = None


@dataclass(frozen=True, kw_only=True)
class DriftDiagnosis(Record):
    """What is known of the cause of a failure. Separate findings may each set one field.

    Attributes:
        worst: The step that the verdict's details quote.
        pattern: Where the drift shows and what that suggests, as "where: likely causes".
        fault: The name of the known fault that explains the drift.
        fault_size: The size of that fault.
    """

    MARKER = "fault"

    worst: StepLocation | None = None
    pattern: str | None = None
    fault: str | None = None
    fault_size: FaultSize | None = None


class ProbeFit(NamedTuple):
    """A probe's fitted size, its standard error and the size that fails, as multiples of it."""

    size: float
    error: float
    limit: float


class PackedValues(NamedTuple):
    """An array quantised to a byte a value: its largest magnitude, and the bytes as base64."""

    largest: float
    codes: str


@dataclass(frozen=True, kw_only=True)
class PackedResiduals(Record):
    """The signed differences between the engine's logprobs and the expected ones.

    Attributes:
        values: For each request, its differences.
        dtype: The engine's lowest float type, which selects the noise that they are weighted by.
        runs: How many runs' rounding noise they contain: 2 against a baseline, otherwise 1.
    """

    values: Sequence[PackedValues]
    dtype: str
    runs: int


@dataclass(frozen=True, kw_only=True)
class ProbeStats(Record):
    """The test for systematic bias: each probe's fit by name, and the residuals for `locate`."""

    MARKER = "residuals"

    probes: Mapping[str, ProbeFit]
    residuals: PackedResiduals


@dataclass(frozen=True, kw_only=True)
class LayerFindings(Record):
    """What `locate` printed, and for each layer the highest t value of a head or matrix in it."""

    lines: Sequence[str] = ()
    layers: Sequence[float]


@dataclass(frozen=True, kw_only=True)
class LocateStats(Record):
    """What the `locate` command adds to the result of a drift check."""

    MARKER = "located"

    located: LayerFindings
