"""The `reuse` workload: prefixes cold, then warm, then shared in part or almost the same."""

from __future__ import annotations

from ...core.capabilities import Capabilities
from ...core.llm import EngineInfo
from ...core.spec import LLMSpec
from ..drift.driver import Coverage, Runs, Stage
from ..drift.refitting import BlockWorkload
from ..task import JudgeInputs
from .filler import Item

_STEPS = 24
_LATER_STEPS = 16
_WARM = "warm cache only: how prefix reuse finds, keys or copies its blocks"
# In whole blocks, and tokens more. Some fill a block as they decode.
_LENGTHS = ((2, 0), (2, 1), (3, -9), (3, -1), (3, 0), (3, 13), (4, -5), (4, 7))


class Reuse(BlockWorkload):
    name, subject = "reuse", "prefix reuse"
    block = 16

    def spec_for(self, spec: LLMSpec) -> LLMSpec:
        return Capabilities.of(spec).with_prefix_reuse()

    def items_for(self, size: int) -> list[Item]:
        firsts = [
            Item(f"reuse {index}", blocks * size + more, _STEPS)
            for index, (blocks, more) in enumerate(_LENGTHS)
        ]
        twins = [_twin(item, index, size) for index, item in enumerate(firsts)]
        return [*firsts, *map(_branch, firsts), *twins]

    def obstacle(self, info: EngineInfo, inputs: JudgeInputs) -> str | None:
        if "cached_tokens" in info.features:
            return super().obstacle(info, inputs)
        return (
            "the engine reports no cached tokens, so prefix reuse is off or cannot be shown; "
            f"switch on both reuse and its report{info.flag('cached_tokens')}, or leave the reuse "
            "suite out"
        )

    def stages(self, info: EngineInfo, inputs: JudgeInputs) -> list[Stage]:
        count = len(_LENGTHS)
        firsts, branches, twins = ([range(n * count, (n + 1) * count)] for n in range(3))
        return [
            Stage("cold", firsts),
            # As a chat's next turn does, this reads blocks that were written while decoding.
            Stage("continued", firsts, given=_STEPS // 2, sign=_WARM),
            Stage("warm", firsts, sign=_WARM),
            Stage("near-identical", twins, sign=_WARM),
            Stage("shared", branches, sign=_WARM),
        ]

    def coverage(self, info: EngineInfo, runs: Runs, inputs: JudgeInputs) -> Coverage:
        cached = {name: [r.cached_tokens or 0 for r in run.requests] for name, run in runs.items()}
        # A BOS is shared by all, and an engine that counts in blocks rounds that up to one.
        hits = {
            name: sum(count > info.tokens_per_block for count in counts)
            for name, counts in cached.items()
        }
        each = (f"{name} {sum(counts)} in {hits[name]}" for name, counts in cached.items())
        notes = [f"cached tokens, and in how many of {len(_LENGTHS)} requests: {', '.join(each)}"]
        if hits["cold"]:
            notes.append(f"{hits['cold']} requests were not cold: the engine had seen them before")
        if idle := [name for name, count in hits.items() if name != "cold" and not count]:
            notes.append(f"Not reached: nothing was reused in {', '.join(idle)}")
        missed = "the engine reused nothing of prompts that it had just read"
        return Coverage(notes, None if hits["warm"] else f"{missed}; check its cache's size")


def _branch(first: Item) -> Item:
    """The same but for its last few tokens, and then longer."""
    length = first.length + 9
    return Item(first.seed, length, _LATER_STEPS, range(first.length - 3, length))


def _twin(first: Item, index: int, block: int) -> Item:
    """It differs from a cached prompt only where a careless key would not look.

    It ends right after the last whole block, as one wrong token further back moves too little.
    """
    end = first.length // block * block
    altered = (
        range(end - 1, end),
        range(end - block, end - block + 1),
        range(end - 3, end - 2),
        # The later blocks have the same tokens, after another beginning.
        range(end - block - 12, end - block),
    )[index % 4]
    return Item(first.seed, end + 1, _LATER_STEPS, altered)
