"""How far one step of an engine is from the oracle's, at each level of evidence."""

from __future__ import annotations

import math

from ..core.generation import Logprobs

TOP_K = 5
# Strongest first: the top k logprobs, the chosen token's logprob, or tokens alone.
LEVELS = ("top-k", "chosen", "tokens")
# Keeps float32's noise, where the floor is all but zero, from being a large ratio.
EPSILON = 1e-4


def level_of(logprobs: int | None) -> str:
    return "tokens" if logprobs is None else "top-k" if logprobs >= TOP_K else "chosen"


def levels_within(level: str) -> tuple[str, ...]:
    return LEVELS[LEVELS.index(level) :]


def best(step: Logprobs) -> int:
    return max(step, key=step.__getitem__)


def top(step: Logprobs, k: int = TOP_K) -> Logprobs:
    return dict(sorted(step.items(), key=lambda pair: -pair[1])[:k])


def is_finite(actual: Logprobs, token: int) -> bool:
    """Minus infinity is a fair logprob for any token but the chosen one."""
    values_ok = all(value < math.inf for value in actual.values())
    return values_ok and actual.get(token, 0.0) > -math.inf


def chance(known: Logprobs, token: int, at_most: float = 1.0) -> float:
    """A token's probability. If it is not listed, the nearest to `at_most` that it could be."""
    if token in known:
        return math.exp(known[token])
    left = max(0.0, 1 - sum(map(math.exp, known.values())))
    return min(at_most, left, math.exp(min(known.values())))


def regret(expected: Logprobs, token: int) -> float:
    """The probability that the oracle loses by this token in place of its best."""
    return math.exp(max(expected.values())) - chance(expected, token)


def drift(expected: Logprobs, token: int, actual: Logprobs, level: str) -> float:
    """`token` is the engine's choice. What is not known is always taken in its favour."""
    if level == "tokens":
        return regret(expected, token)
    if level == "top-k":
        return _total_variation(expected, top(actual))
    chosen = {token: actual[token]}
    own = math.exp(actual[token])
    on_its_token = abs(own - chance(expected, token, own))
    return max(_total_variation(top(expected, 1), chosen), on_its_token)


def _total_variation(expected: Logprobs, actual: Logprobs) -> float:
    """Over the oracle's tokens, and all the others as one."""
    wanted = {token: math.exp(value) for token, value in expected.items()}
    gaps = [p - chance(actual, token, p) for token, p in wanted.items()]
    return (sum(map(abs, gaps)) + abs(sum(gaps))) / 2
