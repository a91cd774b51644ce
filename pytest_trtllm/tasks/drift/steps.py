"""What the drift gate is given: each request's steps, as measured and beside their floors."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from ...core.generation import Logprobs
from ...gates.distance import EPSILON

PHASES = ("prefill", "decode")


@dataclass(frozen=True)
class MeasuredStep:
    """The oracle's token and logprobs, and the engine's. Either's logprobs may be lacking."""

    position: int
    phase: str
    wanted: int
    token: int
    expected: Logprobs
    actual: Logprobs


@dataclass(frozen=True)
class MeasuredRequest:
    """`crossings` counts its unbroken decode runs that crossed a cache block.

    `offset` tokens lie before its first step, and `cached_tokens` of them were reused.
    `tokens_per_step` is of its first run, where an engine that speculates tells.
    """

    steps: Sequence[MeasuredStep] = ()
    crossings: int = 0
    broken: str | None = None
    offset: int = 0
    cached_tokens: int | None = None
    tokens_per_step: float | None = None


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
    # The drift from the model that a quantised export was made from, where the reference has it.
    original_drift: float = 0.0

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


def grouped(pairs: Iterable[tuple[Any, Step]]) -> dict[Any, list[Step]]:
    """The steps by the key that comes with each."""
    groups: dict[Any, list[Step]] = {}
    for key, step in pairs:
        groups.setdefault(key, []).append(step)
    return groups


def mean(values: Sequence[float]) -> float:
    """Several times quicker than statistics.fmean on the short lists here. Of none, it is nil."""
    return sum(values) / max(len(values), 1)


def ratio(steps: Sequence[Step]) -> float:
    drift, floor = mean([step.drift for step in steps]), mean([step.floor for step in steps])
    return (drift + EPSILON) / (floor + EPSILON)
