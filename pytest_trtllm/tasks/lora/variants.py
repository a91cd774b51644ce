"""The situations in which engines mix adapters up."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle

from ...core.capabilities import Capabilities
from ...core.generation import Prompt
from ...core.llm import EngineInfo
from ...core.spec import LLMSpec, LoraSlots
from ...gates.drift.comparison import Comparison
from .drift import AdapterDrift, Ask
from .sources import RANK, SLOTS, Seeded, Source, with_room

# Of different ranks, and so of different scales.
PAIR = (Seeded("A", 1), Seeded("B", 2, RANK // 2))
# Longer than two blocks of a KV cache in any tokenizer.
_PREFIX = (
    "The ferry to the island leaves twice a day in summer and once a day in winter, if the wind "
    "allows. It carries the post, the milk, a few cars and whoever has business on the other "
    "side. The crossing takes fifty minutes, and the captain, who has made it for thirty years, "
    "still writes each one down in a green notebook with the time, the tide and the weather.\n\n"
)
# Adapter 5 comes back from host memory, and 0, 1 and 2 from disk.
_VISITS = ((0, 1), (2, 3), (4, 5), (0, 1), (5, 2))


def together(prompts: Sequence[Prompt], sources: Sequence[Source]) -> list[list[Ask]]:
    """One call, in which neighbouring rows never have the same adapter."""
    return [[Ask(prompt, source) for prompt in prompts for source in (None, *sources)]]


def nemo(prompts: Sequence[Prompt]) -> AdapterDrift:
    """The archive of zeros must leave the base model as it is."""
    sources = [Seeded("random", 3, source="nemo"), Seeded("zero", 4, source="nemo", zero=True)]
    return AdapterDrift("lora-nemo", together(prompts, sources), replace(SLOTS, source="nemo"))


class Switching(AdapterDrift):
    """The same prompts with the base model, each adapter in turn, and the first one again."""

    def __init__(
        self, prompts: Sequence[Prompt], sources: Sequence[Source], room: LoraSlots
    ) -> None:
        prompts = [_PREFIX + prompt if isinstance(prompt, str) else prompt for prompt in prompts]
        order = (None, *sources, sources[0])
        super().__init__("lora-switching", [[Ask(p, one) for p in prompts] for one in order], room)

    def situation(self, info: EngineInfo, run: Comparison) -> tuple[bool, str]:
        pairs = zip(self.calls, run.requests, strict=True)
        cached = [one.cached_tokens for call, one in pairs if call == self.calls[-1]]
        if reused := sum(filter(None, cached)):
            return True, f"the adapter that came back reused {reused} tokens of the prefix cache"
        if None in cached:
            return True, "the engine does not tell of a prefix cache, so one may not be tested"
        return True, "the engine reused no prefix, so its prefix cache was not tested"


class Eviction(AdapterDrift):
    """Two adapters a call, as an engine cannot evict those of a request that is still running."""

    def __init__(self, prompts: Sequence[Prompt]) -> None:
        # Other prompts on each visit, or a prefix cache would spare the adapter most of its work.
        supply = cycle(prompts)
        calls = [
            [Ask(next(supply), Seeded(str(number), 10 + number)) for number in visit * 2]
            for visit in _VISITS
        ]
        super().__init__("lora-eviction", calls, SLOTS)

    def spec_for(self, spec: LLMSpec) -> LLMSpec:
        return with_room(spec, self.room, exactly=True)

    def situation(self, info: EngineInfo, run: Comparison) -> tuple[bool, str]:
        count = len(set(self.sources))
        if slots := info.settings.get("max_loras"):
            told = f"{count} adapters went through the server's {slots} slots"
            fitted = f"{told}, so none was evicted; give it fewer{info.flag('max_loras')}"
            return (True, told) if self.slots(info) < count else (False, fitted)
        if Capabilities.of(self.spec).is_server:
            return True, "the server does not tell its slots, so eviction may not be tested"
        return True, (
            f"{count} adapters of full rank went through {self.room.gpu} GPU and "
            f"{self.room.cpu} CPU slots; engines do not report their evictions"
        )


class Fused(AdapterDrift):
    """Each rank needs its own rows from every part of a fused matrix. The oracle has one rank."""

    def __init__(self, prompts: Sequence[Prompt]) -> None:
        sources = [replace(source, fused=True) for source in PAIR]
        super().__init__("lora-fused", together(prompts, sources), SLOTS)

    def spec_for(self, spec: LLMSpec) -> LLMSpec:
        return replace(super().spec_for(spec), tp=max(spec.tp, 2))

    def situation(self, info: EngineInfo, run: Comparison) -> tuple[bool, str]:
        return True, f"the fused modules ran at tp={self.spec.tp}, against an unsharded oracle"
