"""The direction of drift. Rounding points nowhere, and a fault points the same way each time.

Arrays have a row a step: the log-odds of the oracle's token, then how far each of its next four
lies from it. NaN is what the engine did not tell.
"""

from __future__ import annotations

import base64
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ...core.generation import Logprobs
from ...gates.distance import TOP_K
from ...gates.intervals import student

Array = Any
# In nats. No change under this matters, whatever its cause.
NEGLIGIBLE = 1e-3
# Nearer to certainty, a stored logprob has too few digits for its log-odds.
_SUREST = -1e-3
_LEAST_REQUESTS = 4
# A step with this many times the mean share of a signature counts half.
_DAMPING = 4
_UNKNOWN = -128
# A run that rounds otherwise than the floor's may have squares that are this much larger.
_HEALTHY = 0.12
# Where requests share all of their context, the standard deviation of a healthy engine's error
# along a signature, as a fraction of its whole rounding error. More requests do not reduce it.
_SHARED_ROUNDING = 0.1


def packed(values: Array) -> list[Any]:
    """The largest value, and a byte for each on a scale that is finer near zero."""
    most = float(f"{np.nan_to_num(np.abs(values)).max(initial=0):.3g}") or 1.0
    codes = np.sign(values) * np.sqrt(np.abs(values) / most).clip(0, 1) * 127
    data = np.nan_to_num(codes.round(), nan=_UNKNOWN).astype(np.int8).tobytes()
    return [most, base64.b64encode(data).decode()]


def unpacked(stored: Sequence[Any], width: int = TOP_K) -> Array:
    codes = np.frombuffer(base64.b64decode(stored[1]), np.int8).astype(float).reshape(-1, width)
    return np.where(codes == _UNKNOWN, np.nan, stored[0] * codes * np.abs(codes) / 127**2)


def gaps(expected: Sequence[Logprobs], actual: Sequence[Logprobs]) -> Array:
    """Of `actual`, on the tokens of `expected`. It may have fewer steps."""
    found = np.full((len(expected), TOP_K), np.nan)
    for row, wanted, given in zip(found, expected, actual, strict=False):
        own = np.array([given.get(token, np.nan) for token in wanted])
        own[~np.isfinite(own)] = np.nan
        row[: len(own)] = own - own[0]
        row[0] = own[0] - math.log(-math.expm1(own[0])) if own[0] < _SUREST else np.nan
    return found


def compared(values: Array, known: Array, level: str) -> Array:
    """What a level of evidence can compare: the log-odds, or the five tokens about their mean."""
    if level != "top-k":
        return np.where(known[:, :1], values[:, :1], 0.0)
    known = np.column_stack([np.ones(len(known), bool), known[:, 1:]])
    values = np.where(known, np.column_stack([np.zeros(len(known)), values[:, 1:]]), 0.0)
    return known * (values - values.sum(1, keepdims=True) / known.sum(1, keepdims=True))


def noise_of(residuals: Sequence[Array]) -> Array:
    """By step, the root mean square of a value of these runs' residuals, on their top k."""
    squares = sum(np.square(compared(one, ~np.isnan(one), "top-k")).sum(1) for one in residuals)
    counts = sum((~np.isnan(one[:, 1:])).sum(1) for one in residuals)
    return np.sqrt(squares / np.maximum(counts, 1))[:, None]


@dataclass(frozen=True)
class Fit:
    """The residual is about `size` times a signature. `left` is the misfit of what remains."""

    size: float
    error: float
    requests: int
    negligible: float
    left: float

    def limit(self, least: float, alpha: float) -> float:
        """The size at which it is surely above `least`."""
        return max(least, self.negligible) + student(self.requests - 1, alpha) * self.error


