"""Whether a drift check could have seen a gross fault, given how much rounding noise it allows.

Noise and a fault add roughly in quadrature, so a high noise floor hides faults of its own size.
That is true of every kind of floor: that of a float type, one that simulates quantised activations
or a quantised KV cache, and the drift of an accepted baseline.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable
from typing import NamedTuple

from ...gates.outliers import OUTLIER
from .comparison import PRIOR_STEPS, StageComparison
from .steps import ComparedRequest, Step, mean

# Of the planted faults, INT4 weights drift by about 0.15 and a skipped layer by about 0.35. The
# first hides under a floor above HIGH_FLOOR, and the second under one above BLIND_FLOOR.
HIGH_FLOOR, BLIND_FLOOR = 0.1, 0.3
# A floor just under HIGH_FLOOR lets this much drift pass. No wider limit may let more pass.
GROSS_DRIFT = 1.25 * HIGH_FLOOR
# A lost attention head, or decode positions that are off by one, drift by about 0.02 in
# SmolLM2-135M. Above this floor, the size of the drift misses them and only its direction does not.
DIRECTION_FLOOR = 0.005
# The most by which a step's drift may change on average for a run to reproduce its baseline.
REPRODUCED = HIGH_FLOOR / OUTLIER
# Over a noise floor of 0.05, a bad batch row is only about three floors off, which is no outlier.
# So a request also stands out at this many floors, if that is this much drift beyond its floor.
# On vLLM, the ratios of healthy requests under such floors have a logarithm with a standard
# deviation of 0.27 around 0.95, so this one is four standard deviations out.
FAR_RATIO, FAR_EXCESS = 2.8, HIGH_FLOOR / 2
# Beside at least this many other requests, it is enough to be this many of their standard
# deviations out, and at this many floors.
_STEADY_REQUESTS, _STEADY_DEVIATIONS, _STEADY_RATIO = 8, 6.0, 1.5
# In fewer steps, one or two unlucky ones can reach those bounds.
_FAR_STEPS = 16
# Baselines store each drift rounded to a millionth.
_SAME_DRIFT = 1e-5


class Departure(NamedTuple):
    """A mean `distance` that is above its `limit`, over the steps that `scope` names."""

    scope: str
    distance: float
    limit: float

    def table_cells(self, origin: str) -> tuple[str, str]:
        """Return the distance and its limit for a verdict's row. `origin` says what it is from."""
        return f"{self.scope} {self.distance:.3g} {origin}", f"{self.limit:g}"


class FarRequest(NamedTuple):
    """A request whose mean drift is grossly above its noise floor, and so beyond `limit`."""

    request: ComparedRequest
    limit: float


def far_request(comparison: StageComparison) -> FarRequest | None:
    """Return the first request whose drift is grossly above its noise floor, or None.

    Under a high floor that may be only a few times the floor, and so no outlier.
    """
    for index, request in comparison.counted.items():
        floor = mean([step.floor for step in request.steps])
        drift = mean([max(step.drift - step.routing_allowance, 0.0) for step in request.steps])
        if drift <= floor + FAR_EXCESS or len(request.steps) < _FAR_STEPS:
            continue
        limit = max(_far_ratio(comparison, index) * floor, floor + FAR_EXCESS)
        if drift > limit:
            return FarRequest(request, limit)
    return None


def _far_ratio(comparison: StageComparison, index: int) -> float:
    """Return the ratio of drift to noise floor from which a request stands out from the others.

    FAR_RATIO allows for a server's uneven requests, and a bad batch row can stay just under it.
    Where the other requests are steadier, as when they repeat a baseline, less is needed.
    """
    log_ratios = zip(comparison.counted, comparison.ratios.whole, strict=True)
    others = [log_ratio for other, log_ratio in log_ratios if other != index]
    # The other requests say nothing of how far one routing flip, or one other token, moves this.
    if comparison.is_moe or comparison.evidence_level == "tokens" or len(others) < _STEADY_REQUESTS:
        return FAR_RATIO
    ratio = math.exp(mean(others) + _STEADY_DEVIATIONS * statistics.stdev(others))
    return min(max(ratio, _STEADY_RATIO), FAR_RATIO)


def baseline_drift(comparison: StageComparison) -> float:
    """Return how far the run's baseline is from the oracle, on the scale of HIGH_FLOOR.

    Without logprobs, a step's drift is far smaller than the total variation. The share of steps
    at which the token is not the oracle's is about as large as that, so it is used instead.
    """
    if comparison.evidence_level == "tokens":
        return mean([step.floor > _SAME_DRIFT for step in comparison.steps])
    return comparison.floor


def change_from_baseline(comparison: StageComparison) -> float:
    """Return by how much a step's drift differs from the baseline's at that step, on average.

    This is a lower bound of the distance between the two runs. It is near zero for an engine that
    repeats its own rounding, however far that is from the oracle.
    """
    if comparison.evidence_level == "tokens":
        return mean([_change(step) > _SAME_DRIFT for step in comparison.steps])
    return mean([_change(step) for step in comparison.steps])


def departure_from_baseline(comparison: StageComparison) -> Departure | None:
    """Return how the steps' drifts differ too much from the baseline's, or None if they do not.

    Their mean change is bounded, both over the whole run and over its worst stretch of steps.
    """
    return _first_over_limit(
        Departure("mean", change_from_baseline(comparison), REPRODUCED),
        Departure("worst request", _worst_stretch(comparison, _change), HIGH_FLOOR),
    )


def departure_from_prefill(comparison: StageComparison) -> Departure | None:
    """Return how a decode is far enough from the engine's prefill to hide a gross fault, if so."""
    worst = _worst_stretch(comparison, lambda step: step.drift)
    return _first_over_limit(
        Departure("mean", comparison.drift, HIGH_FLOOR),
        Departure("worst request", worst, BLIND_FLOOR),
    )


def _first_over_limit(*candidates: Departure) -> Departure | None:
    """Return the first of these distances that is above its limit, or None."""
    return next(
        (candidate for candidate in candidates if candidate.distance > candidate.limit), None
    )


def _change(step: Step) -> float:
    """Return by how much a step's drift differs from the baseline's, which is its floor."""
    return abs(step.drift - step.floor)


def _worst_stretch(comparison: StageComparison, value: Callable[[Step], float]) -> float:
    """Return the largest mean of `value` over a request or one of its unbroken decodes.

    The mean is shrunk towards zero where the steps are few.
    """
    return max(
        sum(map(value, steps)) / (len(steps) + PRIOR_STEPS)
        for request in comparison.counted.values()
        for steps in (request.steps, *request.unbroken_decodes())
    )
