"""The `pressure` workload: more tokens in flight than fit in the KV cache, then the same again."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ...core.capabilities import Capabilities
from ...core.llm import EngineInfo
from ...core.spec import LLMSpec
from ...core.validation import Checked, Count
from .. import length_boundaries
from ..drift import refitting
from ..drift.comparison import StageComparison
from ..drift.plan import Coverage, Stage
from ..drift.prompts import STEPS
from ..drift.reference import DriftBaseline
from ..drift.workload import has_room
from ..filler import Filler, Item
from ..task import JudgeInputs
from .block_workload import BlockWorkload

_REQUESTS = 16
# The size to which the cache is shrunk. The requests need twice this.
_SMALL_CACHE_BLOCKS = 32
# How many times the cache's size is sent: as far as max_tokens allows, and at least.
_OVERFLOW, _MINIMUM_OVERFLOW = 1.5, 1.25
_UNKNOWN_SIZE = "the engine does not report its cache's size; give it as the setting cache_tokens"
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
    """Checks drift while the KV cache overflows, and again after blocks have been evicted.

    Up to `max_tokens` are sent to overfill the cache. `cache_tokens` gives its size in tokens, for
    an engine that does not report it.
    """

    name = "pressure"
    subject = "cache pressure"

    max_tokens: Count = 65536
    cache_tokens: Count | None = None

    def spec_for(self, spec: LLMSpec) -> LLMSpec:
        """Return the spec with a small KV cache, unless its own is small enough to overfill."""
        stated = length_boundaries.option_values(spec, "kv_cache_config", "max_tokens")
        if stated and _OVERFLOW * stated[0] <= self.max_tokens:
            return spec
        block_size = max(length_boundaries.block_size(spec), self.block_size)
        return Capabilities.of(spec).with_cache_tokens(_SMALL_CACHE_BLOCKS * block_size)

    def items_for(self, block_size: int) -> list[Item]:
        """Return 16 prompts of two to four blocks, which each need a new block at another step."""
        items = []
        for number in range(_REQUESTS):
            eighths = number * 7 % _REQUESTS
            length = 2 * block_size + 1 + eighths * block_size // 8 + number % 3
            items.append(Item(f"pressure {number}", length, STEPS))
        return items

    def obstacle(self, info: EngineInfo, inputs: JudgeInputs) -> str | None:
        """Return why pressure on this engine's cache cannot be caused or shown, or None."""
        capacity = self._capacity(info)
        if capacity and _MINIMUM_OVERFLOW * capacity > self.max_tokens:
            return (
                f"the KV cache has room for {capacity} tokens, too many to overfill with "
                f"max_tokens ({self.max_tokens}); raise that setting, or start the engine with a "
                f"smaller cache{info.flag('kv_cache_tokens')}"
            )
        if "cached_tokens" not in info.features:
            if not capacity:
                return _UNKNOWN_SIZE
            if not info.pauses_requests:
                return _NEVER_PAUSES
            if self._may_be_larger(info):
                return _MAY_BE_LARGER
        return super().obstacle(info, inputs)

    def stages(self, info: EngineInfo, inputs: JudgeInputs) -> list[Stage]:
        """Return three stages: some prompts cold, all among a background load, and all again.

        A baseline that lacks the first stage is run as it was accepted, without it.
        """
        filler = Filler.stored(inputs.reference)
        background_load = [filler.request(item) for item in self._background_load(info)]
        order = range(len(self.items))
        stages = [
            Stage("crowded", [order], background_load=background_load),
            # Backwards, so that the prefixes that survived are used before they are evicted too.
            Stage("after eviction", [order[::-1]], diagnosis=_EVICTED),
        ]
        if inputs.baseline and not DriftBaseline.parse(inputs.baseline).of_stage("cold"):
            return stages
        # Two batches that each fit in the smallest cache. The other half of the prompts stays
        # uncached, so that those are prefilled under pressure.
        cold = Stage("cold", [order[::4], order[2::4]])
        return [cold, *(replace(stage, control=cold.name) for stage in stages)]

    def coverage(
        self, info: EngineInfo, comparisons: Mapping[str, StageComparison], inputs: JudgeInputs
    ) -> Coverage:
        """Return what shows that the cache overflowed. A pass needs eviction, or else pausing."""
        capacity = self._capacity(info)
        totals = sorted(item.total for item in (*self.items, *self._background_load(info)))
        largest_batch = totals[-(info.max_batch_size or len(totals)) :]
        batch_fits = bool(capacity and sum(largest_batch) <= capacity)
        notes = []
        if capacity:
            size = f"{capacity} or more" if self._may_be_larger(info) else capacity
            pausing = "the engine does not report whether it paused requests or kept them waiting"
            if not info.pauses_requests:
                pausing = "this scheduler keeps requests waiting, and never pauses them"
            notes.append(
                f"{sum(totals)} tokens were submitted at once to a cache of {size}; {pausing}"
            )
        if batch_fits:
            batch = f"a batch of {info.max_batch_size}"
            notes.append(f"Not reached: pausing, as {batch} fits in the cache")
        if "cached_tokens" not in info.features:
            notes.append("Not reached: eviction, as the engine reports no prefix reuse")
            missed = "nothing forced the cache; raise the batch size" if batch_fits else None
            return Coverage(notes, missed)

        lost_tokens = self._lost_tokens(comparisons)
        evicted = sum(tokens > info.tokens_per_block for tokens in lost_tokens)
        notes.append(
            f"{evicted} of {len(lost_tokens)} prompts had lost blocks when they came again"
        )
        if not capacity:
            notes.append("The engine does not report its cache's size, so pausing cannot be shown")
        # If a prompt could have lost a block and none did, the cache is larger than it was said to
        # be, so its size is no evidence of pausing either.
        could_evict = any(item.length > info.tokens_per_block for item in self.items)
        overflowed = bool(capacity) and not batch_fits and not self._may_be_larger(info)
        if evicted or (overflowed and info.pauses_requests and not could_evict):
            return Coverage(notes)
        advice = "Give the engine a smaller cache and host tier, or raise the setting max_tokens"
        if not capacity:
            advice = _UNKNOWN_SIZE.capitalize()
        return Coverage(notes, f"no prefix was evicted. {advice}")

    def _lost_tokens(self, comparisons: Mapping[str, StageComparison]) -> list[int]:
        """Return how many of each prompt's tokens were no longer cached when it was sent again.

        A request that leaves the oracle's path is resumed within the crowded stage. That is when
        it finds its blocks gone, and it has cached them anew before the last stage.
        """
        crowded, last = comparisons["crowded"].requests, comparisons["after eviction"].requests
        return [
            item.length - min((again.cached_tokens or 0, *first.cached_when_resumed))
            for item, first, again in zip(self.items, crowded, last[::-1], strict=True)
            if again.steps
        ]

    def _capacity(self, info: EngineInfo) -> int | None:
        """Return the KV cache's size in tokens, from the engine or the setting; None if unknown."""
        if info.kv_cache_may_be_larger:
            return self.cache_tokens or info.kv_cache_tokens
        return info.kv_cache_tokens or self.cache_tokens

    def _may_be_larger(self, info: EngineInfo) -> bool:
        """Return whether the cache may exceed its reported size, and no setting gives it."""
        return info.kv_cache_may_be_larger and not self.cache_tokens

    def _background_load(self, info: EngineInfo) -> list[Item]:
        """Return the extra requests that overfill this engine's KV cache.

        They are not judged, so one reference serves for a cache of any size.
        """
        template = max(self.items, key=lambda item: item.total)
        if not has_room(info, template.total):
            return []
        within_one_block = all(item.length <= info.tokens_per_block for item in self.items)
        if within_one_block and refitting.refitted_workload(self, info):
            # No prompt has a whole block to lose, so the tokens are saved for the refitted plan.
            return []
        target = min(_OVERFLOW * (self._capacity(info) or 0), self.max_tokens)
        if self._may_be_larger(info):
            target = self.max_tokens
        shortfall = target - sum(item.total for item in self.items)
        free_rows = (info.max_batch_size or 0) - len(self.items)
        if free_rows > 0:
            # Few and long, where many would not be let into one batch.
            length = max(template.length, int(shortfall / free_rows) - STEPS + 1)
            longer = replace(template, length=length)
            if has_room(info, longer.total):
                template = longer
        count = math.ceil(shortfall / template.total)
        return [replace(template, seed=f"ballast {number}") for number in range(count)]
