"""Damage to a matrix that is no plain gain, such as a transposed tile or a coarser rounding.

Such damage has a direction that nobody knows beforehand. It is learned from half of the requests,
as the gradient of their weighted errors in the whole matrix. If it is real, a step in that
direction explains some of the other half's errors too. If the errors are rounding noise, it does
not.

Two kinds are learned. `ChannelDamage` has a gain on each output channel, which few tokens can show.
`MatrixDamage` can be any change of the matrix, and so needs a larger fault.

The whole gradients of a large model would not fit in memory. So inputs and outputs are *folded*:
their channels get random signs, and are summed into fewer buckets. That blurs the direction, so a
model is folded only as far as it must be.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from ....core.parts import CHANNELS, DAMAGE, Part
from .sites import text_layers, times_sizes

# The most values that the directions of all matrices may have together, which is 2 GiB.
_MAX_VALUES = 1 << 29
_LEAST_WIDTH = 256
# A channel's scale counts as at least this share of the mean, so that a dead one is not blown up.
_LEAST_SCALE = 0.1
# Directions whose variance is over this many times the mean are damped. Those few carry what is
# systematic in a healthy engine's rounding, and are much the same in every layer.
_DAMPED_FROM = 1.0
# A channel whose score lies this many standard errors from zero counts half.
_HALF_WEIGHT_T = 3.0
_TINY = 1e-30


@cache
def _random_signs(channels: int, device: Any) -> Any:
    """Return a seeded sign for each channel. They are kept, as a copy to a GPU waits for it."""
    generator = torch.Generator().manual_seed(channels)
    return (2.0 * torch.randint(2, (channels,), generator=generator) - 1).to(device)


class _Folding:
    """A linear map from a tensor's channels to at most `width` buckets, fitted to a `sample`.

    Each channel is divided by its root mean square, or a few outlier channels would be all that
    the buckets contain.
    """

    def __init__(self, sample: Any, width: int) -> None:
        self._channels = sample.shape[-1]
        self._folds = math.ceil(self._channels / width)
        self._width = math.ceil(self._channels / self._folds)
        # Gradients can be so small that their squares would underflow.
        largest = sample.abs().max() + _TINY
        scales = (sample.reshape(-1, self._channels) / largest).square().mean(0).sqrt() * largest
        signs = _random_signs(self._channels, scales.device)
        self._factors = signs / (scales + _LEAST_SCALE * scales.mean() + _TINY)

    def fold(self, values: Any) -> Any:
        """Return the values as [tokens, buckets]."""
        scaled = values.reshape(-1, self._channels) * self._factors
        if self._folds == 1:
            return scaled
        padded = torch.nn.functional.pad(scaled, (0, self._folds * self._width - self._channels))
        return padded.view(-1, self._folds, self._width).sum(1)

    def unfold(self, buckets: Any) -> Any:
        """Apply the transpose of `fold`, which gives [tokens, channels]."""
        return buckets.repeat(1, self._folds)[:, : self._channels] * self._factors


class _Observe(torch.autograd.Function):
    """Passes a module's output on, and shows `observer` some values beside the output's gradient.

    The values are saved through autograd, so that activation checkpointing can drop them.
    """

    @staticmethod
    def forward(context: Any, output: Any, values: Any, observer: Any) -> Any:
        """Remember the values and the observer, and return a copy of the output."""
        context.save_for_backward(values)
        context.observer = observer
        return output.clone()

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        """Call the observer, and pass the gradient on unchanged."""
        context.observer(*context.saved_tensors, gradient)
        return gradient, None, None


class LearnedSite(ABC):
    """The site of some damage to one linear layer, in a direction that it learns first."""

    def __init__(self, part: Part, module: Any) -> None:
        self.parts = [part]
        self._module = module
        # The sum of all batches' evidence, which `finish` turns into the direction.
        self._direction: Any = None

    @property
    def is_learned(self) -> bool:
        """Whether any gradient has reached this matrix, so that it has a direction."""
        return self._direction is not None

    def learn(self, is_on: Callable[[], bool]) -> Any:
        """Learn from each backward pass for which `is_on()`.

        That applies to forward passes that are made before the returned context ends.
        """

        def add_evidence(observed: Any, gradient: Any) -> None:
            """Add one batch's evidence to the sum."""
            if is_on():
                step = self._evidence(observed, gradient.nan_to_num(0, 0, 0))
                self._direction = step + self._direction if self.is_learned else step

        def observe(_: Any, args: Any, output: Any) -> Any:
            """Return the module's output, connected to `add_evidence`."""
            observed = self._observed(args[0].detach(), output.detach())
            return _Observe.apply(output, observed, add_evidence)

        return self._module.register_forward_hook(observe)

    def apply(self, sizes: Any) -> Any:
        """Move the matrix by the size in the learned direction, until the returned context ends."""

        def add_change(_: Any, args: Any, output: Any) -> Any:
            """Return the module's output as the moved matrix would give it."""
            change = self._change(self._observed(args[0].detach(), output.detach()))
            return output + times_sizes(change.view(output.shape), sizes)

        return self._module.register_forward_hook(add_change)

    def finish(self) -> None:
        """Scale the learned direction so that scores in its size stay within float32's range."""
        self._direction /= self._direction.abs().max() + _TINY

    @abstractmethod
    def _observed(self, inputs: Any, output: Any) -> Any:
        """Return what the change depends on in a forward pass, with a row for each token."""

    @abstractmethod
    def _evidence(self, observed: Any, gradient: Any) -> Any:
        """Return what one batch adds to the sum, given the gradient in the module's output."""

    @abstractmethod
    def _change(self, observed: Any) -> Any:
        """Return how far a size of 1 moves the module's output, as [tokens, channels]."""


