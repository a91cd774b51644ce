"""The choices of experts in a forward pass. Every family's router makes them with `topk`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class Routing(TorchFunctionMode):
    """Keeps the choices in `made`. It repeats those `given`, or tips the gaps under `near_tie`."""

    def __init__(self, given: Sequence[Any] = (), near_tie: float = 0.0) -> None:
        super().__init__()
        self.made: list[Any] = []
        self._given: Iterator[Any] = iter(given)
        self._near_tie = near_tie

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        found = function(*args, **kwargs or {})
        if function not in (torch.topk, torch.Tensor.topk):
            return found
        scores, chosen = args[0], next(self._given, found.indices)
        if self._near_tie and chosen.shape[-1] < scores.shape[-1]:
            chosen = _tipped(scores, chosen.shape[-1], self._near_tie)
        self.made.append(chosen)
        return type(found)((scores.gather(-1, chosen), chosen))


def _tipped(scores: Any, k: int, near_tie: float) -> Any:
    """The best k, with the runner-up in place of the last where they all but tie."""
    logits = scores.log() if scores.min() >= 0 else scores
    known = logits.where(logits.isfinite(), torch.nan)
    spread = (known - known.nanmean(-1, keepdim=True)).square().nanmean(-1).sqrt()
    best, experts = logits.topk(k + 1)
    tied = best[..., k - 1] - best[..., k] < near_tie * spread
    experts[..., k - 1] = experts[..., k].where(tied, experts[..., k - 1])
    return experts[..., :k]
