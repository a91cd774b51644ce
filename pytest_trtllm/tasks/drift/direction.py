"""The direction of drift, which shows a systematic bias.

Rounding errors have random signs, while a fault moves the logprobs the same way each time. So the
engine's signed errors, or *residuals*, are fitted to the *signature* of each known fault.

Arrays here have one row for each step, of five *gaps*: the log-odds of the oracle's token, and then
how far the logprob of each of its next four tokens lies from that token's. NaN stands for a value
that the engine did not report. An audit's rows are wider, as it stores nothing.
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
from ...gates.intervals import t_critical_value

Array = Any
# In nats. No change under this matters, whatever its cause.
NEGLIGIBLE = 1e-3
# Nearer to certainty, a stored logprob has too few digits for its log-odds.
_HIGHEST_LOGPROB = -1e-3
_MINIMUM_REQUESTS = 4
# A step with this many times the mean share of a signature counts half.
_DAMPING = 4
# The byte that stands for NaN in a packed array, and the one for its largest value.
_NAN_CODE, _LARGEST_CODE = -128, 127
# A run that rounds otherwise than the floor's may have squared errors that are this much larger.
_HEALTHY_EXCESS = 0.12
# A fault explains the residuals if at most this share of their excess is left without it.
_UNEXPLAINED_SHARE = 0.25
# Where requests share all of their context, the standard deviation of a healthy engine's error
# along a signature, as a fraction of its whole rounding error. More requests do not reduce it.
_SHARED_ROUNDING = 0.1


def packed(values: Array) -> list[Any]:
    """Compress an array for JSON, as its largest magnitude and one base64-coded byte a value.

    The bytes are on a square-root scale, which is finer near zero. NaN is kept.
    """
    largest = float(f"{np.nan_to_num(np.abs(values)).max(initial=0):.3g}") or 1.0
    codes = np.sign(values) * np.sqrt(np.abs(values) / largest).clip(0, 1) * _LARGEST_CODE
    data = np.nan_to_num(codes.round(), nan=_NAN_CODE).astype(np.int8).tobytes()
    return [largest, base64.b64encode(data).decode()]


def unpacked(stored: Sequence[Any], width: int = TOP_K) -> Array:
    """Return the array, with `width` columns, that was compressed to a magnitude and bytes."""
    largest, text = stored[0], stored[1]
    codes = np.frombuffer(base64.b64decode(text), np.int8).astype(float).reshape(-1, width)
    return np.where(codes == _NAN_CODE, np.nan, largest * codes * np.abs(codes) / _LARGEST_CODE**2)


def gaps(expected: Sequence[Logprobs], actual: Sequence[Logprobs], width: int = TOP_K) -> Array:
    """Return `actual`'s logprobs of the top tokens of `expected`, as a row of `width` gaps a step.

    A row has the first token's log-odds, and then each other token's logprob less the first's.
    What `actual` lacks is NaN, including whole rows if it has fewer steps.
    """
    rows = np.full((len(expected), width), np.nan)
    for row, tokens, step in zip(rows, expected, actual, strict=False):
        row[: len(tokens)] = [step.get(token, np.nan) for token in tokens]
    rows[~np.isfinite(rows)] = np.nan
    first = rows[:, 0].copy()
    rows -= first[:, None]
    first[first >= _HIGHEST_LOGPROB] = np.nan
    rows[:, 0] = first - np.log(-np.expm1(first))
    return rows


def residuals_of(
    expected: Sequence[Logprobs], actual: Sequence[Logprobs], width: int = TOP_K
) -> Array:
    """Return one request's signed errors, the engine's values less the oracle's, as a row a step.

    The values are the top token's log-odds, and each rival's logprob relative to the top token's.
    """
    return gaps(expected, actual, width) - gaps(expected, expected, width)


def _comparable(values: Array, is_known: Array, level: str) -> Array:
    """Return the part of each row of gaps that this level of evidence can compare.

    For "top-k" that is the tokens' values about their mean, and otherwise only the log-odds.
    Values that are not known become zero.
    """
    if level != "top-k":
        return np.where(is_known[:, :1], values[:, :1], 0.0)
    # The first token is at no distance from itself.
    steps = len(is_known)
    is_known = np.column_stack([np.ones(steps, bool), is_known[:, 1:]])
    values = np.where(is_known, np.column_stack([np.zeros(steps), values[:, 1:]]), 0.0)
    return is_known * (values - values.sum(1, keepdims=True) / is_known.sum(1, keepdims=True))


def noise_of(runs: Sequence[Array]) -> Array:
    """Return, as a column by step, the root mean square of several runs' top-k residuals."""
    squares = sum(np.square(_comparable(run, ~np.isnan(run), "top-k")).sum(1) for run in runs)
    counts = sum((~np.isnan(run[:, 1:])).sum(1) for run in runs)
    return np.sqrt(squares / np.maximum(counts, 1))[:, None]