class MatrixDamage(LearnedSite):
    """Any change of a matrix, whose inputs and outputs are each folded into `width` buckets."""

    def __init__(self, part: Part, module: Any, width: int) -> None:
        super().__init__(part, module)
        self._width = width
        self._inputs: Any = None
        self._outputs: Any = None

    def _observed(self, inputs: Any, output: Any) -> Any:
        """Return the folded inputs."""
        self._inputs = self._inputs or _Folding(inputs, self._width)
        return self._inputs.fold(inputs)

    def _evidence(self, observed: Any, gradient: Any) -> Any:
        """Return the gradient in the folded matrix, with both sides' main directions damped."""
        self._outputs = self._outputs or _Folding(gradient, self._width)
        folded = self._outputs.fold(gradient)
        return _damped(_damped(observed.T @ folded, observed).T, folded)

    def _change(self, observed: Any) -> Any:
        """Return the direction's product with the folded inputs, unfolded."""
        return self._outputs.unfold(observed @ self._direction.T)


def _damped(matrix: Any, sample: Any) -> Any:
    """Return `matrix` divided from the left by the covariance of `sample`, as in ridge regression.

    The sample has a row for each token, and a column for each of the matrix's rows.
    """
    covariance = sample.T @ sample
    covariance /= _DAMPED_FROM * covariance.diagonal().mean() + _TINY
    covariance.diagonal().add_(1)
    # Unlike `cholesky` and `cholesky_solve`, these do not wait for the device.
    factor = torch.linalg.cholesky_ex(covariance).L
    halfway = torch.linalg.solve_triangular(factor, matrix, upper=False)
    return torch.linalg.solve_triangular(factor.T, halfway, upper=True)


class ChannelDamage(LearnedSite):
    """A gain on each output channel of a matrix."""

    def _observed(self, inputs: Any, output: Any) -> Any:
        """Return the module's output."""
        return output.reshape(-1, output.shape[-1])

    def _evidence(self, observed: Any, gradient: Any) -> Any:
        """Return a row with each channel's score, and a row with that score's variance."""
        products = observed * gradient.reshape(observed.shape)
        return torch.stack([products.sum(0), products.square().sum(0)])

    def finish(self) -> None:
        """Turn the channels' scores into gains, which are near zero unless a score stands out."""
        scores, variances = self._direction.double()
        # A gain on the whole matrix is another part.
        scores = scores - variances * scores.sum() / (variances.sum() + _TINY)
        weights = scores**2 / (scores**2 + _HALF_WEIGHT_T**2 * variances + _TINY)
        gains = weights * scores / (variances + _LEAST_SCALE * variances.mean() + _TINY)
        self._direction = gains.float()
        super().finish()

    def _change(self, observed: Any) -> Any:
        """Return each channel's output times its gain."""
        return observed * self._direction


def learned_sites(model: Any, memory: float) -> list[LearnedSite]:
    """Return a site of each kind of damage for each of the model's matrices outside its experts.

    Their directions together take at most `memory` bytes, unless that is very little.
    """
    matrices = [
        (layer, name, module) for layer in text_layers(model) for name, module in layer.matrices()
    ]
    values = min(_MAX_VALUES, memory / torch.float32.itemsize)
    width = max(_LEAST_WIDTH, math.isqrt(int(values / max(len(matrices), 1))))
    sites: list[LearnedSite] = []
    for layer, name, module in matrices:
        sites.append(MatrixDamage(layer.part(DAMAGE, name), module, width))
        sites.append(ChannelDamage(layer.part(CHANNELS, name), module))
    return sites
