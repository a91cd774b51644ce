"""An engine's signed errors, weighted so that no single step can decide a fit."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from ..drift.direction import Array, Residuals


class Errors(Residuals):
    """Residuals with the further sums that a search among many parts needs."""

    @classmethod
    def of(cls, residuals: Residuals) -> Errors:
        """Return the same residuals as an object of this class."""
        return cls(
            residuals.values,
            residuals.expected,
            residuals.noise,
            residuals.level,
            residuals.shared_context,
            residuals.phrases,
        )

    @cached_property
    def robust(self) -> Errors:
        """These errors, with each step weighted by its own error instead of a healthy run's.

        Rounding errors have heavy tails, as where an expert flips, and this bounds each step's
        influence. It suits the question whether a fault is there. It understates the fault's size.
        """
        squares = (self._stacked(self.values) ** 2).sum(1) / np.maximum(self._degrees_of_freedom, 1)
        # `noise` is that of one logit, and the log-odds are a difference of two.
        logits = 1 if self.level == "top-k" else 2
        return replace(self, noise=self._by_request(np.sqrt(squares / logits)[:, None]))

    def _by_request(self, steps: Array) -> list[Array]:
        """Split an array that has a row for each step of all requests into one for each request."""
        return np.split(steps, np.cumsum([len(request) for request in self.values])[:-1])

    def only(self, indices: Sequence[int]) -> Errors:
        """Return the errors of the requests with these indices, which must be ascending."""
        phrases = None
        if self.phrases is not None:
            phrases = np.asarray(self.phrases)[np.isin(self._request_of_step, indices)].tolist()
        return replace(
            self,
            values=[self.values[index] for index in indices],
            expected=[self.expected[index] for index in indices],
            noise=[self.noise[index] for index in indices],
            phrases=phrases,
        )

    def minus(self, effect: Sequence[Array]) -> Errors:
        """Return the errors that are left once an effect, given by request, is taken out."""
        left = [values - change for values, change in zip(self.values, effect, strict=True)]
        return replace(self, values=left)

    @cached_property
    def energy(self) -> float:
        """The weighted sum of the squared errors."""
        return float(self.weights @ (self.residual**2).sum(1))

    @property
    def excess(self) -> float:
        """About what share of the errors' variance is beyond a healthy run's."""
        return max(0.0, -math.expm1(-self.misfit(self.residual)))

    @cached_property
    def total_weight(self) -> float:
        """The sum of the weights of all independent values."""
        return float(self.weights @ self._degrees_of_freedom)

    def _square(self, effect: Sequence[Array]) -> tuple[Array, float]:
        """Return an effect's comparable values without flattening, and their weighted square."""
        changes = self._without_flattening(self._stacked(effect), self.weights)
        return changes, float(self.weights @ (changes**2).sum(1))

    def share(self, effect: Sequence[Array]) -> float:
        """Return the share of the errors' variance, from 0 to 1, that the effect can explain."""
        changes, square = self._square(effect)
        product = float(self.weights @ (changes * self.residual).sum(1))
        return product**2 / (square * self.energy) if square * self.energy else 0.0

    def size_for_share(self, effect: Sequence[Array], share: float) -> float:
        """Return the multiple of the effect that would explain this share of the variance."""
        _, square = self._square(effect)
        return math.sqrt(share * self.energy / square) if square else math.inf

    def null_pulls(self) -> list[Array]:
        """Return random weights in the form of `pulls`, the same on every call.

        The square of their product with any effect is, on average, that effect's weighted square.
        """
        noise = np.random.default_rng(0).choice((-1.0, 1.0), self._is_known.shape)
        if self.level == "top-k":
            # That was a value for each token. Gaps are differences from the first token's.
            noise -= noise[:, :1]
        noise /= np.sqrt(np.where(self.weights > 0, self.weights, 1.0))[:, None]
        return replace(self, values=self._by_request(noise)).pulls()
