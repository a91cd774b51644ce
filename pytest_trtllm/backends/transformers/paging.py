"""The engine with a paged KV cache of a fixed size, which reuses prefixes and preempts requests.

The blocks store the keys and values. A batch decodes on a padded copy of them, which is written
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
from .engine import Engine, output_of

_DEFAULTS = {"enable_block_reuse": True, "enable_partial_reuse": True, "tokens_per_block": 32}
_SHARE = "free_gpu_memory_fraction"
# By default the cache has room for the model's longest sequence, and for at least this many tokens.
_MIN_DEFAULT_TOKENS = 16384


@dataclass(eq=False)
class _Job:
    """A scheduled request. Its `blocks` have the keys and values of its first `stored` tokens.

    `reused` counts the prompt tokens that it found in the cache, and is None if reuse is off.
    """

    row: Row
    state: Continuation
    reused: int | None
    blocks: list[Block] = field(default_factory=list)
    stored: int = 0

    @property
    def tokens(self) -> Tokens:
        """Return the request's whole sequence so far: its prompt and the generated tokens."""
        return (*self.row.tokens, *self.state.tokens)


class PagedEngine(Engine):
    """An engine whose KV cache is a pool of blocks.

    It takes Engine's arguments, and TensorRT-LLM's `kv_cache_config` as `config`.
    """

    def __init__(self, *arguments: Any, config: Mapping[str, Any]) -> None:
        super().__init__(*arguments)
        config = _validated_settings(config, self.model)
        size = self.tokens_per_block = config["tokens_per_block"]
        blocks = config["max_tokens"] // size
        self.kv_cache_tokens: int = blocks * size
        reuse = self.reports_cached_tokens = config["enable_block_reuse"]
        self.pool = BlockPool(blocks, size, reuse=reuse, partial=config["enable_partial_reuse"])

    def run_batch(self, rows: Sequence[Row]) -> list[GenerationOutput]:
        """Generate the rows' outputs through the paged cache, as many at a time as it has room for.

        Raise ConfigError if one request is longer than the whole cache.
        """
        longest = max(len(row.tokens) + row.steps for row in rows)
        if longest > self.kv_cache_tokens:
            raise ConfigError(
                f"a request needs {longest} tokens of a KV cache that holds "
                f"{self.kv_cache_tokens}; shorten it or raise kv_cache_config.max_tokens"
            )
        reused = 0 if self.reports_cached_tokens else None
        if self.runs_alone(rows[0]):
            # It bypasses the blocks: a cached prefix has no logits, and LongRoPE may rebuild it.
            return [replace(output, cached_tokens=reused) for output in super().run_batch(rows)]
        jobs = [_Job(row, self.start(row), reused) for row in rows]
        try:
            self._schedule(jobs)
        finally:
            for job in jobs:
                self.pool.release(job.blocks)
        return [output_of(job.row, [job.state], cached_tokens=job.reused) for job in jobs]

    def _schedule(self, jobs: Sequence[_Job]) -> None:
        """Run all the jobs to their end, admitting them in order whenever there is room.

        When the cache fills, the newest running job is preempted and waits again.
        """
        waiting = deque(jobs)
        running: list[_Job] = []
        while waiting or running:
            while waiting and self._admit(waiting[0]):
                job = waiting.popleft()
                if job.state.finish_reason:
                    self._release(job)
                else:
                    running.append(job)
            while not all(map(self._make_room, running)):
                preempted = running.pop()
                waiting.appendleft(preempted)
                self._release(preempted)
            if running:
                self._decode_together(running)
            for job in [job for job in running if job.state.finish_reason]:
                running.remove(job)
                self._release(job)

    def _root(self, job: _Job) -> str:
        """Return the index key under which are the cached prefixes that this job may share.

        Cached keys depend on the adapter and on LongRoPE's factors, so both are part of it.
        """
        return f"{self.pool.root(job.row.request.adapter)} {self.rope_regime(job.row)}"

    def _admit(self, job: _Job) -> bool:
        """Reserve blocks for the job, prefill its uncached tokens and generate one token.

        Return whether it was admitted. If there is no room, nothing changes.
        """
        tokens, size = job.tokens, self.tokens_per_block
        # The last token is always run, for its logits.
        matched, cached = self.pool.find(self._root(job), tokens[:-1])
        # A block that matches in part is copied, as its other users go on differently.
        shared = matched[: cached // size]
        blocks = self.pool.claim(shared, len(tokens) // size + 1 - len(shared))
        if blocks is None:
            return False
        job.blocks = blocks
        job.stored = len(shared) * size
        if self.reports_cached_tokens and not job.state.tokens:
            job.reused = cached
        batch = self._batch_on_cache([job], [_gathered(matched, cached)], [len(tokens)])
        logits = batch.forward(torch.tensor([tokens[cached:]], device=self.model.device), 1)
        advance(logits[:, -1], [job.state])
        self._store(batch, [job])
        return True

    def _make_room(self, job: _Job) -> bool:
        """Give the job another block if its newest token needs one. Return whether it fits."""
        if len(job.tokens) > len(job.blocks) * self.tokens_per_block:
            job.blocks += self.pool.claim((), 1) or ()
        return len(job.tokens) <= len(job.blocks) * self.tokens_per_block

    def _release(self, job: _Job) -> None:
        """Return a finished or preempted job's blocks to the pool, indexed for reuse."""
        self.pool.publish(self._root(job), job.tokens[: job.stored], job.blocks)
        self.pool.release(job.blocks)
        job.blocks = []

    def _decode_together(self, jobs: Sequence[_Job]) -> None:
        """Decode the jobs as one batch until one ends or has no room, then store their KV cache."""
        caches = [_gathered(job.blocks, job.stored) for job in jobs]
        batch = self._batch_on_cache(jobs, caches, [job.stored for job in jobs])
        while all(not job.state.finish_reason and self._make_room(job) for job in jobs):
            advance(batch.step([job.tokens[-1] for job in jobs]), [job.state for job in jobs])
        self._store(batch, jobs)

    def _batch_on_cache(
        self, jobs: Sequence[_Job], caches: Sequence[list[Any]], lengths: Sequence[int]
    ) -> Batch:
        """Return a batch of the jobs that starts from their keys and values in `caches`.

        Each row's attention mask covers as many tokens as its entry in `lengths`.
        """
        batch = self.batch([job.row for job in jobs])
        _, batch.mask = batch.padded([(0,) * length for length in lengths], left=True)
        # With no config, sliding-window layers keep every token too.
        batch.cache = transformers.DynamicCache()
        tensors = [_stack_left_padded(by_row) for by_row in zip(*caches, strict=True)]
        for layer, (keys, values) in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
            batch.cache.update(keys, values, layer)
        return batch

    def _store(self, batch: Batch, jobs: Sequence[_Job]) -> None:
        """Copy the batch's new keys and values into each job's blocks, and index the full ones."""
        size, tensors = self.tokens_per_block, batch.cache_tensors()
        for row, job in enumerate(jobs):
            # The newest token has not been through the model yet.
            length = len(job.tokens) - 1
            padding = (0, 0, 0, -length % size)
            job_tensors = [pad(tensor[row, :, -length:], padding) for tensor in tensors]
            for start in range(job.stored // size * size, length, size):
                block = job.blocks[start // size]
                block.tensors = [tensor[:, start : start + size].clone() for tensor in job_tensors]
            job.stored = length
            in_full_blocks = job.tokens[: length // size * size]
            self.pool.publish(self._root(job), in_full_blocks, job.blocks)


def _gathered(blocks: Sequence[Block], length: int) -> list[Any]:
    """Return each layer's keys and then its values for the first `length` tokens of the blocks.

    Each tensor is [heads, length, width].
    """
    by_tensor = zip(*(block.tensors for block in blocks if block.tensors), strict=True)
    return [torch.cat(pieces, dim=1)[:, :length] for pieces in by_tensor]


def _stack_left_padded(rows: Sequence[Any]) -> Any:
    """Stack [heads, length, width] tensors into one batch, padding the shorter ones on the left."""
    longest = max(row.shape[1] for row in rows)
    return torch.stack([pad(row, (0, 0, longest - row.shape[1], 0)) for row in rows])


def _validated_settings(config: Mapping[str, Any], model: Any) -> dict[str, Any]:
    """Return the settings of a `kv_cache_config` with their defaults filled in.

    Raise an error for an unknown or invalid setting, or a model that cannot use a paged cache.
    """
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", 0)
    settings: dict[str, Any] = {**_DEFAULTS, _SHARE: None}
    settings["max_tokens"] = max(positions, _MIN_DEFAULT_TOKENS)
    unknown = [f"kv_cache_config.{name}" for name in config if name not in settings]
    if unknown:
        raise Unsupported(
            f"the transformers backend cannot honour {', '.join(unknown)}; it takes "
            f"{', '.join(settings)}. Limit this row with `backends: [tensorrt-llm]`"
        )
    # The layers of other pipeline stages are empty here.
    is_pipelined = not all(map(anatomy.linears, anatomy.layers(model)))
    if model.config.is_encoder_decoder or anatomy.is_recurrent(model) or is_pipelined:
        raise Unsupported(
            "the transformers backend honours kv_cache_config only for decoder-only models "
            "with no recurrent layers, and pp=1. Limit this row with `backends: [tensorrt-llm]`"
        )
    settings |= {name: value for name, value in config.items() if value is not None}
    for name in ("enable_block_reuse", "enable_partial_reuse"):
        check.flag(f"kv_cache_config.{name}", settings[name])
    check.whole("kv_cache_config.tokens_per_block", settings["tokens_per_block"], 1)
    check.whole("kv_cache_config.max_tokens", settings["max_tokens"], settings["tokens_per_block"])
    check.number(f"kv_cache_config.{_SHARE}", settings[_SHARE], 0, 1, above=True, optional=True)
    # On a CPU, the cache takes no GPU memory at all.
    if settings[_SHARE] and model.device.type == "cuda":
        _check_memory(settings, model, torch.cuda.mem_get_info(model.device)[0])
    return settings


def _check_memory(settings: Mapping[str, Any], model: Any, free_bytes: int) -> None:
    """Raise ConfigError if a full cache would take more than its share of the GPU's free memory.

    The cache is not made smaller instead, as ranks with different sizes would schedule differently.
    """
    config = model.config.get_text_config()
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    token_bytes = 2 * config.num_hidden_layers * heads * width * model.dtype.itemsize
    room = int(settings[_SHARE] * free_bytes / token_bytes)
    if settings["max_tokens"] > room:
        raise ConfigError(
            f"kv_cache_config.{_SHARE} leaves room for {room} tokens, and the cache has "
            f"{settings['max_tokens']}; raise it, or set kv_cache_config.max_tokens to {room}"
        )
