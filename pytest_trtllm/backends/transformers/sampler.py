"""Choosing one request's next token, with TensorRT-LLM's meaning of each setting."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ...core.sampling import SamplingConfig

_DEFAULT_TOP_P_MIN = 1e-6


class Sampler:
    """The sampling state of one request: its random generator, and its top-p as that decays.

    Penalties count the tokens of `prompt` as seen. `end_ids` are banned until `min_length`.
    """

    def __init__(self, config: SamplingConfig, prompt: Sequence[int], end_ids: Sequence[int]):
        self.config = config
        self.prompt = prompt
        self.end_ids = end_ids
        self.top_p = config.top_p
        self.random = torch.Generator().manual_seed(config.seed or 0)

    def choose(self, logits: Any, generated: Sequence[int], best: int | None = None) -> int:
        """Return the next token after `generated`, greedily or by sampling, and update top-p.

        `best` is the argmax of `logits`, if the caller has already found it for a whole batch.
        """
        config = self.config
        scores = self.penalised(logits, generated)
        if config.greedy and scores is logits and best is not None:
            return best
        if config.greedy or not scores.max().isfinite():
            return int(scores.argmax())
        weights = self.probabilities(scores)
        if weights.is_cpu:
            token = int(torch.multinomial(weights, 1, generator=self.random))
        else:
            token = drawn_on_device(weights, self.random)
        if token == config.top_p_reset_ids:
            self.top_p = config.top_p
        elif self.top_p and config.top_p_decay:
            min_top_p = config.top_p_min or _DEFAULT_TOP_P_MIN
            self.top_p = max(self.top_p * config.top_p_decay, min_top_p)
        return token

    def penalised(self, logits: Any, generated: Sequence[int]) -> Any:
        """Return the logits after repetition, presence and frequency penalties, and `min_length`.

        If none applies, it is the very tensor that was passed in.
        """
        config = self.config
        logits = _with_penalties(
            logits,
            (self.prompt, generated),
            config.repetition_penalty,
            config.presence_penalty,
            config.frequency_penalty,
        )
        logits = _with_penalties(
            logits,
            (generated,),
            config.output_repetition_penalty,
            config.output_presence_penalty,
            config.output_frequency_penalty,
        )
        if len(generated) < config.min_length:
            logits = logits.clone()
            logits[list(self.end_ids)] = -torch.inf
        return logits

    def probabilities(self, scores: Any) -> Any:
        """Return each token's sampling weight, after temperature, top-k and then top-p.

        They are not renormalised after top-p.
        """
        scores = scores / (self.config.temperature or 1.0)
        if self.config.top_k:
            cutoff = scores.topk(min(self.config.top_k, len(scores))).values[-1]
            scores = scores.masked_fill(scores < cutoff, -torch.inf)
        probabilities = scores.softmax(0)
        if self.top_p is not None and self.top_p < 1:
            ranked, order = probabilities.sort(descending=True)
            # A GPU's order of summing varies, and every rank must cut at the same token.
            totals = ranked.cumsum(0, dtype=torch.float64).to(ranked.dtype)
            probabilities[order[totals - ranked >= self.top_p]] = 0
        return probabilities


def drawn_on_device(weights: Any, generator: Any) -> int:
    """Return an index that is drawn by its weight, with one number from the CPU's `generator`.

    `torch.multinomial` would draw a number on the CPU for each token of the vocabulary. For a batch
    that takes longer than an 8B model's step on a GPU.
    """
    totals = weights.cumsum(0, dtype=torch.float64)
    share = float(torch.rand((), dtype=torch.float64, generator=generator))
    return int(torch.searchsorted(totals, share * totals[-1], right=True))


def _with_penalties(
    logits: Any,
    histories: Sequence[Sequence[int]],
    repetition: float,
    presence: float,
    frequency: float,
) -> Any:
    """Return the logits after these penalties on the tokens in the `histories`.

    If no penalty is set, it is the very tensor that was passed in.
    """
    if repetition == 1 and not presence and not frequency:
        return logits
    tokens = [token for history in histories for token in history]
    seen = torch.tensor(tokens, dtype=torch.long, device=logits.device)
    counts = torch.bincount(seen, minlength=len(logits))
    lowered = torch.where(logits > 0, logits / repetition, logits * repetition)
    lowered -= presence + frequency * counts
    return torch.where(counts > 0, lowered, logits)
