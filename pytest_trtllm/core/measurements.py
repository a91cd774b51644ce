"""What an engine did, as plain values. Judging reads these, and never the engine."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .deployment import ModelShape
from .generation import Logprobs
from .llm import EngineInfo


@dataclass(frozen=True)
class Measurements:
    """`runs` has what the task measured: at first under "", then under each finding's `repeat`.

    `bits` is the width of the narrowest number format in use, if that is known.
    """

    info: EngineInfo
    shape: ModelShape
    bits: int | None
    runs: Mapping[str, Any] = field(default_factory=dict)

    @property
    def first(self) -> Any:
        return self.runs[""]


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
