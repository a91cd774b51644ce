"""Computing the oracle's outputs and logprobs for many rows, in few passes and resumably.

Greedy decoding of a long output often falls into a loop. Then the rest of the loop is *proposed*
and verified in one pass, as in speculative decoding, instead of being decoded step by step.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from typing import Any

from ...core.errors import EngineError
from ...core.generation import GenerationOutput, Logprobs, Request
from ...core.sampling import SamplingConfig
from ..transformers.batch import Row
from ..transformers.continuation import Continuation, top_logprobs
from ..transformers.engine import Engine, decode, output_of
from . import reading
from .jobs import BatchJob, Jobs, key_of

# Two logprobs count as the same within this. It is far above float32's noise, and far below the
# effect of any fault.
_LOGPROB_TOLERANCE = 2e-3
# A text that has repeated itself twice, and for this many tokens, will probably go on doing so.
_MIN_REPEATED_TOKENS = 16
# Each wrong proposal costs a pass over the whole row, so a row gets only this many.
_MAX_PROPOSALS = 3
# How often an unfinished decode is written to the journal, and which of its fields.
SAVE_SECONDS = 20.0
_SAVED_FIELDS = ("tokens", "logprobs", "chunks", "total", "finish_reason")
# The logprobs at each step of one row's output.
PathLogprobs = Sequence[Logprobs]


class Runs:
    """Runs rows through the oracle's model, which is in `dtype`, and stores results in `jobs`."""

    def __init__(self, engine: Engine, jobs: Jobs, dtype: str) -> None:
        self.engine = engine
        self.jobs = jobs
        self.dtype = dtype
        # By the id() of a row, its output up to where its last proposal was wrong.
        self._accepted: dict[int, Continuation] = {}

    def _run_batches(
        self,
        kind: str,
        rows: Sequence[Row],
        batches: Sequence[Sequence[Row]],
        run: Callable[[Sequence[Row]], Sequence[Any]],
    ) -> list[Any]:
        """Call `run` on each batch that has no stored results, and return the result of each row.

        `batches` partition `rows`. A result is stored under `kind`, the dtype and its row.
        """

        def keys(rows: Sequence[Row]) -> list[str]:
            """Return the key under which each row's result is stored."""
            return [key_of(kind, self.dtype, row) for row in rows]

        self.jobs.finish(
            [
                BatchJob(keys(batch), reading.padded_size(batch), partial(run, batch))
                for batch in batches
            ]
        )
        return [self.jobs.results[key] for key in keys(rows)]

    def score(self, kind: str, rows: Sequence[Row], from_cache: bool = False) -> list[PathLogprobs]:
        """Return each teacher-forced row's logprobs at every step, and store them under `kind`.

        They come from one pass with no padding. With `from_cache` they come from a prefill and a
        second pass on its KV cache, and batches may be padded.
        """
        logits_of = reading.in_two_passes if from_cache else reading.in_one_pass

        def score_batch(batch: Sequence[Row]) -> list[PathLogprobs]:
            """Return the logprobs of each row's top tokens and forced token, at every step."""
            return [
                top_logprobs(
                    logits.log_softmax(-1), row.request.forced, row.request.output.logprobs or 0
                )
                for row, logits in zip(batch, logits_of(self.engine, batch), strict=True)
            ]

        batches = reading.batches(self.engine, rows, passes=2 if from_cache else 0)
        return self._run_batches(kind, rows, batches, score_batch)

    def decoded_outputs(
        self, rows: Sequence[Row], room: int = 0, proposals: int = 0
    ) -> list[GenerationOutput]:
        """Decode the rows step by step in padded batches, and return each one's output.

        `room` is the most tokens in a batch, or 0 to keep the engine's own limit.

        If `proposals` is above 0, a row that has begun to repeat itself may be cut short.
        """
        batches = reading.batches(self.engine, rows, passes=None, room=room)
        decode_batch = partial(self._decode_batch, proposals)
        return self._run_batches(f"decode {proposals}", rows, batches, decode_batch)

    def _decode_batch(self, proposals: int, rows: Sequence[Row]) -> list[GenerationOutput]:
        """Decode one batch and return its outputs, resuming from the journal and saving to it.

        If `proposals` is above 0, a row that has begun to repeat itself may be cut short.
        """
        if not all(map(_is_resumable, rows)):
            return self.engine.run_batch(rows)
        key = key_of("unfinished", self.dtype, proposals, rows)
        last_saved = time.monotonic()
        saved_fields = self.jobs.journal.get(key, [{}] * len(rows))
        states = [
            replace(self._accepted.get(id(row)) or self.engine.start(row), **fields)
            for row, fields in zip(rows, saved_fields, strict=True)
        ]
        # Only on a CPU does a step with fewer rows take less time.
        stops_single_rows = self.engine.model.device.type == "cpu" and not self.jobs.shared_tokens

        def after_step(live: Sequence[Continuation]) -> None:
            """End repeating rows where that saves time, and save the batch if a save is due."""
            nonlocal last_saved
            if proposals:
                repeating = [state for state in live if _proposal(state.request, state.tokens)]
                if stops_single_rows or len(repeating) == len(live):
                    for state in repeating:
                        state.finish_reason = "length"
            if time.monotonic() - last_saved >= SAVE_SECONDS:
                self.jobs.journal[key] = [
                    {name: getattr(state, name) for name in _SAVED_FIELDS} for state in states
                ]
                last_saved = time.monotonic()

        unfinished = [index for index, state in enumerate(states) if not state.finish_reason]
        if unfinished:
            batch = self.engine.batch([rows[i].extended(states[i].tokens) for i in unfinished])
            decode(batch, batch.prefill()[:, 0], [states[i] for i in unfinished], after_step)
        if len(rows) == 1 and states[0].logprobs:
            # With no other row there is no padding, so it need not be scored again.
            forced_row = reading.teacher_forced(rows[0], states[0].tokens)
            self.jobs.store(key_of("truth", self.dtype, forced_row), states[0].logprobs)
        return [output_of(row, [state]) for row, state in zip(rows, states, strict=True)]

    def verified_outputs(
        self, rows: Sequence[Row], room: int = 0, proposals: int = _MAX_PROPOSALS
    ) -> list[GenerationOutput]:
        """Return each row's output, with logprobs that no padding has affected.

        Batched decoding only finds the tokens. One unpadded pass over them then checks the decode
        and gives the logprobs. `room` limits a decoding batch, as in `decoded_outputs`, and
        `proposals` is how many more times a repeating row may skip ahead.
        """
        if self.engine.model.config.is_encoder_decoder:
            # Such a decoder cannot resume rows of several lengths in one batch.
            proposals = 0
        outputs = dict(enumerate(self.decoded_outputs(rows, room, proposals)))
        forced_rows = {}
        for index, output in outputs.items():
            if output.logprobs and len(output.beams) == 1:
                tokens = (*output.token_ids, *_proposal(rows[index].request, output.token_ids))
                forced_rows[index] = reading.teacher_forced(rows[index], tokens)
        scores = self.score("truth", list(forced_rows.values()))
        diverging, proposed = [], []
        for index, logprobs in zip(forced_rows, scores, strict=True):
            path, beam = forced_rows[index].request.forced, outputs[index].beams[0]
            if _diverges(path, logprobs, beam.logprobs):
                diverging.append(index)
            elif len(path) > len(beam.token_ids):
                proposed.append(index)
                self._accept_proposal(rows[index], path, logprobs, len(beam.token_ids))
            else:
                outputs[index] = replace(outputs[index], beams=[replace(beam, logprobs=logprobs)])
        if proposed:
            unfinished = [rows[index] for index in proposed]
            resumed = self.verified_outputs(unfinished, room, proposals - 1)
            outputs.update(zip(proposed, resumed, strict=True))
        # One pass and a decode can rightly differ, as where RoPE depends on the length. The
        # reference is then a decode with no other rows.
        lone_rows = [rows[index] for index in diverging]
        lone_batches = [[row] for row in lone_rows]
        alone = self._run_batches("alone", lone_rows, lone_batches, partial(self._decode_batch, 0))
        outputs.update(zip(diverging, alone, strict=True))
        return list(outputs.values())

    def _accept_proposal(
        self, row: Row, path: Sequence[int], logprobs: PathLogprobs, decoded_tokens: int
    ) -> None:
        """Make the row's next decode resume after the part of `path` that greedy decoding gives.

        That is its first `decoded_tokens`, and the proposed ones for as long as each is the top-1.
        """
        state = self._accepted[id(row)] = self.engine.start(row)
        for token, step in zip(path, logprobs, strict=True):
            if len(state.tokens) >= decoded_tokens and step[token] < max(step.values()):
                break
            state.append(token, None, step)


