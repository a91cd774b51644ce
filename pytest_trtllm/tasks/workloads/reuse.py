"""The `reuse` workload: prefixes cold, then warm, then shared in part or almost the same."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

from ...core.capabilities import Capabilities
from ...core.llm import EngineInfo
from ...core.spec import LLMSpec
from ..drift.comparison import StageComparison
from ..drift.plan import Coverage, Stage
from ..filler import Item
from ..task import JudgeInputs
from .block_workload import BlockWorkload

# The steps of a base prompt, and of a variation of it.
_STEPS = 24
_VARIATION_STEPS = 16
_WARM = "warm cache only: how prefix reuse finds, keys or copies its blocks"
# The base prompts' lengths, as whole blocks and further tokens. Some fill a block as they decode.
_LENGTHS = ((2, 0), (2, 1), (3, -9), (3, -1), (3, 0), (3, 13), (4, -5), (4, 7))


class Reuse(BlockWorkload):
    """Checks drift on prompts whose prefixes the engine has cached, wholly, partly or almost."""

    name = "reuse"
    subject = "prefix reuse"
    block_size = 16

    def spec_for(self, spec: LLMSpec) -> LLMSpec:
        """Return the spec with prefix reuse switched on, where the backend needs to be asked."""
        return Capabilities.of(spec).with_prefix_reuse()

    def items_for(self, block_size: int) -> list[Item]:
        """Return eight base prompts, then a branch of each, then a near-identical twin of each."""
        bases = [
            Item(f"reuse {index}", blocks * block_size + extra_tokens, _STEPS)
            for index, (blocks, extra_tokens) in enumerate(_LENGTHS)
        ]
        twins = [_twin(base, index, block_size) for index, base in enumerate(bases)]
        return [*bases, *map(_branch, bases), *twins]

    def obstacle(self, info: EngineInfo, inputs: JudgeInputs) -> str | None:
        """Return why reuse cannot be checked, as when no cached tokens are reported, or None."""
        if "cached_tokens" in info.features:
            return super().obstacle(info, inputs)
        return (
            "the engine reports no cached tokens, so prefix reuse is off or cannot be shown; "
            f"switch on both reuse and its report{info.flag('cached_tokens')}, or leave the reuse "
            "suite out"
        )

    def stages(self, info: EngineInfo, inputs: JudgeInputs) -> list[Stage]:
        """Return five stages: the base prompts cold, continued and warm, then their variations."""
        count = len(_LENGTHS)
        bases, branches, twins = range(count), range(count, 2 * count), range(2 * count, 3 * count)
        warm_stage = partial(Stage, diagnosis=_WARM, control="cold")
        return [
            Stage("cold", [bases]),
            # As a chat's next turn does, this reads blocks that were written while decoding.
            warm_stage("continued", [bases], prefilled_steps=_STEPS // 2),
            warm_stage("warm", [bases]),
            warm_stage("near-identical", [twins]),
            warm_stage("shared", [branches]),
        ]

    def coverage(
        self, info: EngineInfo, comparisons: Mapping[str, StageComparison], inputs: JudgeInputs
    ) -> Coverage:
        """Return how much each stage reused. A pass needs a cache hit in the stage "warm"."""
        hits, entries = {}, []
        for name, comparison in comparisons.items():
            cached = [request.cached_tokens or 0 for request in comparison.requests]
            # A BOS is shared by all, and an engine that counts in blocks rounds that up to one.
            hits[name] = sum(tokens > info.tokens_per_block for tokens in cached)
            entries.append(f"{name} {sum(cached)} in {hits[name]}")
        notes = [
            f"cached tokens, and in how many of {len(_LENGTHS)} requests: {', '.join(entries)}"
        ]
        if hits["cold"]:
            notes.append(f"{hits['cold']} requests were not cold: the engine had seen them before")
        if without_hits := [name for name, count in hits.items() if name != "cold" and not count]:
            notes.append(f"Not reached: nothing was reused in {', '.join(without_hits)}")
        if hits["warm"]:
            return Coverage(notes)
        missed = (
            "the engine reused nothing of prompts that it had just read; check its cache's size"
        )
        return Coverage(notes, missed)


def _branch(base: Item) -> Item:
    """Return a prompt that shares all but the last three tokens of `base`, and is nine longer."""
    length = base.length + 9
    return Item(base.seed, length, _VARIATION_STEPS, altered=range(base.length - 3, length))


def _twin(base: Item, index: int, block_size: int) -> Item:
    """Return a prompt that differs from `base` only where a careless cache key would not look.

    `index` picks one of four such places. The prompt ends right after the last whole block, as one
    wrong token further back moves the output too little.
    """
    end = base.length // block_size * block_size
    last_block = end - block_size
    alterations = (
        range(end - 1, end),
        range(last_block, last_block + 1),
        range(end - 3, end - 2),
        # The last block has the same tokens, after another beginning.
        range(last_block - 12, last_block),
    )
    return Item(base.seed, end + 1, _VARIATION_STEPS, alterations[index % len(alterations)])