@dataclass(frozen=True)
class Residuals:
    """The engine less the oracle, by request. `noise` is that of healthy runs.

    `shared_context` and `phrases` are from `sharing`: they say how far the requests are alike, and
    so are not independent evidence.
    """

    values: Sequence[Array]
    expected: Sequence[Array]
    noise: Sequence[Array]
    level: str
    shared_context: float = 0.0
    phrases: Sequence[int] | None = None

    @cached_property
    def _known(self) -> Array:
        return ~np.isnan(np.concatenate(self.values) + np.concatenate(self.expected))

    def _compared(self, requests: Sequence[Array]) -> Array:
        return compared(np.nan_to_num(np.concatenate(requests)), self._known, self.level)

    @cached_property
    def _counts(self) -> Array:
        """How many free values each step has."""
        return self._known[:, 1:].sum(1) if self.level == "top-k" else self._known[:, 0] * 1

    @cached_property
    def _variances(self) -> tuple[Array, float]:
        own = np.concatenate(self.noise)[:, 0] ** 2 * (1 if self.level == "top-k" else 2)
        return own, max(float(np.median(own)), (NEGLIGIBLE / 10) ** 2)

    @cached_property
    def weights(self) -> Array:
        return (self._counts > 0) / sum(self._variances)

    @cached_property
    def requests(self) -> Array:
        return np.repeat(np.arange(len(self.values)), [len(one) for one in self.values])

    def _unflattened(self, values: Array, weights: Array) -> Array:
        """Noise makes the oracle's best tokens less likely on the whole, which is no fault."""
        flat = self._compared(self.expected)
        return values - flat * (weights @ (values * flat).sum(1)) / (weights @ (flat**2).sum(1))

    @cached_property
    def residual(self) -> Array:
        return self._unflattened(self._compared(self.values), self.weights)

    def pulls(self) -> list[Array]:
        """By request, the weight of each value in a signature's product with the residual."""
        found = np.zeros(self._known.shape)
        columns = slice(1, None) if self.level == "top-k" else slice(1)
        found[:, columns] = (self.weights[:, None] * self.residual)[:, columns]
        return np.split(found, np.cumsum([len(one) for one in self.values])[:-1])

    def misfit(self, residual: Array) -> float:
        """The mean logarithm of its squares over a healthy run's: about nil for such a run."""
        own, usual = self._variances
        squares = (residual**2).sum(1) / np.maximum(self._counts, 1)
        return float(np.log((squares + usual) / (own + usual))[self._counts > 0].mean())

    def fit(self, signature: Sequence[Array]) -> Fit | None:
        """By weighted least squares. None if too few requests are moved by it."""
        moves = self._compared(signature)
        shares = self.weights * (moves**2).sum(1)
        moved = np.unique(self.requests[shares > 0])
        if len(moved) < _LEAST_REQUESTS:
            return None
        weights = self.weights / (1 + shares / (_DAMPING * shares[shares > 0].mean()))
        moves = self._unflattened(moves, weights)
        products = weights * (self._unflattened(self.residual, weights) * moves).sum(1)
        squares = weights * (moves**2).sum(1)
        size = products.sum() / squares.sum()
        above, below = (np.bincount(self.requests, each)[moved] for each in (products, squares))
        without = (products.sum() - above) / (squares.sum() - below)
        # The jackknife over requests. Where a few carry the fit it can be small by luck, so it is
        # never taken to be less than the error of independent steps.
        by_request = math.sqrt((len(moved) - 1) * without.var())
        by_step = np.linalg.norm(products - size * squares) / squares.sum()
        error = max(by_request, by_step)
        if self.phrases is not None:
            # Requests that write the same words after like prompts also round alike there.
            by_phrase = np.bincount(self.phrases, products - size * squares)
            error = max(error, np.linalg.norm(by_phrase) / squares.sum())
        # The rounding error of a healthy run, in multiples of the signature.
        rounding = math.sqrt(weights @ (self._variances[0] * self._counts) / squares.sum())
        error = math.hypot(error, _SHARED_ROUNDING * math.sqrt(self.shared_context) * rounding)
        typical = math.sqrt(squares.sum() / (weights @ self._counts))
        left = self.misfit(self.residual - size * moves)
        return Fit(size, error, len(moved), NEGLIGIBLE / typical, left)

    def explains(self, fit: Fit) -> bool:
        """Whether little is left of what these residuals have beyond a healthy run's."""
        return math.expm1(fit.left) <= max(math.expm1(self.misfit(self.residual)) / 4, _HEALTHY)


@dataclass(frozen=True)
class Direction:
    """`numbers` are the model's own, by probe. Healthy runs move along those `dropped` too."""

    residuals: Residuals
    fits: Mapping[str, Fit]
    numbers: Mapping[str, float]
    dropped: Sequence[str]