def _is_resumable(row: Row) -> bool:
    """Return whether the row's decode can resume from its tokens and their logprobs alone."""
    needs_more_state = row.needs_own_batch or row.request.output.generation_logits
    return row.request.sampling.greedy and not needs_more_state


def _proposal(request: Request, tokens: Sequence[int]) -> Sequence[int]:
    """Return the request's remaining tokens, guessing that the loop at the end of `tokens` lasts.

    It is empty if `tokens` do not end in a loop, or the request is not plain greedy decoding of a
    fixed length with logprobs.
    """
    total = request.sampling.max_new_tokens
    is_plain = request.sampling == SamplingConfig(max_new_tokens=total, ignore_eos=True)
    if is_plain and request.output.logprobs and not request.forced:
        for period in range(1, len(tokens) // 3 + 1):
            repeated = max(_MIN_REPEATED_TOKENS, 2 * period)
            if tokens[-repeated:] == tokens[-repeated - period : -period]:
                return tuple(islice(cycle(tokens[-period:]), total - len(tokens)))
    return ()


def _diverges(path: Sequence[int], scored: PathLogprobs, decoded: PathLogprobs) -> bool:
    """Return whether one pass and decoding disagree on the logprob of any token of `path`.

    `decoded` may cover only its start. Raise EngineError if a scored logprob is not finite.
    """
    if not all(math.isfinite(step[token]) for token, step in zip(path, scored, strict=True)):
        raise EngineError(
            "the model's logits are NaN or infinite even in float32, so it cannot be a reference; "
            "check its weight files, or fetch them again"
        )
    return any(
        abs(scored_step[token] - decoded_step[token]) > _LOGPROB_TOLERANCE
        for token, scored_step, decoded_step in zip(path, scored, decoded, strict=False)
    )
