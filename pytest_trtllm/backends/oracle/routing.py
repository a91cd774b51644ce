"""Recording and overriding the experts that routers choose. Every family's router calls `topk`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class Routing(TorchFunctionMode):
    """A context that intercepts every `topk` call, and appends the chosen indices to `choices`.

    With `replayed`, the calls return those earlier choices in turn. With `near_tie`, they flip
    each choice whose margin is under that many standard deviations of the router's logits.
    """

    def __init__(self, replayed: Sequence[Any] = (), near_tie: float = 0.0) -> None:
        super().__init__()
        self.choices: list[Any] = []
        self._replayed: Iterator[Any] = iter(replayed)
        self._near_tie = near_tie

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if function not in (torch.topk, torch.Tensor.topk):
            return result
        scores = args[0]
        chosen = next(self._replayed, result.indices)
        if self._near_tie and chosen.shape[-1] < scores.shape[-1]:
            chosen = _flip_near_ties(scores, chosen.shape[-1], self._near_tie)
        self.choices.append(chosen)
        return type(result)((scores.gather(-1, chosen), chosen))


def _flip_near_ties(scores: Any, k: int, near_tie: float) -> Any:
    """Return each token's top-k experts, with the runner-up for the k-th where they nearly tie.

    They do if their logits differ by under `near_tie` standard deviations of the token's logits.
    Scores that are all non-negative are taken for probabilities.
    """
    logits = scores.log() if scores.min() >= 0 else scores
    finite = logits.where(logits.isfinite(), torch.nan)
    deviation = (finite - finite.nanmean(-1, keepdim=True)).square().nanmean(-1).sqrt()
    best, experts = logits.topk(k + 1)
    is_tied = best[..., k - 1] - best[..., k] < near_tie * deviation
    experts[..., k - 1] = experts[..., k].where(is_tied, experts[..., k - 1])
    return experts[..., :k]
