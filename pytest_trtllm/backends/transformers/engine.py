"""A small batching engine around a transformers model.

transformers' `generate` cannot mix settings in a batch, has no presence or frequency penalty and
changes between releases, so the loop is ours. Planted faults subclass the classes that it uses.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ...core.generation import GenerationOutput, Request
from ..tokenizer import Tokenizer
from . import beams, longrope
from .batch import Batch, EncoderDecoderBatch, Row
from .continuation import Continuation, advance, pack_logits, top_logprobs
from .images import ImageInputs
from .sampler import Sampler
from .speech import SpeechBatch


class Engine:
    """Groups requests into padded batches, and decodes each batch to its end.

    `end_ids` are the model's end-of-sequence tokens. `adapters` applies LoRA, or is None: its `use`
    sets an adapter for each row, and its `gpu_slots` is the most that one batch may have.
    """

    max_batch_size = 32
    max_num_tokens = 8192
    tokens_per_block = 32
    kv_cache_tokens: int | None = None
    reports_cached_tokens = False
    sampler_class = Sampler
    continuation_class = Continuation

    def __init__(self, model: Any, tokenizer: Tokenizer, end_ids: Sequence[int], adapters: Any):
        self.model = model
        self.tokenizer = tokenizer
        self.end_ids = end_ids
        self.adapters = adapters
        self.rope_switch = longrope.switch_length(model.config)
        self.batch_class: type[Batch] = Batch
        self.takes_audio = model.config.model_type == "whisper"
        if self.takes_audio:
            self.batch_class = SpeechBatch
        elif model.config.is_encoder_decoder:
            self.batch_class = EncoderDecoderBatch
        elif self.rope_switch:
            self.batch_class = longrope.LongRopeBatch

    def row(self, request: Request) -> Row:
        """Return the request together with the token ids of its prompt."""
        return Row(request, self.tokenizer.prompt_ids(request))

    def batch(self, rows: Sequence[Row]) -> Batch:
        """Return a new batch of these rows, of the class that suits the model. Nothing runs yet."""
        batch = self.batch_class(self.model, rows, self.adapters)
        if rows[0].request.images:
            batch.images = ImageInputs(self.model, self.tokenizer.vision.inputs(rows[0].request))
        if isinstance(batch, SpeechBatch):
            batch.frontend = self.tokenizer.speech
        return batch

    def rope_regime(self, row: Row) -> longrope.Regime:
        """Return whether the row uses LongRoPE's short factors, its long ones, or crosses over.

        It is always "short" for a model without LongRoPE.
        """
        return longrope.regime(row, self.rope_switch)

    def runs_alone(self, row: Row) -> bool:
        """Return whether the row needs a batch of its own on this model.

        It does if it scores its prompt, uses beam search, has images or crosses LongRoPE's
        boundary.
        """
        has_images = bool(row.request.images)
        return row.needs_own_batch or has_images or self.rope_regime(row) == "crossing"

    def start(self, row: Row) -> Continuation:
        """Return the row's generation state before its first token, with a sampler of its own."""
        config = row.request.sampling
        end_ids = self.end_ids if config.end_id is None else (config.end_id,)
        penalised = row.request.prefix if self.model.config.is_encoder_decoder else row.tokens
        sampler = self.sampler_class(config, penalised, end_ids)
        return self.continuation_class(row.request, sampler, self.tokenizer.decode)

    @torch.no_grad()
    def run(self, requests: Sequence[Request]) -> list[GenerationOutput]:
        """Generate the requests' outputs, one batch after another, and return them in order."""
        rows = [self.row(request) for request in requests]
        outputs: dict[int, GenerationOutput] = {}
        for group in self.groups(rows):
            outputs.update(zip(group, self.run_batch([rows[i] for i in group]), strict=True))
        return [outputs[index] for index in range(len(rows))]

    def groups(
        self, rows: Sequence[Row], accepts: Callable[[Sequence[Row]], bool] = lambda rows: True
    ) -> Iterator[list[int]]:
        """Split the rows into batches, and yield the indices of each batch's rows.

        Compatible rows fill a batch in order, until the engine's limits or `accepts` refuse one.
        """
        # Rows are compatible if they have the same key.
        by_key: dict[tuple[int | None, int, str], list[int]] = {}
        for index, row in enumerate(rows):
            lone_index = index if self.runs_alone(row) else None
            # The decoder of an encoder-decoder model takes no padding.
            decoder_input = row.tokens if self.takes_audio else row.request.prefix
            length = len(decoder_input) if self.model.config.is_encoder_decoder else 0
            by_key.setdefault((lone_index, length, self.rope_regime(row)), []).append(index)
        for indices in by_key.values():
            group: list[int] = []
            for index in indices:
                enlarged = [rows[i] for i in (*group, index)]
                if group and not (self._fits_one_batch(enlarged) and accepts(enlarged)):
                    yield group
                    group = []
                group.append(index)
            yield group

    def _fits_one_batch(self, rows: Sequence[Row]) -> bool:
        """Return whether the rows are within a batch's limits on adapters, rows and tokens."""
        adapters = {row.request.adapter for row in rows} - {None}
        if self.adapters and len(adapters) > self.adapters.gpu_slots:
            return False
        padded_tokens = len(rows) * max(len(row.tokens) for row in rows)
        if self.takes_audio:
            padded_tokens += len(rows) * self.model.config.max_source_positions
        return len(rows) <= self.max_batch_size and padded_tokens <= self.max_num_tokens

    def run_batch(self, rows: Sequence[Row]) -> list[GenerationOutput]:
        """Prefill and decode the rows as one batch, and return the output of each."""
        batch = self.batch(rows)
        # A row that scores its prompt or uses beam search is the only one in its batch.
        first = rows[0]
        logits = batch.prefill(len(first.tokens) if first.scores_prompt else 1)
        wanted = first.request.output
        scores: dict[str, Any] = {}
        if wanted.context_logits:
            scores["context_logits"] = pack_logits(logits[0])
        if wanted.prompt_logprobs is not None:
            logprobs, k = logits[0, :-1].log_softmax(-1), wanted.prompt_logprobs
            scores["prompt_logprobs"] = top_logprobs(logprobs, first.tokens[1:], k)
        states = [self.start(row) for row in rows]
        if first.request.sampling.beam_width > 1:
            return [output_of(first, beams.search(batch, logits[:, -1], states), **scores)]
        decode(batch, logits[:, -1], states)
        return [output_of(row, [state], **scores) for row, state in zip(rows, states, strict=True)]


def output_of(row: Row, states: Sequence[Continuation], **fields: Any) -> GenerationOutput:
    """Return a row's output, with a beam for each of `states` and any further `fields`."""
    row_beams = [state.beam() for state in states]
    return GenerationOutput(prompt_token_ids=row.prompt, beams=row_beams, **fields)


def decode(
    batch: Batch,
    logits: Any,
    live: Sequence[Continuation],
    after_step: Callable[[Sequence[Continuation]], None] | None = None,
) -> None:
    """Append tokens to the `live` continuations, one for each row of `batch`, until all have ended.

    `logits` are the batch's latest. `after_step` is called with those that took part in each step.
    """
    while True:
        advance(logits, live)
        if after_step:
            after_step(live)
        unfinished = [index for index, state in enumerate(live) if not state.finish_reason]
        if not unfinished:
            return
        if len(unfinished) < len(live):
            batch.select(unfinished)
            live = [live[index] for index in unfinished]
        logits = batch.step([state.tokens[-1] for state in live])
