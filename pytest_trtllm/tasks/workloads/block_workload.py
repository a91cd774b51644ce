"""The base class of the workloads whose prompt lengths depend on the KV cache block size."""

from __future__ import annotations

import copy
from abc import abstractmethod

from ...core.errors import Unavailable
from ...core.llm import EngineInfo
from .. import length_boundaries
from ..drift.plan import BlockPlan
from ..drift.workload import Workload
from ..filler import Item
from ..task import Context


class BlockWorkload(Workload):
    """A workload that tests the KV cache's blocks, and is refitted if the engine's are larger.

    `subject` names what it tests, for messages. `block_size` is the size in tokens that it plans
    for: the class's value, or the options' if that is larger.
    """

    subject: str
    block_size = EngineInfo.tokens_per_block

    @abstractmethod
    def items_for(self, block_size: int) -> list[Item]:
        """Return the workload's requests for KV cache blocks of this many tokens."""

    def prepare(self, context: Context) -> None:
        """Plan the requests for the options' block size; an encoder-decoder is Unavailable."""
        if context.deployment.shape.encoder_decoder:
            raise Unavailable(f"{self.subject} is only checked on decoder-only models")
        stated_size = length_boundaries.block_size(context.deployment.spec)
        self.block_size = max(stated_size, self.block_size)
        self.items = self.items_for(self.block_size)

    def block_plan(self) -> BlockPlan:
        """Return how to rebuild the workload for an engine with larger KV cache blocks.

        The prompts are cut to an assumed block size, so any larger one makes all of them run again.
        """
        return BlockPlan(
            block_size=self.block_size,
            workload_for=self._for_block_size,
            advice_for=lambda size: (
                f"Set the option kv_cache_config.tokens_per_block to {size}, and record again"
            ),
            coverage_rule="coverage",
            always_refit=True,
        )

    def _for_block_size(self, block_size: int) -> Workload:
        """Return a copy of this workload whose requests are planned for another block size."""
        workload = copy.copy(self)
        workload.block_size = block_size
        workload.items = self.items_for(block_size)
        return workload
