"""The `pressure` workload: more tokens in flight than the KV cache holds, then the same again."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from ...core import validation as check
from ...core.capabilities import Capabilities
from ...core.errors import Unavailable
from ...core.generation import GenerationOutput, Prompt, Request
from ...core.llm import LLM, EngineInfo, as_requests
from ...core.sampling import OutputConfig, SamplingConfig
from ...core.spec import LLMSpec
from ...core.verdict import Verdict
from .. import anchoring
from ..anchoring import Walk
from ..drift import STEPS
from ..task import Context
from ..traces import OraclePath
from . import length_boundaries
from .filler import Filler, Item
from .staged import Reach, Stage, Workload, within_features

MAX_TOKENS = 65536
_REQUESTS = 16
# The requests need twice this.
_SMALL_CACHE_BLOCKS = 32
_OVERFLOW = 1.5
_EVICTED = "warm cache only, after eviction: blocks that are found after they were given away"


class Pressure(Workload):
    """Up to `max_tokens` are sent to overfill a cache. `cache_tokens` is its size, if untold."""

    name = "pressure"

    def __init__(self, max_tokens: int = MAX_TOKENS, cache_tokens: int | None = None) -> None:
        check.whole("max_tokens", max_tokens, 1)
        check.whole("cache_tokens", cache_tokens, 1, optional=True)
        self.max_tokens = max_tokens
        self.cache_tokens = cache_tokens

    def spec_for(self, spec: LLMSpec) -> LLMSpec:
        stated = length_boundaries.counts(spec, "kv_cache_config", "max_tokens")
        if stated and _OVERFLOW * stated[0] <= self.max_tokens:
            return spec
        return Capabilities.of(spec).with_cache_tokens(_SMALL_CACHE_BLOCKS * _block(spec))

    def bind(self, context: Context) -> Pressure:
        if context.deployment.shape.encoder_decoder:
            raise Unavailable("cache pressure is only checked on decoder-only models")
        bound = copy.copy(self)
        block = _block(context.deployment.spec)
        # Each grows into a new block at a step of its own.
        lengths = [2 * block + 1 + n * 7 % _REQUESTS * block // 8 + n % 3 for n in range(_REQUESTS)]
        bound.items = [Item(f"pressure {n}", length, STEPS) for n, length in enumerate(lengths)]
        return bound

    def obstacle(self, info: EngineInfo) -> str | None:
        capacity = self._capacity(info)
        if capacity and _OVERFLOW * capacity > self.max_tokens:
            return (
                f"the KV cache holds {capacity} tokens, too many to overfill with max_tokens "
                f"({self.max_tokens}); raise that setting, or start the engine with a smaller cache"
            )
        if not capacity and "cached_tokens" not in info.features:
            return _UNTOLD
        return None

    def stages(self, info: EngineInfo, text: Filler) -> list[Stage]:
        ballast = within_features(info, [text.request(item) for item in self._ballast(info)])
        order = range(len(self.items))
        # Backwards, so that the prefixes that survived are used before they are evicted too.
        return [
            Stage("crowded", order, partial(_crowded, ballast)),
            Stage("after eviction", order[::-1], sign=_EVICTED),
        ]

    def _capacity(self, info: EngineInfo) -> int | None:
        return info.kv_cache_tokens or self.cache_tokens

    def _ballast(self, info: EngineInfo) -> list[Item]:
        """Requests that only take up room. They are not judged, so the reference fits any cache."""
        model = max(self.items, key=lambda item: item.total)
        lacking = _OVERFLOW * (self._capacity(info) or 0) - sum(item.total for item in self.items)
        count = math.ceil(lacking / model.total) if length_boundaries.fits(info, model.total) else 0
        return [replace(model, seed=f"ballast {n}") for n in range(count)]

    def reach(self, info: EngineInfo, walks: Mapping[str, Sequence[Walk]], first: Verdict) -> Reach:
        capacity, notes = self._capacity(info), []
        totals = sorted(item.total for item in (*self.items, *self._ballast(info)))
        at_once = sum(totals[-(info.max_batch_size or len(totals)) :])
        if capacity:
            notes.append(
                f"{sum(totals)} tokens were submitted at once to a cache of {capacity}; the engine "
                "does not tell whether it paused requests or kept them waiting"
            )
        if capacity and at_once <= capacity:
            notes.append(
                f"Not reached: pausing, as a batch of {info.max_batch_size} fits in the cache"
            )
        if "cached_tokens" not in info.features:
            notes.append("Not reached: eviction, as the engine reports no prefix reuse")
            fitted = capacity and at_once <= capacity
            return Reach(
                notes, "nothing forced the cache; raise the batch size" if fitted else None
            )
        pairs = zip(self.items[::-1], walks["after eviction"], strict=True)
        lost = [item.length - (walk.cached_tokens or 0) for item, walk in pairs if walk.seen]
        evicted = sum(tokens > info.tokens_per_block for tokens in lost)
        notes.append(f"{evicted} of {len(lost)} prompts had lost blocks when they came again")
        if not capacity:
            notes.append("The engine does not tell its cache's size, so pausing cannot be shown")
        forced = evicted or (capacity and at_once > capacity)
        return Reach(notes, None if forced else f"no prefix was evicted. {_advice(capacity)}")


_UNTOLD = "the engine does not tell its cache's size; give it as the setting cache_tokens"


def _advice(capacity: int | None) -> str:
    return "Give the engine a smaller cache" if capacity else _UNTOLD.capitalize()


def _block(spec: LLMSpec) -> int:
    return max(length_boundaries.block_size(spec), EngineInfo.tokens_per_block)


def _crowded(
    ballast: Sequence[Request],
    llm: LLM,
    requests: Sequence[Request],
    paths: Sequence[OraclePath],
    rounds: int,
) -> list[Walk]:
    return anchoring.follow(_Ballasted(llm, ballast), requests, paths, rounds)


class _Ballasted:
    """An LLM whose first batch is spread among the ballast."""

    def __init__(self, llm: LLM, ballast: Sequence[Request]) -> None:
        self.info, self.encode, self.decode = llm.info, llm.encode, llm.decode
        self.deployment = llm.deployment
        self._llm = llm
        self._ballast = ballast

    def generate(
        self,
        prompts: Sequence[Prompt | Request],
        sampling: SamplingConfig | None = None,
        output: OutputConfig | None = None,
    ) -> list[GenerationOutput]:
        batch, places = list[Request](), []
        for index, request in enumerate(as_requests(prompts, sampling, output)):
            places.append(len(batch))
            batch += [request, *self._ballast[index :: len(prompts)]]
        self._ballast = ()
        outputs = self._llm.generate(batch)
        return [outputs[place] for place in places]


def from_config(
    base: Path, *, max_tokens: int = MAX_TOKENS, cache_tokens: int | None = None
) -> Pressure:
    return Pressure(max_tokens, cache_tokens)
