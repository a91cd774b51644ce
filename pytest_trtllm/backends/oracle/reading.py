"""Reading given paths with the oracle: which rows share a batch, and their logits at each step."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ...core.sampling import OutputConfig, SamplingConfig
from ..transformers.batch import Row
from ..transformers.engine import Engine

# Bounds the logits of one pass: 1 GiB with the largest vocabularies.
_MOST_STEPS = 1024
# By device: the tokens that take as long as starting a pass, and the most that one gains from.
_PASS = {"cpu": (8, 1024), "cuda": (64, 8192)}
# Rows that decode for much longer than others get batches of their own.
_LIKE_STEPS = 64


def forcing(row: Row, path: Sequence[int]) -> Row:
    """The row that takes this path whatever its settings, and tells its logprobs."""
    sampling = SamplingConfig(max_new_tokens=len(path), ignore_eos=True)
    output = OutputConfig(logprobs=row.request.output.logprobs or 0)
    return Row(replace(row.request, sampling=sampling, output=output, forced=path), row.prompt)


def size_of(rows: Sequence[Row]) -> int:
    return len(rows) * max(len(row.tokens) + row.steps for row in rows)


def batches(engine: Engine, rows: Sequence[Row], passes: int | None) -> list[list[Row]]:
    """Padded only where that costs less than the `passes` of another batch. None is one a step."""
    start, most = _PASS["cuda" if engine.model.device.type == "cuda" else "cpu"]

    def suits(group: Sequence[Row]) -> bool:
        lengths, steps = [len(row.tokens) for row in group], [row.steps for row in group]
        if passes is None:
            # In a batch, a row's steps take about half as long or less.
            alike = max(steps) // _LIKE_STEPS == min(steps) // _LIKE_STEPS
            return alike and _padding(lengths) <= start * sum(steps) / 2
        small = size_of(group) <= most and len(group) * max(steps) <= _MOST_STEPS
        return small and _padding(lengths) + _padding(steps) <= start * passes

    ordered = sorted(rows, key=lambda row: (row.steps // _LIKE_STEPS, len(row.tokens), row.steps))
    return [[ordered[at] for at in group] for group in engine.groups(ordered, suits)]


def _padding(lengths: Sequence[int]) -> int:
    return len(lengths) * max(lengths) - sum(lengths)


def at_once(engine: Engine, rows: Sequence[Row], use_cache: bool = True) -> list[Any]:
    """By row, the logits along its forced path, from one pass."""
    batch = engine.batch([row.after(row.request.forced[:-1]) for row in rows])
    batch.use_cache = use_cache
    logits = batch.prefill(max(row.steps for row in rows))
    return [own[-row.steps :] for row, own in zip(rows, logits, strict=True)]


class Prefill:
    """The first of two passes. The second reads the paths, with the prompts in the KV cache."""

    def __init__(self, engine: Engine, rows: Sequence[Row]) -> None:
        self._batch = engine.batch(rows)
        self._first = self._batch.prefill()

    def go_on(self, reusable: bool = False) -> list[Any]:
        """As `at_once` gives them."""
        batch, logits = copy.copy(self._batch), self._first
        if any(paths := [row.request.forced[:-1] for row in batch.rows]):
            batch.cache = copy.deepcopy(batch.cache) if reusable else batch.cache
            logits = torch.cat([logits, batch.extend(paths)], dim=1)
        return [own[: row.steps] for row, own in zip(batch.rows, logits, strict=True)]


def in_two_passes(engine: Engine, rows: Sequence[Row]) -> list[Any]:
    return Prefill(engine, rows).go_on()
