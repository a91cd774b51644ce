"""Teacher forcing with the oracle: which rows share a batch, and their logits at each step.

A *path* is the sequence of tokens that a row is forced to generate.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ...core.sampling import OutputConfig, SamplingConfig
from ..transformers.batch import Row
from ..transformers.engine import Engine

# One pass may return the logits of this many positions, which is 1 GiB with the largest
# vocabularies. With a smaller one it may return more, up to this many values.
_MAX_LOGIT_POSITIONS, _MAX_LOGITS = 1024, 1 << 27
# By device, the number of tokens that take as long as the overhead of one pass.
_PASS_OVERHEAD_TOKENS = {"cpu": 8, "cuda": 64}
# By device, the size beyond which a larger batch is no faster for each token.
_MAX_BATCH_TOKENS = {"cpu": 1024, "cuda": 8192}
# Rows decode together only if their numbers of steps fall in the same bucket of this width.
_STEP_BUCKET = 64
_MAX_DECODING_ROWS = 256


def teacher_forced(row: Row, path: Sequence[int]) -> Row:
    """Return a copy of the row that generates exactly `path`, and reports each step's logprobs."""
    sampling = SamplingConfig(max_new_tokens=len(path), ignore_eos=True)
    output = OutputConfig(logprobs=row.request.output.logprobs or 0)
    return Row(replace(row.request, sampling=sampling, output=output, forced=path), row.prompt)


def padded_size(rows: Sequence[Row]) -> int:
    """Return the tokens in a batch of these rows once all have finished, padding included."""
    return len(rows) * max(len(row.tokens) + row.steps for row in rows)


def batches(
    engine: Engine, rows: Sequence[Row], passes: int | None, room: int = 0
) -> list[list[Row]]:
    """Group the rows into batches, padding only where that is quicker than another batch.

    `passes` is the number of forward passes that each batch will take, or None for one each step.
    With 0, no padding is allowed. A decoding batch of up to `room` tokens, outputs included, may
    exceed the engine's usual limits.
    """
    usual_rows = engine.max_batch_size
    if room > engine.max_num_tokens:
        engine = copy.copy(engine)
        engine.max_batch_size, engine.max_num_tokens = _MAX_DECODING_ROWS, room
    device = "cuda" if engine.model.device.type == "cuda" else "cpu"
    overhead = _PASS_OVERHEAD_TOKENS[device]
    vocabulary = engine.model.config.get_text_config().vocab_size
    logit_positions = max(_MAX_LOGIT_POSITIONS, _MAX_LOGITS // vocabulary)

    def is_efficient(group: Sequence[Row]) -> bool:
        """Return whether these rows are alike enough, and few enough, to share a batch."""
        lengths = [len(row.tokens) for row in group]
        steps = [row.steps for row in group]
        if passes is None:
            is_one_bucket = max(steps) // _STEP_BUCKET == min(steps) // _STEP_BUCKET
            fits = len(group) <= usual_rows or padded_size(group) <= room
            # In a batch, a row's steps take about half as long or less.
            return fits and is_one_bucket and _padding(lengths) <= overhead * sum(steps) / 2
        return (
            padded_size(group) <= _MAX_BATCH_TOKENS[device]
            and len(group) * max(steps) <= logit_positions
            and _padding(lengths) + _padding(steps) <= overhead * passes
        )

    ordered = sorted(rows, key=lambda row: (row.steps // _STEP_BUCKET, len(row.tokens), row.steps))
    return [[ordered[index] for index in group] for group in engine.groups(ordered, is_efficient)]


def _padding(lengths: Sequence[int]) -> int:
    """Return how many padding tokens it takes to bring all the lengths up to the longest."""
    return len(lengths) * max(lengths) - sum(lengths)


def in_one_pass(engine: Engine, rows: Sequence[Row], use_cache: bool = True) -> list[Any]:
    """Return each row's logits along its forced path, as [steps, vocabulary], from one pass."""
    batch = engine.batch([row.extended(row.request.forced[:-1]) for row in rows])
    batch.use_cache = use_cache
    logits = batch.prefill(max(row.steps for row in rows))
    return [row_logits[-row.steps :] for row, row_logits in zip(rows, logits, strict=True)]


class Prefill:
    """A batch of teacher-forced rows whose prompts have been run into the KV cache."""

    def __init__(self, engine: Engine, rows: Sequence[Row]) -> None:
        self._batch = engine.batch(rows)
        self._first_logits = self._batch.prefill()

    def path_logits(self, reusable: bool = False) -> list[Any]:
        """Run the forced paths in one more pass, and return each row's [steps, vocabulary] logits.

        With `reusable`, it works on a copy of the KV cache, so that it can be called again.
        """
        batch = copy.copy(self._batch)
        logits = self._first_logits
        inputs = [row.request.forced[:-1] for row in batch.rows]
        if any(inputs):
            if reusable:
                batch.cache = copy.deepcopy(batch.cache)
            logits = torch.cat([logits, batch.extend(inputs)], dim=1)
        return [row_logits[: row.steps] for row, row_logits in zip(batch.rows, logits, strict=True)]


def in_two_passes(engine: Engine, rows: Sequence[Row]) -> list[Any]:
    """Return each row's logits along its forced path, from a prefill and a pass on its KV cache."""
    return Prefill(engine, rows).path_logits()
