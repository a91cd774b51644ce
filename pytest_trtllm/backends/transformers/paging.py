"""The engine with a bounded KV cache in blocks, which reuses prefixes and pauses requests.

The blocks hold the keys and values. A batch decodes on a padded copy of them, which is written
back whenever a request joins or leaves.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import transformers
from torch.nn.functional import pad

from ...core import validation as check
from ...core.errors import ConfigError, Unsupported
from ...core.generation import GenerationOutput
from . import anatomy
from .batch import Batch, Row
from .blocks import Block, BlockPool, Tokens
from .continuation import Continuation, advance
from .engine import Engine, output

_DEFAULTS = {"enable_block_reuse": True, "enable_partial_reuse": True, "tokens_per_block": 32}
_LEAST_DEFAULT_TOKENS = 16384


@dataclass(eq=False)
class _Job:
    """One request. Its blocks hold the keys and values of its first `stored` tokens."""

    row: Row
    state: Continuation
    reused: int | None
    blocks: list[Block] = field(default_factory=list)
    stored: int = 0

    @property
    def tokens(self) -> Tokens:
        return (*self.row.tokens, *self.state.tokens)


class PagedEngine(Engine):
    """Takes Engine's arguments, and TensorRT-LLM's `kv_cache_config` as `config`."""

    def __init__(self, *arguments: Any, config: Mapping[str, Any]) -> None:
        super().__init__(*arguments)
        config = _checked(config, self.model)
        size = self.tokens_per_block = config["tokens_per_block"]
        blocks = config["max_tokens"] // size
        self.kv_cache_tokens: int = blocks * size
        reuse = self.reports_cached_tokens = config["enable_block_reuse"]
        self.pool = BlockPool(blocks, size, reuse=reuse, partial=config["enable_partial_reuse"])

    def run_batch(self, rows: Sequence[Row]) -> list[GenerationOutput]:
        longest = max(len(row.tokens) + row.request.sampling.max_new_tokens for row in rows)
        if longest > self.kv_cache_tokens:
            raise ConfigError(
                f"a request needs {longest} tokens of a KV cache that holds "
                f"{self.kv_cache_tokens}; shorten it or raise kv_cache_config.max_tokens"
            )
        reused = 0 if self.reports_cached_tokens else None
        if self.runs_alone(rows[0]):
            # Outside the blocks: a cached prefix has no logits, and LongRoPE may rebuild it.
            return [replace(out, cached_tokens=reused) for out in super().run_batch(rows)]
        jobs = [_Job(row, self.start(row), reused) for row in rows]
        try:
            self._schedule(jobs)
        finally:
            for job in jobs:
                self.pool.release(job.blocks)
        return [output(job.row, [job.state], cached_tokens=job.reused) for job in jobs]

    def _schedule(self, jobs: Sequence[_Job]) -> None:
        """Admit as many as fit now. When the cache fills, the newest makes way and waits again."""
        waiting, running = deque(jobs), list[_Job]()
        while waiting or running:
            while waiting and self._admit(waiting[0]):
                job = waiting.popleft()
                if job.state.finish_reason:
                    self._leave(job)
                else:
                    running.append(job)
            while not all(map(self._grow, running)):
                waiting.appendleft(running.pop())
                self._leave(waiting[0])
            if running:
                self._decode_together(running)
            for job in [job for job in running if job.state.finish_reason]:
                running.remove(job)
                self._leave(job)

    def _root(self, job: _Job) -> str:
        """Return the root of the prefixes that the job may share. Keys depend on RoPE's factors."""
        return f"{self.pool.root(job.row.request.adapter)} {self.rope_regime(job.row)}"

    def _admit(self, job: _Job) -> bool:
        """If there is room, read the tokens that are not cached and choose the next."""
        tokens, size = job.tokens, self.tokens_per_block
        # The last token is always read, for its logits.
        found, cached = self.pool.find(self._root(job), tokens[:-1])
        # A block that matches in part is copied, as its other users go on differently.
        shared = found[: cached // size]
        blocks = self.pool.claim(shared, len(tokens) // size + 1 - len(shared))
        if blocks is None:
            return False
        job.blocks, job.stored = blocks, len(shared) * size
        if self.reports_cached_tokens and not job.state.tokens:
            job.reused = cached
        batch = self._batch([job], [_joined(found, cached)], [len(tokens)])
        logits = batch.forward(torch.tensor([tokens[cached:]], device=self.model.device), 1)
        advance(logits[:, -1], [job.state])
        self._store(batch, [job])
        return True

    def _grow(self, job: _Job) -> bool:
        """Whether it has, or could get, room for the keys and values of its newest token."""
        if len(job.tokens) > len(job.blocks) * self.tokens_per_block:
            job.blocks += self.pool.claim((), 1) or ()
        return len(job.tokens) <= len(job.blocks) * self.tokens_per_block

    def _leave(self, job: _Job) -> None:
        self.pool.publish(self._root(job), job.tokens[: job.stored], job.blocks)
        self.pool.release(job.blocks)
        job.blocks = []

    def _decode_together(self, jobs: Sequence[_Job]) -> None:
        """Until one of them ends or finds no room."""
        pasts = [_joined(job.blocks, job.stored) for job in jobs]
        batch = self._batch(jobs, pasts, [job.stored for job in jobs])
        while all(not job.state.finish_reason and self._grow(job) for job in jobs):
            advance(batch.step([job.tokens[-1] for job in jobs]), [job.state for job in jobs])
        self._store(batch, jobs)

    def _batch(self, jobs: Sequence[_Job], pasts: Sequence[list[Any]], seen: Sequence[int]) -> Any:
        """A batch whose cache is `pasts`, and whose rows attend to `seen` tokens each."""
        batch = self.batch([job.row for job in jobs])
        _, batch.mask = batch.padded([(0,) * count for count in seen], left=True)
        # With no config, sliding-window layers keep every token too.
        batch.cache = transformers.DynamicCache()
        tensors = [_stacked(parts) for parts in zip(*pasts, strict=True)]
        for layer, (keys, values) in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
            batch.cache.update(keys, values, layer)
        return batch

    def _store(self, batch: Batch, jobs: Sequence[_Job]) -> None:
        """Write what the batch has added into each job's blocks, and offer those that are full."""
        size, tensors = self.tokens_per_block, batch.cached()
        for row, job in enumerate(jobs):
            length = len(job.tokens) - 1
            own = [pad(tensor[row, :, -length:], (0, 0, 0, -length % size)) for tensor in tensors]
            for start in range(job.stored // size * size, length, size):
                job.blocks[start // size].tensors = [t[:, start:][:, :size].clone() for t in own]
            job.stored = length
            full = job.tokens[: length // size * size]
            self.pool.publish(self._root(job), full, job.blocks)


def _joined(blocks: Sequence[Block], length: int) -> list[Any]:
    """Each layer's keys, then its values, as [heads, length, width]."""
    layers = zip(*(block.tensors for block in blocks if block.tensors), strict=True)
    return [torch.cat(parts, dim=1)[:, :length] for parts in layers]


def _stacked(rows: Sequence[Any]) -> Any:
    width = max(row.shape[1] for row in rows)
    return torch.stack([pad(row, (0, 0, width - row.shape[1], 0)) for row in rows])


def _checked(config: Mapping[str, Any], model: Any) -> dict[str, Any]:
    """The settings, with their defaults."""
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", 0)
    settings = {**_DEFAULTS, "max_tokens": max(positions, _LEAST_DEFAULT_TOKENS)}
    if foreign := [f"kv_cache_config.{name}" for name in config if name not in settings]:
        raise Unsupported(
            f"the transformers backend cannot honour {', '.join(foreign)}; it takes "
            f"{', '.join(settings)}. Limit this row with `backends: [tensorrt-llm]`"
        )
    whole = all(map(anatomy.linears, anatomy.layers(model)))
    if model.config.is_encoder_decoder or anatomy.is_recurrent(model) or not whole:
        raise Unsupported(
            "the transformers backend honours kv_cache_config only for decoder-only models "
            "with no recurrent layers, and pp=1. Limit this row with `backends: [tensorrt-llm]`"
        )
    settings |= {name: value for name, value in config.items() if value is not None}
    for name in ("enable_block_reuse", "enable_partial_reuse"):
        check.flag(f"kv_cache_config.{name}", settings[name])
    check.whole("kv_cache_config.tokens_per_block", settings["tokens_per_block"], 1)
    check.whole("kv_cache_config.max_tokens", settings["max_tokens"], settings["tokens_per_block"])
    return settings
