"""The bookkeeping of a bounded KV cache: who holds each block, and which prefix it remembers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from operator import eq
from typing import Any

from ...core.frozen import digest
from ...core.generation import Adapter

Tokens = tuple[int, ...]


@dataclass(eq=False)
class Block:
    """`entry` is its place in the index: a digest of all that precedes it, and its own tokens."""

    tensors: Sequence[Any] = ()
    users: int = 0
    entry: tuple[str, Tokens] | None = None


class BlockPool:
    """A block that nobody holds keeps its content until it is the least recently used."""

    def __init__(self, blocks: int, size: int, *, reuse: bool, partial: bool) -> None:
        self.size = size
        self.reuse = reuse
        self.partial = partial
        self.idle = dict.fromkeys(Block() for _ in range(blocks))
        self.index: dict[str, dict[Tokens, Block]] = {}

    def root(self, adapter: Adapter | None) -> str:
        """An adapter changes the keys and values, so each has its own prefixes."""
        return digest(adapter)

    def common(self, stored: Tokens, wanted: Tokens) -> int:
        return [*map(eq, stored, wanted), False].index(False)

    def find(self, root: str, tokens: Tokens) -> tuple[list[Block], int]:
        """The blocks with the longest known prefix, and its length. The last may match in part."""
        found: list[Block] = []
        parent, length = root, 0
        while known := self.index.get(parent):
            wanted = tokens[length : length + self.size]
            count, stored = max((self.common(stored, wanted), stored) for stored in known)
            if count == self.size or (count and self.partial):
                found.append(known[stored])
                length += count
            if count < self.size:
                break
            parent = digest([parent, stored])
        return found, length

    def publish(self, root: str, tokens: Tokens, blocks: Sequence[Block]) -> None:
        """Offer blocks, whose content is final, to later requests."""
        parent = root
        starts = range(0, len(tokens) if self.reuse else 0, self.size)
        for start, block in zip(starts, blocks, strict=False):
            own = tokens[start : start + self.size]
            if block.entry is None and own not in self.index.get(parent, {}):
                block.entry = parent, own
                self.index.setdefault(parent, {})[own] = block
            parent = digest([parent, own])

    def claim(self, shared: Sequence[Block], fresh: int) -> list[Block] | None:
        """Hold `shared` and so many empty blocks, or nothing if there is no room for all."""
        spare = [block for block in self.idle if block not in shared][:fresh]
        if len(spare) < fresh:
            return None
        for block in spare:
            self.evict(block)
        for block in (*shared, *spare):
            block.users += 1
            self.idle.pop(block, None)
        return [*shared, *spare]

    def evict(self, block: Block) -> None:
        if block.entry:
            parent, own = block.entry
            del self.index[parent][own]
            if not self.index[parent]:
                del self.index[parent]
        block.entry = None

    def release(self, blocks: Sequence[Block]) -> None:
        # From the end, as a block is of no use without those before it.
        for block in reversed(blocks):
            block.users -= 1
            if not block.users:
                self.idle[block] = None
