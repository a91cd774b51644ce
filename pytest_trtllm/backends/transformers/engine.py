"""A small batching engine around a transformers model.

`generate` cannot mix settings in a batch, has no presence or frequency penalty and changes between
releases, so the loop is ours. Planted faults replace the classes that it uses.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ...core.generation import GenerationOutput, Request
from ..tokenizer import Tokenizer
from . import beams, longrope
from .batch import Batch, EncoderDecoderBatch, Row
from .continuation import Continuation, advance, packed, top_logprobs
from .sampler import Sampler


class Engine:
    max_batch_size = 32
    max_num_tokens = 8192
    tokens_per_block = 32
    kv_cache_tokens: int | None = None
    reports_cached_tokens = False
    sampler_class = Sampler
    continuation_class = Continuation

    def __init__(self, model: Any, tokenizer: Tokenizer, end_ids: Sequence[int], adapters: Any):
        """`adapters` is from `lora`, or None: it can `use` one for each row, of `gpu` in all."""
        self.model = model
        self.tokenizer = tokenizer
        self.end_ids = end_ids
        self.adapters = adapters
        self.rope_switch = longrope.switch_length(model.config)
        self.batch_class: type[Batch] = Batch
        if model.config.is_encoder_decoder:
            self.batch_class = EncoderDecoderBatch
        elif self.rope_switch:
            self.batch_class = longrope.LongRopeBatch

    def row(self, request: Request) -> Row:
        return Row(request, self.tokenizer.prompt_ids(request))

    def batch(self, rows: Sequence[Row]) -> Batch:
        return self.batch_class(self.model, rows, self.adapters)

    def rope_regime(self, row: Row) -> longrope.Regime:
        return longrope.regime(row, self.rope_switch)

    def runs_alone(self, row: Row) -> bool:
        """Return whether the row needs a batch of its own."""
        return row.alone or self.rope_regime(row) == "crossing"

    def start(self, row: Row) -> Continuation:
        config = row.request.sampling
        end_ids = self.end_ids if config.end_id is None else (config.end_id,)
        seen = row.request.prefix if self.model.config.is_encoder_decoder else row.tokens
        sampler = self.sampler_class(config, seen, end_ids)
        return self.continuation_class(row.request, sampler, self.tokenizer.decode)

    @torch.no_grad()
    def run(self, requests: Sequence[Request]) -> list[GenerationOutput]:
        rows = [self.row(request) for request in requests]
        outputs: dict[int, GenerationOutput] = {}
        for group in self.groups(rows):
            outputs.update(zip(group, self.run_batch([rows[i] for i in group]), strict=True))
        return [outputs[index] for index in range(len(rows))]

    def groups(
        self, rows: Sequence[Row], suits: Callable[[Any], bool] = bool
    ) -> Iterator[list[int]]:
        """The indices of each batch, in order of arrival. `suits` may refuse the rows of one."""
        kinds: dict[tuple[int, int, str], list[int]] = {}
        for index, row in enumerate(rows):
            prefix = len(row.request.prefix) if self.model.config.is_encoder_decoder else 0
            kind = index if self.runs_alone(row) else -1, prefix, self.rope_regime(row)
            kinds.setdefault(kind, []).append(index)
        for indices in kinds.values():
            group: list[int] = []
            for index in indices:
                wider = [rows[i] for i in (*group, index)]
                if group and not (self._fit(wider) and suits(wider)):
                    yield group
                    group = []
                group.append(index)
            yield group

    def _fit(self, rows: Sequence[Row]) -> bool:
        adapters = {row.request.adapter for row in rows} - {None}
        if self.adapters and len(adapters) > self.adapters.gpu:
            return False
        padded = len(rows) * max(len(row.tokens) for row in rows)
        return len(rows) <= self.max_batch_size and padded <= self.max_num_tokens

    def run_batch(self, rows: Sequence[Row]) -> list[GenerationOutput]:
        batch, first = self.batch(rows), rows[0]
        logits = batch.prefill(len(first.tokens) if first.scored else 1)
        wanted, scores = first.request.output, dict[str, Any]()
        if wanted.context_logits:
            scores["context_logits"] = packed(logits[0])
        if (k := wanted.prompt_logprobs) is not None:
            logprobs = logits[0, :-1].log_softmax(-1)
            scores["prompt_logprobs"] = top_logprobs(logprobs, first.tokens[1:], k)
        results = [[self.start(row)] for row in rows]
        if first.request.sampling.beam_width > 1:
            results = [beams.search(batch, logits[:, -1], results[0])]
        else:
            decode(batch, logits[:, -1], [state for [state] in results])
        return [output(row, found, **scores) for row, found in zip(rows, results, strict=True)]


def output(row: Row, states: Sequence[Continuation], **more: Any) -> GenerationOutput:
    return GenerationOutput(prompt_token_ids=row.prompt, beams=[s.beam() for s in states], **more)


def decode(batch: Batch, logits: Any, live: Sequence[Continuation], after: Any = None) -> None:
    """Until all have ended. `batch` has given `logits`. `after` each step, it is told the rows."""
    while True:
        advance(logits, live)
        if after:
            after(live)
        if not (going := [index for index, state in enumerate(live) if not state.finish_reason]):
            return
        if len(going) < len(live):
            batch.select(going)
            live = [live[index] for index in going]
        logits = batch.step([state.tokens[-1] for state in live])
