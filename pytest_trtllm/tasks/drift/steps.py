"""The records of a drift measurement: steps, the requests that they make up, and a whole run."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TypeVar

from ...core.generation import Logprobs, Segment
from ...gates.distance import EPSILON
from .oracle_paths import OraclePath

PHASES = ("prefill", "decode")
_Key = TypeVar("_Key")


@dataclass(frozen=True)
class MeasuredStep:
    """One generated token, as the oracle and as the engine predicted it.

    `position` counts from the request's first generated token. `phase` is "prefill" for the first
    token of each submission, and "decode" after it. `expected_token` and `expected` are the
    oracle's token and logprobs, and `token` and `actual` the engine's. Either side's logprobs may
    be empty.
    """

    position: int
    phase: str
    expected_token: int
    token: int
    expected: Logprobs
    actual: Logprobs


@dataclass(frozen=True)
class MeasuredRequest:
    """The steps that the engine generated for one request, over all its submissions.

    `crossings` counts its uninterrupted decodes that crossed the boundary of a KV cache block.
    `broken` says why the output is invalid, such as that it ended early, and is None if it is
    valid. `offset` tokens lie before the first step, and `cached_tokens` of them came from the
    prefix cache. `tokens_per_step` is what speculative decoding achieved in the first submission.
    The last two are None if the engine does not report them. `cached_when_resumed` has the cached
    tokens of each later submission. `segments` are a transcript's, if the engine gives logprobs
    only by those.
    """

    steps: Sequence[MeasuredStep] = ()
    crossings: int = 0
    broken: str | None = None
    offset: int = 0
    cached_tokens: int | None = None
    cached_when_resumed: Sequence[int] = ()
    tokens_per_step: float | None = None
    segments: Sequence[Segment] = ()


@dataclass(frozen=True)
class Step(MeasuredStep):
    """A measured step with its drift from the oracle, and the drift that a healthy run has there.

    `floor` is that healthy drift at the check's level of evidence, or the baseline's drift.
    `noise` is the noise floor by top-k logprobs, or `floor` if that is larger. `counts` is False
    for a step that is no evidence, as it lacks logprobs or the baseline never reached it.
    `routing_allowance` is the drift that a routing flip in a mixture of experts would explain.
    `original_drift` is the drift from the model that a quantised export was made from, or zero
    if the reference lacks that model's logprobs.
    """

    drift: float
    floor: float
    noise: float
    counts: bool = True
    routing_allowance: float = 0.0
    original_drift: float = 0.0

    @property
    def log_ratio(self) -> float:
        """The natural logarithm of this step's drift divided by its noise floor."""
        return math.log((self.drift + EPSILON) / (self.floor + EPSILON))


@dataclass(frozen=True)
class ComparedRequest(MeasuredRequest):
    """A measured request whose steps have their drift and noise floor.

    `name` is how messages refer to it. Requests of one `group` share a LoRA adapter.
    """

    steps: Sequence[Step] = ()
    name: str = ""
    group: str = ""

    def unbroken_decodes(self) -> list[Sequence[Step]]:
        """Return the steps, split into one sequence from each prefill up to the next."""
        starts = [
            index for index, step in enumerate(self.steps) if index == 0 or step.phase == "prefill"
        ]
        return [self.steps[start:end] for start, end in pairwise([*starts, None])]


@dataclass(frozen=True)
class DriftRun:
    """Everything that a drift task measured on an engine.

    `stages` has each stage's requests by the stage's name, and `retries` those of the stages that
    were sent a second time because of an outlier. `texts` has the text of each token id that a
    message may name. `refitted` has up to two attempts at a plan for larger blocks or chunks.
    """

    stages: Mapping[str, Sequence[MeasuredRequest]]
    texts: Mapping[int, str]
    retries: Mapping[str, Sequence[MeasuredRequest]] = field(default_factory=dict)
    refitted: Sequence[RefittedRun] = ()


@dataclass(frozen=True)
class RefittedRun:
    """One attempt at a plan for larger KV cache blocks, with the reference that was made for it.

    `filler` is the tokenised text that the prompts were cut from, as a reference stores it.
    `paths` are scored by the engine's own prefill, and `is_cold` says that this prefill took no
    token from the prefix cache.
    """

    filler: Mapping[str, Sequence[int]]
    paths: Sequence[OraclePath]
    is_cold: bool
    run: DriftRun


def grouped(pairs: Iterable[tuple[_Key, Step]]) -> dict[_Key, list[Step]]:
    """Collect (key, step) pairs into a list of steps for each key, keeping their order."""
    groups: dict[_Key, list[Step]] = {}
    for key, step in pairs:
        groups.setdefault(key, []).append(step)
    return groups


def mean(values: Sequence[float]) -> float:
    """Return the arithmetic mean, or zero if there are no values.

    This is several times quicker than `statistics.fmean` on the short lists here.
    """
    return sum(values) / max(len(values), 1)


def ratio(steps: Sequence[Step]) -> float:
    """Return the mean drift of the steps divided by their mean noise floor."""
    drift = mean([step.drift for step in steps])
    floor = mean([step.floor for step in steps])
    return (drift + EPSILON) / (floor + EPSILON)
