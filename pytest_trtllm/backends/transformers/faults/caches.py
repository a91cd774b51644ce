"""Faults in what the engine keeps between requests: prefixes and adapters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ....core.generation import Adapter
from ..blocks import Block, BlockPool, Tokens
from ..lora.changes import LoraUpdate
from ..lora.slots import AdapterCache


class CacheIgnoresAdapter(BlockPool):
    """A fault in which every adapter, and the base model, share their cached prefixes."""

    def root(self, adapter: Adapter | None) -> str:
        """Return the same prefix index key for every adapter, which is the fault."""
        return ""


class CacheNearPrefix(BlockPool):
    """A fault in which a full block's last token is left out when prefixes are compared."""

    def matching_length(self, stored: Tokens, wanted: Tokens) -> int:
        """Return the common prefix's length, but a whole block's if only its last token differs."""
        count = super().matching_length(stored, wanted)
        only_last_differs = count + 1 == len(stored) == len(wanted) == self.size
        return self.size if only_last_differs else count


class StaleBlock(BlockPool):
    """A fault in which an evicted block stays in the index, with another request's content."""

    def evict(self, block: Block) -> None:
        """Mark the block as unindexed, but wrongly leave its old prefix in the index."""
        block.entry = None


class IgnoredAlpha(AdapterCache):
    """A fault in which every adapter has the scale 1, whatever its alpha."""

    def install(self, changes: Mapping[str, LoraUpdate]) -> str:
        """Install the changes with a scale of 1 instead of their own. Return the slot's name."""
        unscaled = {name: replace(c, alpha=c.rank, rslora=False) for name, c in changes.items()}
        return super().install(unscaled)


class SwappedAdapters(AdapterCache):
    """A fault in which the first two adapters of a batch get each other's rows."""

    def use(self, adapters: Sequence[Adapter | None]) -> None:
        """Set each row's adapter, with the batch's first two distinct adapters exchanged."""
        pair = list(dict.fromkeys(filter(None, adapters)))[:2]
        swapped: dict[Any, Adapter] = dict(zip(pair, reversed(pair), strict=True))
        super().use([swapped.get(adapter, adapter) for adapter in adapters])


class StaleAdapter(AdapterCache):
    """A fault in which an adapter that was evicted from host memory gets another's weights."""

    seen: frozenset[Adapter] = frozenset()

    def fetch(self, adapter: Adapter) -> Mapping[str, LoraUpdate]:
        """Return the adapter's changes, but the most recently used adapter's if it has been
        evicted.
        """
        if adapter in self.seen and adapter not in self.on_host:
            return next(reversed(self.on_host.values()))
        self.seen |= {adapter}
        return super().fetch(adapter)