@dataclass(frozen=True)
class Fit:
    """The least-squares fit of an engine's residuals to one fault's signature.

    The residuals are about `size` times the signature, with the standard error `error`.
    `requests` counts those that the signature moves. A size under `negligible` changes the logprobs
    too little to matter. `left` is the misfit that remains without the fitted part; lower is
    better.
    """

    size: float
    error: float
    requests: int
    negligible: float
    left: float

    def limit(self, least: float, alpha: float) -> float:
        """Return the fitted coefficient above which the true one significantly exceeds `least`.

        The coefficient is the size of the fault. `alpha` is the one-sided probability of a false
        alarm. `least` counts as no less than the size that would move logprobs by 0.001 nats.
        """
        return max(least, self.negligible) + t_critical_value(self.requests - 1, alpha) * self.error


@dataclass(frozen=True)
class Residuals:
    """An engine's signed errors against the oracle, to which fault signatures can be fitted.

    `values`, the oracle's gaps in `expected`, and the `noise` of healthy runs have one array for
    each request. `level` is the level of evidence. `shared_context` and `phrases` are from
    `sharing`: they say how far the requests are alike, and so are not independent evidence.
    """

    values: Sequence[Array]
    expected: Sequence[Array]
    noise: Sequence[Array]
    level: str
    shared_context: float = 0.0
    phrases: Sequence[int] | None = None

    @cached_property
    def _is_known(self) -> Array:
        """A mask, over all requests' steps, of the gaps that both the engine and oracle gave."""
        return ~np.isnan(np.concatenate(self.values) + np.concatenate(self.expected))

    def _stacked(self, requests: Sequence[Array]) -> Array:
        """Join the requests' arrays into one, keeping what the level of evidence can compare."""
        return _comparable(np.nan_to_num(np.concatenate(requests)), self._is_known, self.level)

    @cached_property
    def _degrees_of_freedom(self) -> Array:
        """The number of independent known values at each step."""
        if self.level == "top-k":
            return self._is_known[:, 1:].sum(1)
        return self._is_known[:, 0].astype(int)

    @cached_property
    def _step_variances(self) -> Array:
        """The variance of one value's rounding error at each step, in a healthy run."""
        # The log-odds are a difference of two logits, and so have twice the variance.
        logits = 1 if self.level == "top-k" else 2
        return np.concatenate(self.noise)[:, 0] ** 2 * logits

    @cached_property
    def _typical_variance(self) -> float:
        """The median of the steps' rounding variances, but never quite zero."""
        return max(float(np.median(self._step_variances)), (NEGLIGIBLE / 10) ** 2)

    @cached_property
    def weights(self) -> Array:
        """Each step's weight in a fit: about its inverse variance, or zero if it has no values."""
        return (self._degrees_of_freedom > 0) / (self._step_variances + self._typical_variance)

    @cached_property
    def _request_of_step(self) -> Array:
        """The index of the request that each step belongs to, over all requests' steps."""
        return np.repeat(np.arange(len(self.values)), [len(request) for request in self.values])

    def _without_flattening(self, values: Array, weights: Array) -> Array:
        """Return the values without their component along a change of temperature.

        Noise makes the oracle's best tokens less likely on the whole, which is no fault.
        """
        oracle = self._stacked(self.expected)
        product = weights @ (values * oracle).sum(1)
        return values - oracle * product / (weights @ (oracle**2).sum(1))

    @cached_property
    def residual(self) -> Array:
        """All requests' comparable errors in one array, without a mere change of temperature."""
        return self._without_flattening(self._stacked(self.values), self.weights)

    def pulls(self) -> list[Array]:
        """Return, by request, the weighted residual of each gap.

        Multiplied by a signature and summed, these give the signature's product with the residual.
        """
        weighted = np.zeros(self._is_known.shape)
        columns = slice(1, None) if self.level == "top-k" else slice(1)
        weighted[:, columns] = (self.weights[:, None] * self.residual)[:, columns]
        return np.split(weighted, np.cumsum([len(request) for request in self.values])[:-1])

    def misfit(self, residual: Array) -> float:
        """Return the mean log ratio of a residual's squares to a healthy run's, over the steps.

        It is about zero for a residual that is only rounding.
        """
        squares = (residual**2).sum(1) / np.maximum(self._degrees_of_freedom, 1)
        typical = self._typical_variance
        log_ratios = np.log((squares + typical) / (self._step_variances + typical))
        return float(log_ratios[self._degrees_of_freedom > 0].mean())

    def fit(self, signature: Sequence[Array]) -> Fit | None:
        """Fit the residuals to a fault's signature, by weighted least squares.

        The signature has an array for each request. Return None if it moves fewer than four.
        """
        changes = self._stacked(signature)
        shares = self.weights * (changes**2).sum(1)
        moved_requests = np.unique(self._request_of_step[shares > 0])
        if len(moved_requests) < _MINIMUM_REQUESTS:
            return None
        weights = self.weights / (1 + shares / (_DAMPING * shares[shares > 0].mean()))
        changes = self._without_flattening(changes, weights)
        products = weights * (self._without_flattening(self.residual, weights) * changes).sum(1)
        squares = weights * (changes**2).sum(1)
        size = products.sum() / squares.sum()
        error = self._standard_error(products, squares, weights, moved_requests)
        typical_change = math.sqrt(squares.sum() / (weights @ self._degrees_of_freedom))
        misfit = self.misfit(self.residual - size * changes)
        return Fit(size, error, len(moved_requests), NEGLIGIBLE / typical_change, misfit)

    def _standard_error(
        self, products: Array, squares: Array, weights: Array, moved_requests: Array
    ) -> float:
        """Return the standard error of a fitted size, allowing for requests that are alike.

        The size is the sum of the steps' `products` divided by the sum of their `squares`.
        """
        size = products.sum() / squares.sum()
        request_products = np.bincount(self._request_of_step, products)[moved_requests]
        request_squares = np.bincount(self._request_of_step, squares)[moved_requests]
        leave_one_out = (products.sum() - request_products) / (squares.sum() - request_squares)
        # The jackknife over requests. Where a few carry the fit it can be small by luck, so it is
        # never taken to be less than the error of independent steps.
        by_request = math.sqrt((len(moved_requests) - 1) * leave_one_out.var())
        by_step = np.linalg.norm(products - size * squares) / squares.sum()
        error = max(by_request, by_step)
        if self.phrases is not None:
            # Requests that write the same words after like prompts also round alike there.
            by_phrase = np.bincount(self.phrases, products - size * squares)
            error = max(error, np.linalg.norm(by_phrase) / squares.sum())
        # The rounding error of a healthy run, in multiples of the signature.
        variance = weights @ (self._step_variances * self._degrees_of_freedom)
        rounding = math.sqrt(variance / squares.sum())
        return math.hypot(error, _SHARED_ROUNDING * math.sqrt(self.shared_context) * rounding)

    @property
    def rounding_share(self) -> float:
        """About the share of the residuals' variance that a healthy run has too."""
        # `misfit` adds a healthy variance to both sides of its ratio.
        return 1 / max(2 * math.exp(self.misfit(self.residual)) - 1, 1)

    def explains(self, fit: Fit) -> bool:
        """Return whether a fitted fault accounts for most of the error beyond a healthy run's."""
        excess = math.expm1(self.misfit(self.residual))
        return math.expm1(fit.left) <= max(_UNEXPLAINED_SHARE * excess, _HEALTHY_EXCESS)


@dataclass(frozen=True)
class Direction:
    """A run's residuals, and their fits to the fault signatures, by the name of the probe.

    `model_values` has the model's own value of what each probe changes, such as its RoPE base.
    The probes in `dropped` were not fitted, as healthy runs move along their signatures too.
    """

    residuals: Residuals
    fits: Mapping[str, Fit]
    model_values: Mapping[str, float]
    dropped: Sequence[str]
