"""A small batching engine around a transformers model.

`generate` cannot mix settings in a batch, has no presence or frequency penalty and changes between
releases, so the loop is ours. Planted faults replace the classes that it uses.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ...core.generation import GenerationOutput, Request
from ..tokenizer import Tokenizer
from . import beams
from .batch import Row, batch_class
from .continuation import Continuation, packed, top_logprobs
from .lora.slots import Slots
from .sampler import Sampler


class Engine:
    tokens_per_block = 32
    kv_cache_tokens: int | None = None
    reports_cached_tokens = False

    def __init__(
        self,
        model: Any,
        tokenizer: Tokenizer,
        end_ids: Sequence[int],
        max_batch_size: int,
        max_num_tokens: int,
    ) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.end_ids = end_ids
        self.max_batch_size = max_batch_size
        self.max_num_tokens = max_num_tokens
        self.batch_class = batch_class(model)
        self.sampler_class = Sampler
        self.continuation_class = Continuation
        self.adapters: Slots | None = None

    def row(self, request: Request) -> Row:
        return Row(request, self.tokenizer.prompt_ids(request))

    @torch.no_grad()
    def run(self, requests: Sequence[Request]) -> list[GenerationOutput]:
        rows = [self.row(request) for request in requests]
        outputs: dict[int, GenerationOutput] = {}
        for group in self.groups(rows):
            outputs.update(zip(group, self._run_batch([rows[i] for i in group]), strict=True))
        return [outputs[index] for index in range(len(rows))]

    def groups(self, rows: Sequence[Row]) -> Iterator[list[int]]:
        """The indices of each batch, in order of arrival."""
        kinds: dict[tuple[int, int], list[int]] = {}
        for index, row in enumerate(rows):
            alone = row.request.sampling.beam_width > 1 or _scores_prompt(row.request)
            prefix = len(row.request.prefix) if self.model.config.is_encoder_decoder else 0
            kinds.setdefault((index if alone else -1, prefix), []).append(index)
        for indices in kinds.values():
            group: list[int] = []
            for index in indices:
                if group and not self.fits([rows[i] for i in (*group, index)]):
                    yield group
                    group = []
                group.append(index)
            yield group

    def fits(self, rows: Sequence[Row]) -> bool:
        """Whether these can be one batch."""
        adapters = {row.request.adapter for row in rows} - {None}
        if self.adapters and len(adapters) > self.adapters.gpu:
            return False
        padded = len(rows) * max(len(row.tokens) for row in rows)
        return len(rows) <= self.max_batch_size and padded <= self.max_num_tokens

    def _run_batch(self, rows: Sequence[Row]) -> list[GenerationOutput]:
        batch = self.batch_class(self.model, rows)
        first = rows[0]
        logits = batch.prefill(len(first.tokens) if _scores_prompt(first.request) else 1)
        extras = _prompt_scores(first, logits[0])
        states, samplers = zip(*map(self._start, rows), strict=True)
        if first.request.sampling.beam_width > 1:
            results = [beams.search(batch, logits[:, -1], states[0], samplers[0])]
        else:
            self._decode(batch, logits[:, -1], list(zip(states, samplers, strict=True)))
            results = [[state] for state in states]
        return [
            GenerationOutput(prompt_token_ids=row.prompt, beams=[b.beam() for b in found], **extras)
            for row, found in zip(rows, results, strict=True)
        ]

    def _start(self, row: Row) -> tuple[Continuation, Sampler]:
        config = row.request.sampling
        end_ids = self.end_ids if config.end_id is None else (config.end_id,)
        seen = row.request.prefix if self.model.config.is_encoder_decoder else row.tokens
        state = self.continuation_class(row.request, end_ids, self.tokenizer.decode)
        return state, self.sampler_class(config, seen, end_ids)

    @staticmethod
    def _decode(batch: Any, logits: Any, live: list[tuple[Continuation, Sampler]]) -> None:
        while True:
            advance(logits, live)
            going = [index for index, (state, _) in enumerate(live) if not state.finish_reason]
            if not going:
                return
            if len(going) < len(live):
                batch.select(going)
                live = [live[index] for index in going]
            logits = batch.step([state.tokens[-1] for state, _ in live])


def advance(logits: Any, live: Sequence[tuple[Continuation, Sampler]]) -> None:
    """Give each row its next token. Each read of a GPU waits for it, so all rows share one."""
    logprobs, rows = logits.log_softmax(-1), logits.unbind()
    tokens = [
        sampler.choose(row, state.tokens, best)
        for (state, sampler), row, best in zip(live, rows, logits.argmax(-1).tolist(), strict=True)
    ]
    k = max(state.request.output.logprobs or 0 for state, _ in live)
    tops = top_logprobs(logprobs, tokens, k)
    for (state, _), token, row, top in zip(live, tokens, rows, tops, strict=True):
        state.keep(token, row, top)


def _scores_prompt(request: Request) -> bool:
    return request.output.context_logits or request.output.prompt_logprobs is not None


def _prompt_scores(row: Row, logits: Any) -> dict[str, Any]:
    wanted = row.request.output
    found: dict[str, Any] = {}
    if wanted.context_logits:
        found["context_logits"] = packed(logits)
    if wanted.prompt_logprobs is not None:
        logprobs = logits[:-1].log_softmax(-1)
        found["prompt_logprobs"] = top_logprobs(logprobs, row.tokens[1:], wanted.prompt_logprobs)
    return found
