"""Beam search for one request."""

from __future__ import annotations

from copy import copy
from typing import Any

import torch

from .batch import Batch
from .continuation import Continuation, top_logprobs


def search(batch: Batch, logits: Any, live: list[Continuation]) -> list[Continuation]:
    """`batch` has read the prompt and given `logits`. Returns the best beams first."""
    config = live[0].sampler.config
    width, k = config.beam_width, live[0].request.output.logprobs or 0

    def rank(beam: Continuation) -> float:
        return beam.total / len(beam.tokens) ** config.length_penalty

    finished: list[Continuation] = []
    while True:
        logprobs = logits.log_softmax(-1)
        grown, parents = [], []
        for place, (parent, token) in enumerate(_candidates(live, logits)):
            beam = copy(live[parent])
            beam.keep(token, logits[parent], *top_logprobs(logprobs[parent, None], [token], k))
            if beam.finish_reason is None:
                grown.append(beam)
                parents.append(parent)
            elif place < width:
                finished.append(beam)
            if len(grown) == width:
                break
        finished = sorted(finished, key=rank, reverse=True)[:width]
        full = len(finished) == width
        if not grown or (full and (config.early_stopping or rank(grown[0]) <= rank(finished[-1]))):
            return (finished + grown)[:width]
        live = grown
        batch.select(parents)
        logits = batch.step([beam.tokens[-1] for beam in live])


def _candidates(live: list[Continuation], logits: Any) -> list[tuple[int, int]]:
    """Enough (beam, token) pairs, best first, to fill the width even if some of them end."""
    sampler, config = live[0].sampler, live[0].sampler.config
    count = min((1 + max(1, len(sampler.end_ids))) * config.beam_width, logits.shape[1])
    scored = []
    for parent, beam in enumerate(live):
        scores = sampler.penalised(logits[parent], beam.tokens) - torch.logsumexp(logits[parent], 0)
        best = scores.topk(count)
        pairs = zip(best.values.tolist(), best.indices.tolist(), strict=True)
        for place, (score, token) in enumerate(pairs):
            # Later siblings pay, so that the beams do not all come from one parent.
            score -= config.beam_search_diversity_rate * place
            scored.append((beam.total + score, parent, token))
    return [(parent, token) for _, parent, token in sorted(scored, key=lambda s: -s[0])[:count]]
