"""The statistics of a check that compares two engines."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from .record import Record


@dataclass(frozen=True, kw_only=True)
class StageDistance(Record):
    """How far apart two engines are on one stage's requests.

    Attributes:
        tokens: The number of steps that were compared.
        other_tokens: At how many of them the engines chose different tokens.
        drift: The mean total variation distance between their probabilities.
        systematic: The share of their difference that recurs in the twins, from 0 to 1.
    """

    tokens: int
    other_tokens: int
    drift: float
    systematic: float


@dataclass(frozen=True, kw_only=True)
class ParityStats(Record):
    """How an engine compares with the one named `against`.

    Attributes:
        identical: Whether all their tokens and logprobs are the same.
        distances: How far apart they are, by stage.
        nearer: The name of the engine that is nearer to the oracle. It is None if the oracle did
            not run, or if neither is significantly nearer.
    """

    MARKER = "distances"

    against: str
    identical: bool
    distances: Mapping[str, StageDistance]
    nearer: str | None = None
