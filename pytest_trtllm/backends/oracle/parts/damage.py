"""Damage to a matrix that is no plain gain, such as a transposed tile or a coarser rounding.

Such damage has a direction that nobody knows beforehand. It is learned from half of the requests,
as the gradient of their weighted errors in the whole matrix. If it is real, a step in that
direction explains some of the other half's errors too. If the errors are rounding noise, it does
not.

The whole gradients of a large model would not fit in memory. So inputs and outputs are *folded*:
their channels get random signs, and are summed into fewer buckets. That blurs the direction, so a
model is folded only as far as it must be.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from ....core.parts import DAMAGE, Part
from .sites import text_layers, times_sizes

# The most values that the directions of all matrices may have together, which is 2 GiB.
_MAX_VALUES = 1 << 29
_LEAST_WIDTH = 256
# A channel's scale counts as at least this share of the mean, so that a dead one is not blown up.
_LEAST_SCALE = 0.1
_TINY = 1e-30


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
        generator = torch.Generator().manual_seed(self._channels)
        signs = 2 * torch.randint(2, (self._channels,), generator=generator) - 1
        self._factors = signs.to(scales) / (scales + _LEAST_SCALE * scales.mean() + _TINY)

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
    """Passes a module's output on, and shows `observer` its inputs beside the output's gradient.

    The inputs are saved through autograd, so that activation checkpointing can drop them.
    """

    @staticmethod
    def forward(context: Any, output: Any, inputs: Any, observer: Any) -> Any:
        """Remember the inputs and the observer, and return a copy of the output."""
        context.save_for_backward(inputs)
        context.observer = observer
        return output.clone()

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        """Call the observer, and pass the gradient on unchanged."""
        context.observer(*context.saved_tensors, gradient)
        return gradient, None, None


class Damage:
    """The site of the damage to one linear layer, in a direction that it learns first.

    Its inputs and its outputs are each folded into at most `width` buckets.
    """

    def __init__(self, part: Part, module: Any, width: int) -> None:
        self.parts = [part]
        self._module = module
        self._width = width
        self._inputs: Any = None
        self._outputs: Any = None
        self._direction: Any = None

    @property
    def is_learned(self) -> bool:
        """Whether any gradient has reached this matrix, so that it has a direction."""
        return self._direction is not None

    def learn(self, is_on: Callable[[], bool]) -> Any:
        """Add the matrix's gradient to the direction, in each backward pass for which `is_on()`.

        That applies to forward passes that are made before the returned context ends.
        """

        def add_gradient(folded_inputs: Any, gradient: Any) -> None:
            """Add one batch's gradient in the folded matrix to the direction."""
            if is_on():
                gradient = gradient.nan_to_num(0, 0, 0)
                self._outputs = self._outputs or _Folding(gradient, self._width)
                step = self._outputs.fold(gradient).T @ folded_inputs
                self._direction = step + self._direction if self.is_learned else step

        def observe(_: Any, args: Any, output: Any) -> Any:
            """Return the module's output, connected to `add_gradient`."""
            inputs = args[0].detach()
            self._inputs = self._inputs or _Folding(inputs, self._width)
            return _Observe.apply(output, self._inputs.fold(inputs), add_gradient)

        return self._module.register_forward_hook(observe)

    def apply(self, sizes: Any) -> Any:
        """Move the matrix by the size in the learned direction, until the returned context ends."""

        def add_change(_: Any, args: Any, output: Any) -> Any:
            """Return the module's output as the moved matrix would give it."""
            buckets = self._inputs.fold(args[0].detach()) @ self._direction.T
            return output + times_sizes(self._outputs.unfold(buckets).view(output.shape), sizes)

        return self._module.register_forward_hook(add_change)

    def normalise(self) -> None:
        """Scale the learned direction so that scores in its size stay within float32's range."""
        self._direction /= self._direction.abs().max() + _TINY


def damage_sites(model: Any, memory: float) -> list[Damage]:
    """Return a site of damage for each of the model's matrices outside its experts.

    Their directions together take at most `memory` bytes, unless that is very little.
    """
    matrices = [
        (layer.part(DAMAGE, name), module)
        for layer in text_layers(model)
        for name, module in layer.matrices()
    ]
    values = min(_MAX_VALUES, memory / torch.float32.itemsize)
    width = max(_LEAST_WIDTH, math.isqrt(int(values / max(len(matrices), 1))))
    return [Damage(part, module, width) for part, module in matrices]
