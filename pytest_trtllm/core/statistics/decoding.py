"""The statistics of the checks of beam search and of speculative decoding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .record import Record


class SearchStats(NamedTuple):
    """One request's beam search.

    Attributes:
        error: The mean error of the beams' total logprobs in nats, or None if the oracle has
            scored none of the engine's beams.
        error_floor: That error in healthy runs.
        missed: The share of the oracle's beams that the engine did not find.
    """

    error: float | None
    error_floor: float
    missed: float


@dataclass(frozen=True, kw_only=True)
class BeamStats(Record):
    """How far an engine's beam searches are from the oracle's.

    Attributes:
        floor: The mean error of total logprobs in healthy runs, in nats.
        missed: The mean share of the oracle's beams that the engine did not find.
        missed_floor: That share in healthy runs.
        scored: How many of the searches have an error.
    """

    MARKER = "searches"

    floor: float
    missed: float
    missed_floor: float
    scored: int
    searches: Sequence[SearchStats]


@dataclass(frozen=True, kw_only=True)
class SpeculationStats(Record):
    """Each request's mean tokens per decode step, or None where the engine did not report it."""

    MARKER = "tokens_per_step"

    tokens_per_step: Sequence[float | None]
