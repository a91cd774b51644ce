"""Gains on the oracle's attention heads and matrices, and gradients with respect to them.

A gain multiplies the output of one head or matrix. `pytest-trtllm locate` compares an engine's
drift with the effect of each gain, to find which head or matrix is wrong.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from ..transformers import anatomy


@dataclass(frozen=True)
class GainSite:
    """A module whose output can be scaled, with its `name` inside the layer of index `layer`.

    If `heads` is not 0, the module is the attention's output projection, and has a gain on each
    head's share of its input instead.
    """

    layer: int
    name: str
    module: Any
    heads: int = 0

    @property
    def labels(self) -> list[str]:
        """Return a label for each gain here, such as "layer 3, head 5" or "layer 3, mlp.fc1"."""
        names = [f"head {head}" for head in range(self.heads)] or [self.name]
        return [f"layer {self.layer}, {name}" for name in names]

    def apply(self, gains: Any) -> Any:
        """Hook the module so that `gains` scale it, and return the hook's handle.

        `gains` has a column for each label, and a row for the whole batch or for each of its rows.
        """

        def scale(values: Any) -> Any:
            """Return the values with each label's slice of the last axis times its gain."""
            width = values.shape[-1] // len(self.labels)
            slices = values.reshape(len(gains), -1, len(self.labels), width)
            return (slices * gains.to(values.device)[:, None, :, None]).reshape(values.shape)

        if self.heads:
            return self.module.register_forward_pre_hook(lambda _, args: scale(args[0]))
        return self.module.register_forward_hook(
            lambda _, __, output: scale(output) if torch.is_tensor(output) else None
        )


def sites(model: Any) -> Iterator[GainSite]:
    """Yield each layer's attention heads, and then its linear layers, as places for gains.

    An encoder's layers come first. All the experts of a layer count as one site.
    """
    heads = model.config.get_text_config().num_attention_heads
    for index, layer in enumerate(anatomy.layers(model)):
        projections = anatomy.attention_outputs(layer)
        if projections and anatomy.matrix(projections[0]).shape[1] % heads == 0:
            yield GainSite(index, "", projections[0], heads)
        for name, module in layer.named_modules():
            *parents, last = name.split(".")
            is_plain_linear = isinstance(module, anatomy.LINEARS) and "experts" not in parents
            if last == "experts" or is_plain_linear:
                yield GainSite(index, name, module)


class Gains(ExitStack):
    """Puts a differentiable gain of 1 on every head and matrix, for each of a batch's `rows`.

    They stay until the exit. Layers are recomputed in the backward pass, so that the autograd
    graph keeps no layer's weights in memory.
    """

    def __init__(self, model: Any, rows: int) -> None:
        super().__init__()
        self._gains = {
            site: torch.ones(rows, len(site.labels), requires_grad=True) for site in sites(model)
        }
        for site, gains in self._gains.items():
            self.enter_context(site.apply(gains))
        for layer in anatomy.layers(model):
            self.callback(setattr, layer, "forward", layer.forward)
            layer.forward = partial(_checkpointed, layer.forward)

    def gradients(self, total: Any) -> Mapping[str, Sequence[float]]:
        """Return the gradient of the scalar `total` in each gain, by label and then by batch row.

        Gains that `total` does not depend on are left out.
        """
        by_site = torch.autograd.grad(
            total, list(self._gains.values()), retain_graph=True, allow_unused=True
        )
        by_label: dict[str, Sequence[float]] = {}
        for site, gradient in zip(self._gains, by_site, strict=True):
            if gradient is not None:
                by_label.update(zip(site.labels, gradient.T.tolist(), strict=True))
        return by_label


def _checkpointed(forward: Any, *args: Any, **kwargs: Any) -> Any:
    """Call `forward` with activation checkpointing, so that the backward pass runs it again."""
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)
