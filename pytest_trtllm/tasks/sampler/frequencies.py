"""Do drawn tokens fit a distribution that is known only up to rounding?

A chi-squared test would fail any healthy half-precision engine, given enough draws. Here each draw
has bounds on its chances, and the test is of all distributions within them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np
from scipy import special

# The events that are counted: a token among the likeliest 1, 2, 4...
CUTS = (1, 2, 4, 8, 16, 40)
# The log odds ratios that the test bets on, each with an equal stake.
_BETS = np.array([0.4, 0.8, 1.5, 3.0, 6.0])[:, None]


@dataclass(frozen=True)
class Distribution:
    """`logprobs` are the likeliest tokens', best first, before top-k or top-p (not both) cuts.

    Rank `len(logprobs)` stands for all other tokens. `slack` is the most that rounding may move
    the difference of two logprobs.
    """

    logprobs: Sequence[float]
    slack: float
    top_k: int | None = None
    top_p: float | None = None

    @cached_property
    def _chances(self) -> list[float]:
        listed = [math.exp(value) for value in self.logprobs]
        return [*listed, max(1 - sum(listed), 1e-9)]

    def allows(self, rank: int) -> bool:
        """Whether the cut may leave this token in."""
        own = self.logprobs[min(rank, len(self.logprobs) - 1)]
        ahead = sum(value > own + self.slack for value in self.logprobs)
        return self._keeps(ahead, _tilted(sum(self._chances[:ahead]), -self.slack))

    def _surely_keeps(self, rank: int) -> bool:
        if rank == len(self.logprobs) or self.logprobs[-1] >= self.logprobs[rank] - self.slack:
            return self.top_k is None and self.top_p is None
        near = sum(value >= self.logprobs[rank] - self.slack for value in self.logprobs)
        mass = sum(self._chances[:near]) - self._chances[rank]
        return self._keeps(near - 1, _tilted(mass, self.slack))

    def _keeps(self, ahead: int, mass_ahead: float) -> bool:
        return ahead < (self.top_k or math.inf) and mass_ahead < (self.top_p or math.inf)

    @cached_property
    def bounds(self) -> list[tuple[float, float]]:
        """For each of CUTS, the least and the greatest chance of a rank below it."""
        may, sure = (
            list(accumulate(chance * kept(rank) for rank, chance in enumerate(self._chances)))
            for kept in (self.allows, self._surely_keeps)
        )
        ends = [min(cut, len(self.logprobs)) - 1 for cut in CUTS]
        return [
            (
                1 - self._most(may[-1] - may[end], sure[end]),
                self._most(may[end], sure[-1] - sure[end]),
            )
            for end in ends
        ]

    def _most(self, inside: float, outside: float) -> float:
        return _tilted(inside / (inside + outside), self.slack) if inside else 0.0


@dataclass(frozen=True)
class Draw:
    """`weights` has one entry a rank: 1 for the drawn token, or else a rival theory's chances."""

    source: Distribution
    weights: Sequence[float]

    @property
    def forbidden(self) -> float:
        """The weight on tokens that the cut rules out."""
        return sum(w for rank, w in enumerate(self.weights) if w and not self.source.allows(rank))


def misfit(draws: Sequence[Draw], alpha: float) -> str | None:
    """The worst misfit, if it is beyond chance. A draw's source may depend on earlier draws."""
    worst, found = math.log(2 * len(CUTS) / alpha), None
    for index, cut in enumerate(CUTS if draws else ()):
        hits = np.array([sum(draw.weights[: min(cut, len(draw.weights) - 1)]) for draw in draws])
        low, high = np.array([draw.source.bounds[index] for draw in draws]).T
        evidence = max(_evidence(hits, high), _evidence(1 - hits, 1 - low))
        if evidence > worst:
            worst = evidence
            found = (
                f"{hits.sum():.0f} of {len(draws)} draws were among the model's likeliest {cut}, "
                f"where {low.sum():.0f} to {high.sum():.0f} were to be expected"
            )
    return found


def _evidence(hits: np.ndarray, most: np.ndarray) -> float:
    """The log of a likelihood ratio whose mean is at most 1 while no chance is above `most`.

    By Markov's inequality it then exceeds 1 / alpha with a probability of at most alpha.
    """
    gains = (_BETS * hits - np.log1p(most * np.expm1(_BETS))).sum(axis=1)
    return float(special.logsumexp(gains)) - math.log(len(_BETS))


def _tilted(chance: float, nats: float) -> float:
    """The chance after its odds are multiplied by e ** nats."""
    return float(special.expit(special.logit(min(chance, 1.0)) + nats))
