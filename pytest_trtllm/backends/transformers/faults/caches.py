"""Faults in what the engine keeps between requests: prefixes and adapters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ....core.generation import Adapter
from ..blocks import Block, BlockPool, Tokens
from ..lora.changes import Change
from ..lora.slots import Slots


class CacheIgnoresAdapter(BlockPool):
    """Every adapter, and the base model, share their blocks."""

    def root(self, adapter: Adapter | None) -> str:
        return ""


class CacheNearPrefix(BlockPool):
    """A full block's last token is left out of the comparison."""

    def common(self, stored: Tokens, wanted: Tokens) -> int:
        count = super().common(stored, wanted)
        return count + (count + 1 == len(stored) == len(wanted) == self.size)


class StaleBlock(BlockPool):
    """An evicted block stays in the index, so its old prefix finds another request's content."""

    def evict(self, block: Block) -> None:
        block.entry = None


class IgnoredAlpha(Slots):
    """Every adapter has the scale 1."""

    def install(self, changes: Mapping[str, Change]) -> str:
        unscaled = {name: replace(c, alpha=c.rank, rslora=False) for name, c in changes.items()}
        return super().install(unscaled)


class SwappedAdapters(Slots):
    """The first two adapters of a batch get each other's rows."""

    def use(self, adapters: Sequence[Adapter | None]) -> None:
        pair = list(dict.fromkeys(filter(None, adapters)))[:2]
        other: dict[Any, Adapter] = dict(zip(pair, reversed(pair), strict=True))
        super().use([other.get(adapter, adapter) for adapter in adapters])


class StaleAdapter(Slots):
    """An adapter that has left host memory is not read again, and gets the newest one's weights."""

    seen: frozenset[Adapter] = frozenset()

    def fetch(self, adapter: Adapter) -> Mapping[str, Change]:
        if adapter in self.seen and adapter not in self.on_host:
            return next(reversed(self.on_host.values()))
        self.seen |= {adapter}
        return super().fetch(adapter)
