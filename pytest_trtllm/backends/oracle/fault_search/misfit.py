"""How far a run of the model is from an engine's logprobs, and the step that brings it nearer.

*Values* are an array with a row for each step. Where the engine reported several tokens, the row
has their logprobs less their mean. Where it reported one, it has that token's log-odds. Unused
columns are zero. Rounding errors have heavy tails, so every statistic here is a robust one.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

Array = Any
# In nats squared. Smaller errors are float32's own.
_LEAST_VARIANCE = 1e-10
_REWEIGHTINGS = 6
# The independent values of a step with five tokens. With fewer, its squared error scatters more, so
# it must lie further above the median to count for less.
_FULL_FREEDOM = 4
# A step with this many times the mean share of a fault's effect counts half. A routing flip that
# the fault happens to cause would otherwise decide the fit.
_DAMPING = 4
# Part of a healthy engine's rounding error is common to all requests, as is that of its RoPE
# tables. This is its standard deviation along a fault's effect, as a fraction of the whole error.
_SYSTEMATIC_ROUNDING = 0.05


class LineFit(NamedTuple):
    """The best place on the line through two runs, 0 at one and 1 at the other, and its error."""

    place: float
    standard_error: float


@dataclass(frozen=True)
class Observed:
    """An engine's `values`, with each step's request and its number of independent values."""

    values: Array
    requests: Array
    freedom: Array

    def step_errors(self, run: Array) -> Array:
        """Return each step's mean squared difference between the engine's values and a run's."""
        return self._mean_squares(self.values - run)

    def misfit(self, run: Array) -> float:
        """Return a robust variance of the engine's values about those of a run of the model.

        A mere change of temperature does not count: any noise flattens the top logprobs, so two
        unrelated faults would seem to explain each other.
        """
        residual = self.values - run
        residual = _without(residual, run, self._weights(residual))
        return math.exp(-np.log(self._weights(residual)).mean())

    def line_fit(self, run: Array, other: Array) -> LineFit:
        """Return the place on the line from `run` to `other` that is nearest to the engine.

        The standard error is infinite if the two runs differ in fewer than two requests.
        """
        residual, effect = self.values - run, other - run
        moved = np.unique(self.requests[self._mean_squares(effect) > _LEAST_VARIANCE / 100])
        if len(moved) < 2:
            return LineFit(0.0, math.inf)
        remainder = residual
        for _ in range(_REWEIGHTINGS):
            robust_weights = self._weights(remainder)
            shares = robust_weights * (effect**2).sum(1)
            weights = robust_weights / (1 + shares / (_DAMPING * shares[shares > 0].mean()))
            target, slope = (_without(values, run, weights) for values in (residual, effect))
            products, squares = weights * (target * slope).sum(1), weights * (slope**2).sum(1)
            place = products.sum() / squares.sum()
            remainder = target - place * slope

        # The jackknife over requests, but never less than the error of independent steps.
        request_products = np.bincount(self.requests, products)[moved]
        request_squares = np.bincount(self.requests, squares)[moved]
        leave_one_out = (products.sum() - request_products) / (squares.sum() - request_squares)
        by_request = math.sqrt((len(moved) - 1) * leave_one_out.var())
        by_step = np.linalg.norm(products - place * squares) / squares.sum()
        # Those take the weights as fixed. But the weights favour the steps that agree with the fit,
        # which makes it look more certain by this factor, as in an M-estimator's sandwich variance.
        feedback = 2 * weights * robust_weights * (remainder * slope).sum(1) ** 2 / self.freedom
        sampling = max(by_request, by_step) / max(1 - feedback.sum() / squares.sum(), 0.1)
        whole_error = math.sqrt(weights @ (remainder**2).sum(1) / squares.sum())
        error = math.hypot(sampling, _SYSTEMATIC_ROUNDING * whole_error)
        return LineFit(float(place), error)

    def _mean_squares(self, values: Array) -> Array:
        """Return each step's sum of squares over its number of independent values."""
        return (values**2).sum(1) / self.freedom

    def _weights(self, residual: Array) -> Array:
        """Return each step's weight: one over the sum of its own and a typical squared error."""
        squares = self._mean_squares(residual)
        typical = max(np.median(squares), _LEAST_VARIANCE)
        return 1 / (squares + typical * _FULL_FREEDOM / self.freedom)


def _without(values: Array, direction: Array, weights: Array) -> Array:
    """Return the values less their weighted projection on `direction`."""
    length = max(weights @ (direction**2).sum(1), _LEAST_VARIANCE)
    return values - direction * (weights @ (values * direction).sum(1)) / length
