"""A gain on each head and matrix of the oracle, and the slope of a sum of logprobs in each."""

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
class Part:
    """With `heads`, the gains are on the inputs of the matrix that merges them."""

    layer: int
    name: str
    module: Any
    heads: int = 0

    @property
    def labels(self) -> list[str]:
        names = [f"head {head}" for head in range(self.heads)] or [self.name]
        return [f"layer {self.layer}, {name}" for name in names]

    def scaled(self, gains: Any) -> Any:
        """`gains` has one row for all, or for each of the batch, and a column for each label."""

        def times(values: Any) -> Any:
            width = values.shape[-1] // len(self.labels)
            pieces = values.reshape(len(gains), -1, len(self.labels), width)
            return (pieces * gains.to(values.device)[:, None, :, None]).reshape(values.shape)

        if self.heads:
            return self.module.register_forward_pre_hook(lambda _, args: times(args[0]))
        return self.module.register_forward_hook(
            lambda _, __, output: times(output) if torch.is_tensor(output) else None
        )


def parts(model: Any) -> Iterator[Part]:
    """An encoder's layers come first. A layer's experts count as one."""
    heads = model.config.get_text_config().num_attention_heads
    for index, layer in enumerate(anatomy.layers(model)):
        for merging in anatomy.attention_outputs(layer)[:1]:
            if anatomy.matrix(merging).shape[1] % heads == 0:
                yield Part(index, "", merging, heads)
        for name, module in layer.named_modules():
            *outer, own = name.split(".")
            if own == "experts" or (isinstance(module, anatomy.LINEARS) and "experts" not in outer):
                yield Part(index, name, module)


class Gains(ExitStack):
    """Gains of 1 for each row. Layers are run again for the gradient, so none holds its weights."""

    def __init__(self, model: Any, rows: int) -> None:
        super().__init__()
        self._gains = {p: torch.ones(rows, len(p.labels), requires_grad=True) for p in parts(model)}
        for part, gains in self._gains.items():
            self.enter_context(part.scaled(gains))
        for layer in anatomy.layers(model):
            self.callback(setattr, layer, "forward", layer.forward)
            layer.forward = partial(_run_again, layer.forward)

    def slopes(self, total: Any) -> Mapping[str, Sequence[float]]:
        """By label, for each row."""
        found = torch.autograd.grad(
            total, list(self._gains.values()), retain_graph=True, allow_unused=True
        )
        pairs = (
            (p, slopes) for p, slopes in zip(self._gains, found, strict=True) if slopes is not None
        )
        return {n: row for p, s in pairs for n, row in zip(p.labels, s.T.tolist(), strict=True)}


def _run_again(forward: Any, *args: Any, **named: Any) -> Any:
    return checkpoint(partial(forward, **named), *args, use_reentrant=False)
