"""The bookkeeping of a paged KV cache: which blocks are in use, and which prefix each stores."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...core.frozen import digest
from ...core.generation import Adapter

Tokens = tuple[int, ...]


@dataclass(eq=False)
class Block:
    """One block of the KV cache, with each layer's keys and values in `tensors`.

    `users` counts the requests that use it. `entry` is its place in the prefix index, or None:
    a digest of everything that precedes it, and its own tokens.
    """

    tensors: Sequence[Any] = ()
    users: int = 0
    entry: tuple[str, Tokens] | None = None


class BlockPool:
    """A fixed number of `blocks` of `size` tokens each, and an index of the prefixes in them.

    An unused block keeps its content until it is the least recently used and another is needed.
    Prefixes are indexed only with `reuse`, and the start of a block can match only with `partial`.
    """

    def __init__(self, blocks: int, size: int, *, reuse: bool, partial: bool) -> None:
        self.size = size
        self.reuse = reuse
        self.partial = partial
        # An ordered set of the unused blocks, the least recently used first.
        self.idle = dict.fromkeys(Block() for _ in range(blocks))
        # By the digest of a prefix, the blocks that continue it, by their tokens.
        self.index: dict[str, dict[Tokens, Block]] = {}

    def root(self, adapter: Adapter | None) -> str:
        """Return the index key of the empty prefix for an adapter, or for None, the base model.

        An adapter changes the keys and values, so each has its own prefixes.
        """
        return digest(adapter)

    def matching_length(self, stored: Tokens, wanted: Tokens) -> int:
        """Return how many tokens the two sequences have in common at their start."""
        return len(os.path.commonprefix([stored, wanted]))  # noqa: RUF071 (these are not paths)

    def find(self, root: str, tokens: Tokens) -> tuple[list[Block], int]:
        """Return the blocks of the longest cached prefix of `tokens`, and its length in tokens.

        The last block may match only in part.
        """
        blocks: list[Block] = []
        parent, length = root, 0
        while children := self.index.get(parent):
            wanted = tokens[length : length + self.size]
            count, best = max((self.matching_length(stored, wanted), stored) for stored in children)
            if count == self.size or (count and self.partial):
                blocks.append(children[best])
                length += count
            if count < self.size:
                break
            parent = digest([parent, best])
        return blocks, length

    def publish(self, root: str, tokens: Tokens, blocks: Sequence[Block]) -> None:
        """Add the blocks that store `tokens` to the index, so that later requests can reuse them.

        Their content must be final. Nothing happens if reuse is off.
        """
        if not self.reuse:
            return
        parent = root
        for start, block in zip(range(0, len(tokens), self.size), blocks, strict=False):
            block_tokens = tokens[start : start + self.size]
            if block.entry is None and block_tokens not in self.index.get(parent, {}):
                block.entry = parent, block_tokens
                self.index.setdefault(parent, {})[block_tokens] = block
            parent = digest([parent, block_tokens])

    def claim(self, shared: Sequence[Block], fresh: int) -> list[Block] | None:
        """Reserve and return the `shared` blocks, followed by `fresh` more that were unused.

        If there are too few unused blocks, reserve nothing and return None.
        """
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
        """Remove a block from the prefix index, as its content is about to be overwritten."""
        if block.entry:
            parent, tokens = block.entry
            del self.index[parent][tokens]
            if not self.index[parent]:
                del self.index[parent]
        block.entry = None

    def release(self, blocks: Sequence[Block]) -> None:
        """End one request's use of the blocks. Those with no other user may then be evicted."""
        # The last is evicted first, as a block is of no use without those before it.
        for block in reversed(blocks):
            block.users -= 1
            if not block.users:
                self.idle[block] = None
