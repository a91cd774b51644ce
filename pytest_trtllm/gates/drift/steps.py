"""What the drift gate is given: each request's comparable steps, beside their floors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from ...core.measurements import MeasuredRequest, MeasuredStep
from ..distance import EPSILON

PHASES = ("prefill", "decode")


@dataclass(frozen=True)
class Step(MeasuredStep):
    """`noise` is the floor at the strongest level of evidence.

    A step does not `count` as evidence if it lacks logprobs or the baseline never reached it.
    """

    drift: float
    floor: float
    noise: float
    counts: bool = True
    # The drift that a router's near-ties explain.
    rerouted: float = 0.0

    @property
    def log_ratio(self) -> float:
        return math.log((self.drift + EPSILON) / (self.floor + EPSILON))


@dataclass(frozen=True)
class ComparedRequest(MeasuredRequest):
    """Requests of one `group` share an adapter."""

    steps: Sequence[Step] = ()
    name: str = ""
    group: str = ""

    def runs(self) -> list[Sequence[Step]]:
        """The steps between one prefill and the next."""
        starts = [at for at, step in enumerate(self.steps) if at == 0 or step.phase == "prefill"]
        return [self.steps[start:end] for start, end in pairwise([*starts, None])]


def mean(values: Sequence[float]) -> float:
    """Several times quicker than statistics.fmean on the short lists here. Of none, it is nil."""
    return sum(values) / max(len(values), 1)


def ratio(steps: Sequence[Step]) -> float:
    drift, floor = mean([step.drift for step in steps]), mean([step.floor for step in steps])
    return (drift + EPSILON) / (floor + EPSILON)
