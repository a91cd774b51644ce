"""A goodness-of-fit test of sampled tokens against a distribution that is known up to rounding.

A chi-squared test would fail any healthy half-precision engine, given enough draws. Here each draw
has bounds on its probabilities, and the null hypothesis is every distribution within them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np
from scipy import special

# The events that are counted: the token is among the likeliest 1, 2, 4...
CUTS = (1, 2, 4, 8, 16, 40)
# The alternative hypotheses, as log odds ratios. The likelihood ratio is averaged over them.
_LOG_ODDS_RATIOS = np.array([0.4, 0.8, 1.5, 3.0, 6.0])[:, None]
_MIN_TAIL_PROBABILITY = 1e-9


@dataclass(frozen=True)
class Distribution:
    """The distribution that a correct sampler draws one token from, known up to rounding.

    `logprobs` are those of the likeliest tokens, best first, before truncation by `top_k` or
    `top_p` (not both). A token's rank is its index there, and rank `len(logprobs)` stands for all
    other tokens. `slack` is the most nats by which rounding may move the gap between two logprobs.
    """

    logprobs: Sequence[float]
    slack: float
    top_k: int | None = None
    top_p: float | None = None

    @cached_property
    def _probabilities(self) -> list[float]:
        """Return the probability of each rank before truncation, the last for all other tokens."""
        listed = [math.exp(logprob) for logprob in self.logprobs]
        return [*listed, max(1 - sum(listed), _MIN_TAIL_PROBABILITY)]

    def allows(self, rank: int) -> bool:
        """Return whether, under some rounding, top-k or top-p keeps the token of this rank."""
        logprob = self.logprobs[min(rank, len(self.logprobs) - 1)]
        always_ahead = sum(other > logprob + self.slack for other in self.logprobs)
        mass_ahead = sum(self._probabilities[:always_ahead])
        return self._survives(always_ahead, _shift_log_odds(mass_ahead, -self.slack))

    def _always_keeps(self, rank: int) -> bool:
        """Return whether, under every rounding, top-k or top-p keeps the token of this rank."""
        if rank == len(self.logprobs) or self.logprobs[-1] >= self.logprobs[rank] - self.slack:
            # Any number of unlisted tokens may be ahead of it.
            return self.top_k is None and self.top_p is None
        contenders = sum(other >= self.logprobs[rank] - self.slack for other in self.logprobs)
        mass_ahead = sum(self._probabilities[:contenders]) - self._probabilities[rank]
        return self._survives(contenders - 1, _shift_log_odds(mass_ahead, self.slack))

    def _survives(self, tokens_ahead: int, mass_ahead: float) -> bool:
        """Return whether truncation keeps a token with so many tokens and so much mass ahead."""
        return tokens_ahead < (self.top_k or math.inf) and mass_ahead < (self.top_p or math.inf)

    @cached_property
    def bounds(self) -> list[tuple[float, float]]:
        """Return, for each n in CUTS, lower and upper bounds on the probability of a top-n draw."""
        maybe_kept = self._cumulative_mass(self.allows)
        always_kept = self._cumulative_mass(self._always_keeps)
        bounds = []
        for cut in CUTS:
            last = min(cut, len(self.logprobs)) - 1
            lower = 1 - self._max_share(maybe_kept[-1] - maybe_kept[last], always_kept[last])
            upper = self._max_share(maybe_kept[last], always_kept[-1] - always_kept[last])
            bounds.append((lower, upper))
        return bounds

    def _cumulative_mass(self, is_kept: Callable[[int], bool]) -> list[float]:
        """Return, for each rank, the total probability of the kept ranks up to and including it."""
        masses = (p if is_kept(rank) else 0.0 for rank, p in enumerate(self._probabilities))
        return list(accumulate(masses))

    def _max_share(self, inside: float, outside: float) -> float:
        """Return the largest share that rounding can give the mass `inside`, beside `outside`."""
        return _shift_log_odds(inside / (inside + outside), self.slack) if inside else 0.0


@dataclass(frozen=True)
class Draw:
    """One sampled token, with the distribution `source` that it should have come from.

    `weights` has an entry for each rank. For a real draw it is one-hot, at the drawn token.
    For a hypothetical one, it has the probabilities with which a faulty sampler would draw.
    """

    source: Distribution
    weights: Sequence[float]

    @property
    def forbidden_weight(self) -> float:
        """Return this draw's total weight on the tokens that top-k or top-p rules out."""
        return sum(
            weight
            for rank, weight in enumerate(self.weights)
            if weight and not self.source.allows(rank)
        )

    def weight_in_top(self, count: int) -> float:
        """Return this draw's total weight on the `count` likeliest of the listed tokens."""
        return sum(self.weights[: min(count, len(self.weights) - 1)])


def describe_misfit(draws: Sequence[Draw], alpha: float) -> str | None:
    """Return how the draws fail to fit their distributions, or None if that is not significant.

    For each n in CUTS it tests whether too many or too few draws are among the n likeliest tokens,
    and it describes the worst. `alpha` is the false-alarm probability of all these tests together.
    A draw's distribution may depend on earlier draws.
    """
    if not draws:
        return None
    # Bonferroni's correction for two one-sided tests at each cut.
    evidence_to_beat = math.log(2 * len(CUTS) / alpha)
    message = None
    for index, cut in enumerate(CUTS):
        hits = np.array([draw.weight_in_top(cut) for draw in draws])
        lower, upper = np.array([draw.source.bounds[index] for draw in draws]).T
        evidence = max(_log_evidence(hits, upper), _log_evidence(1 - hits, 1 - lower))
        if evidence > evidence_to_beat:
            evidence_to_beat = evidence
            message = (
                f"{hits.sum():.0f} of {len(draws)} draws were among the model's likeliest {cut}, "
                f"where {lower.sum():.0f} to {upper.sum():.0f} were to be expected"
            )
    return message


def _log_evidence(hits: np.ndarray, max_probabilities: np.ndarray) -> float:
    """Return the log likelihood ratio that an event is more frequent than its upper bounds allow.

    While no draw's probability of a hit is above its bound, the ratio's mean is at most 1. By
    Markov's inequality it then exceeds 1 / alpha with a probability of at most alpha.
    """
    normalisers = np.log1p(max_probabilities * np.expm1(_LOG_ODDS_RATIOS))
    log_ratios = (_LOG_ODDS_RATIOS * hits - normalisers).sum(axis=1)
    return float(special.logsumexp(log_ratios)) - math.log(len(_LOG_ODDS_RATIOS))


def _shift_log_odds(probability: float, nats: float) -> float:
    """Return a probability after its odds are multiplied by e ** nats."""
    return float(special.expit(special.logit(min(probability, 1.0)) + nats))
