"""The `pressure` workload: more tokens in flight than the KV cache holds, then the same again."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from ...core.capabilities import Capabilities
from ...core.llm import EngineInfo
from ...core.spec import LLMSpec
from ...core.validation import Checked, Count
from ..drift.driver import Coverage, Runs, Stage
from ..drift.prompts import STEPS
from ..drift.refitting import BlockWorkload
from ..task import JudgeInputs
from . import length_boundaries
from .filler import Filler, Item

_REQUESTS = 16
# The requests need twice this.
_SMALL_CACHE_BLOCKS = 32
# How many times the cache's size is sent: as far as max_tokens allows, and at least.
_OVERFLOW, _LEAST_OVERFLOW = 1.5, 1.25
_UNTOLD = "the engine does not tell its cache's size; give it as the setting cache_tokens"
_MAY_BE_LARGER = (
    "the KV cache may be larger than the size that was asked for, and the engine reports no prefix "
    "reuse by which eviction could be seen; switch reuse on, or give the size in the engine's log "
    "as the setting cache_tokens"
)
_NEVER_PAUSES = (
    "nothing can be evicted or paused, as the engine reports no prefix reuse and its scheduler "
    "keeps requests waiting; switch reuse on, or set the option "
    "scheduler_config.capacity_scheduler_policy to MAX_UTILIZATION"
)
_EVICTED = "warm cache only, after eviction: blocks that are found after they were given away"


@dataclass(eq=False)
class Pressure(BlockWorkload, Checked):
    """Up to `max_tokens` are sent to overfill a cache. `cache_tokens` is its size, if untold."""

    name, subject = "pressure", "cache pressure"

    max_tokens: Count = 65536
    cache_tokens: Count | None = None

    def spec_for(self, spec: LLMSpec) -> LLMSpec:
        stated = length_boundaries.counts(spec, "kv_cache_config", "max_tokens")
        if stated and _OVERFLOW * stated[0] <= self.max_tokens:
            return spec
        block = max(length_boundaries.block_size(spec), self.block)
        return Capabilities.of(spec).with_cache_tokens(_SMALL_CACHE_BLOCKS * block)

    def items_for(self, size: int) -> list[Item]:
        # Each grows into a new block at a step of its own.
        lengths = [2 * size + 1 + n * 7 % _REQUESTS * size // 8 + n % 3 for n in range(_REQUESTS)]
        return [Item(f"pressure {n}", length, STEPS) for n, length in enumerate(lengths)]

    def obstacle(self, info: EngineInfo, inputs: JudgeInputs) -> str | None:
        capacity = self._capacity(info)
        if capacity and _LEAST_OVERFLOW * capacity > self.max_tokens:
            return (
                f"the KV cache holds {capacity} tokens, too many to overfill with max_tokens "
                f"({self.max_tokens}); raise that setting, or start the engine with a smaller "
                f"cache{info.flag('kv_cache_tokens')}"
            )
        if "cached_tokens" not in info.features:
            if not capacity:
                return _UNTOLD
            if not info.pauses_requests:
                return _NEVER_PAUSES
            if self._may_be_larger(info):
                return _MAY_BE_LARGER
        return super().obstacle(info, inputs)

    def stages(self, info: EngineInfo, inputs: JudgeInputs) -> list[Stage]:
        ballast = list(map(Filler.stored(inputs.reference).request, self._ballast(info)))
        order = range(len(self.items))
        # Backwards, so that the prefixes that survived are used before they are evicted too.
        return [
            Stage("crowded", [order], ballast=ballast),
            Stage("after eviction", [order[::-1]], sign=_EVICTED),
        ]

    def _capacity(self, info: EngineInfo) -> int | None:
        if info.kv_cache_may_be_larger:
            return self.cache_tokens or info.kv_cache_tokens
        return info.kv_cache_tokens or self.cache_tokens

    def _may_be_larger(self, info: EngineInfo) -> bool:
        return info.kv_cache_may_be_larger and not self.cache_tokens

    def _outgrown(self, info: EngineInfo) -> bool:
        """No prompt has a whole block to lose, so the tokens are saved for the refitted plan."""
        short = all(item.length <= info.tokens_per_block for item in self.items)
        return short and self.refitted(info) is not None

    def _ballast(self, info: EngineInfo) -> list[Item]:
        """Requests that only take up room. They are not judged, so the reference fits any cache."""
        model = max(self.items, key=lambda item: item.total)
        if not length_boundaries.fits(info, model.total) or self._outgrown(info):
            return []
        wanted = min(_OVERFLOW * (self._capacity(info) or 0), self.max_tokens)
        if self._may_be_larger(info):
            wanted = self.max_tokens
        lacking = wanted - sum(item.total for item in self.items)
        # Few and long where many would not be let in together.
        if (places := (info.max_batch_size or 0) - len(self.items)) > 0:
            longer = replace(model, length=max(model.length, int(lacking / places) - STEPS + 1))
            model = longer if length_boundaries.fits(info, longer.total) else model
        count = math.ceil(lacking / model.total)
        return [replace(model, seed=f"ballast {n}") for n in range(count)]

    def coverage(self, info: EngineInfo, runs: Runs, inputs: JudgeInputs) -> Coverage:
        capacity, notes = self._capacity(info), []
        totals = sorted(item.total for item in (*self.items, *self._ballast(info)))
        at_once = sum(totals[-(info.max_batch_size or len(totals)) :])
        if capacity:
            size = f"{capacity} or more" if self._may_be_larger(info) else capacity
            pausing = "the engine does not tell whether it paused requests or kept them waiting"
            if not info.pauses_requests:
                pausing = "this scheduler keeps requests waiting, and never pauses them"
            notes.append(
                f"{sum(totals)} tokens were submitted at once to a cache of {size}; {pausing}"
            )
        if fitted := capacity and at_once <= capacity:
            batch = f"a batch of {info.max_batch_size}"
            notes.append(f"Not reached: pausing, as {batch} fits in the cache")
        if "cached_tokens" not in info.features:
            notes.append("Not reached: eviction, as the engine reports no prefix reuse")
            missed = "nothing forced the cache; raise the batch size"
            return Coverage(notes, missed if fitted else None)
        pairs = zip(self.items[::-1], runs["after eviction"].requests, strict=True)
        lost = [item.length - (one.cached_tokens or 0) for item, one in pairs if one.steps]
        evicted = sum(tokens > info.tokens_per_block for tokens in lost)
        notes.append(f"{evicted} of {len(lost)} prompts had lost blocks when they came again")
        if not capacity:
            notes.append("The engine does not tell its cache's size, so pausing cannot be shown")
        # If a prompt could have lost a block and none did, the cache is larger than it was said to
        # be, so its size is no evidence of pausing either.
        could_evict = any(item.length > info.tokens_per_block for item in self.items)
        paused = capacity and not fitted and info.pauses_requests and not self._may_be_larger(info)
        forced = evicted or (paused and not could_evict)
        advice = "Give the engine a smaller cache and host tier, or raise the setting max_tokens"
        if not capacity:
            advice = _UNTOLD.capitalize()
        return Coverage(notes, None if forced else f"no prefix was evicted. {advice}")
