"""How far an engine's next-token distribution is from the oracle's, at one decoding step.

Both distributions are known only in part, as the logprobs of a few tokens. What is not known is
always resolved in the engine's favour, so each distance is a lower bound.

The scripts that `bisect` writes contain this module's code, so it uses only the standard library.
"""

from __future__ import annotations

import math

from ..core.generation import Logprobs

TOP_K = 5
# What an engine reports of a step, strongest first: the top k logprobs, the chosen token's logprob,
# or the token alone.
LEVELS = ("top-k", "chosen", "tokens")
# Keeps float32's noise, where the noise floor is all but zero, from being a large ratio.
EPSILON = 1e-4
# Logprobs that are no further apart than this are a tie.
TIE = 1e-4


def evidence_level_for(logprobs: int | None) -> str:
    """Return the evidence level of a request for so many top logprobs. None asks for none."""
    if logprobs is None:
        return "tokens"
    return "top-k" if logprobs >= TOP_K else "chosen"


def levels_within(level: str) -> tuple[str, ...]:
    """Return this evidence level and every weaker one, strongest first."""
    return LEVELS[LEVELS.index(level) :]


def likeliest_token(step: Logprobs) -> int:
    """Return the id of the token with the highest logprob."""
    return max(step, key=step.__getitem__)


def top(step: Logprobs, k: int = TOP_K) -> Logprobs:
    """Return the logprobs of the `k` likeliest tokens, likeliest first."""
    return dict(sorted(step.items(), key=lambda pair: -pair[1])[:k])


def is_finite(actual: Logprobs, token: int) -> bool:
    """Return whether no logprob is NaN or plus infinity, and `token`'s is not minus infinity.

    Minus infinity is a valid logprob for any token but the chosen one.
    """
    values_ok = all(value < math.inf for value in actual.values())
    return values_ok and actual.get(token, 0.0) > -math.inf


def token_probability(known: Logprobs, token: int, at_most: float = 1.0) -> float:
    """Return a token's probability, or an upper bound on it if `known` does not list the token.

    The bound is the least of `at_most`, the unlisted probability mass, and the probability of the
    least likely token that is listed.
    """
    if token in known:
        return math.exp(known[token])
    unlisted_mass = max(0.0, 1 - sum(map(math.exp, known.values())))
    return min(at_most, unlisted_mass, math.exp(min(known.values())))


def regret(expected: Logprobs, token: int) -> float:
    """Return the probability of the oracle's likeliest token minus its probability of `token`."""
    return math.exp(max(expected.values())) - token_probability(expected, token)


def drift(expected: Logprobs, token: int, actual: Logprobs, level: str) -> float:
    """Return how far the engine's distribution at one step is from the oracle's, from 0 to 1.

    `expected` has the oracle's logprobs, `actual` the engine's, and `token` is the engine's choice.
    With top-k or chosen-token evidence this is a lower bound of the total variation distance. With
    tokens alone it is how much less likely the oracle finds `token` than its own choice.
    """
    if level == "tokens":
        return regret(expected, token)
    if level == "top-k":
        return _total_variation(expected, top(actual))
    chosen = {token: actual[token]}
    engine_probability = math.exp(actual[token])
    gap_on_chosen = abs(engine_probability - token_probability(expected, token, engine_probability))
    return max(_total_variation(top(expected, 1), chosen), gap_on_chosen)


def _total_variation(expected: Logprobs, actual: Logprobs) -> float:
    """Return the total variation distance over the tokens of `expected`, with all others pooled.

    A token that `actual` does not list gets the probability closest to the expected one that it
    could have.
    """
    probabilities = {token: math.exp(logprob) for token, logprob in expected.items()}
    gaps = [p - token_probability(actual, token, p) for token, p in probabilities.items()]
    return (sum(map(abs, gaps)) + abs(sum(gaps))) / 2
