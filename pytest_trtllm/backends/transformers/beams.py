"""Beam search for one request."""

from __future__ import annotations

from copy import copy
from typing import Any

import torch

from .batch import Batch
from .continuation import Continuation, top_logprobs


def search(batch: Batch, logits: Any, live: list[Continuation]) -> list[Continuation]:
    """Run beam search to its end, and return the beams, best first.

    `batch` has one row, whose prefill gave `logits`. `live` has that row's empty continuation.
    """
    config = live[0].sampler.config
    width = config.beam_width
    k = live[0].request.output.logprobs or 0

    def score(beam: Continuation) -> float:
        """Return the beam's cumulative logprob, normalised by the length penalty."""
        return beam.total / len(beam.tokens) ** config.length_penalty

    finished: list[Continuation] = []
    while True:
        logprobs = logits.log_softmax(-1)
        grown, parents = [], []
        for rank, (parent, token) in enumerate(_candidates(live, logits)):
            beam = copy(live[parent])
            [top] = top_logprobs(logprobs[parent, None], [token], k)
            beam.append(token, logits[parent], top)
            if beam.finish_reason is None:
                grown.append(beam)
                parents.append(parent)
            elif rank < width:
                finished.append(beam)
            if len(grown) == width:
                break
        finished = sorted(finished, key=score, reverse=True)[:width]
        if not grown:
            return finished
        if len(finished) == width and (
            config.early_stopping or score(grown[0]) <= score(finished[-1])
        ):
            return finished
        live = grown
        batch.select(parents)
        logits = batch.step([beam.tokens[-1] for beam in live])


def _candidates(live: list[Continuation], logits: Any) -> list[tuple[int, int]]:
    """Return the best ways to extend the beams, as pairs of a beam's index and a token, best first.

    There are enough to fill the beam width even if some of them end.
    """
    sampler = live[0].sampler
    config = sampler.config
    count = min((1 + max(1, len(sampler.end_ids))) * config.beam_width, logits.shape[1])
    totals = {}
    for parent, beam in enumerate(live):
        scores = sampler.penalised(logits[parent], beam.tokens) - torch.logsumexp(logits[parent], 0)
        best = scores.topk(count)
        siblings = zip(best.values.tolist(), best.indices.tolist(), strict=True)
        for rank, (score, token) in enumerate(siblings):
            # Later siblings are penalised, so that the beams do not all come from one parent.
            score -= config.beam_search_diversity_rate * rank
            totals[parent, token] = beam.total + score
    return sorted(totals, key=lambda candidate: -totals[candidate])[:count]
