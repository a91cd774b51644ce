"""Faults in the prefix cache. They need the option kv_cache_config."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ....core.errors import Unsupported
from ..blocks import Block, Tokens
from ..engine import Engine
from ..paging import PagedEngine


def _pool(engine: Engine) -> Any:
    if not isinstance(engine, PagedEngine) or not engine.pool.reuse:
        raise Unsupported(
            "this fault needs a prefix cache; set the option kv_cache_config.enable_block_reuse"
        )
    return engine.pool


def ignores_adapter(engine: Engine) -> None:
    """Every adapter, and the base model, share their blocks."""
    _pool(engine).root = lambda adapter: ""


def near_prefix(engine: Engine) -> None:
    """A full block's last token is left out of the comparison."""
    pool = _pool(engine)
    exact = pool.common

    def common(stored: Tokens, wanted: Tokens) -> int:
        count = exact(stored, wanted)
        return count + (count + 1 == len(stored) == len(wanted) == pool.size)

    pool.common = common


def stale_block(engine: Engine) -> None:
    """An evicted block stays in the index, so its old prefix finds another request's content."""

    def evict(block: Block) -> None:
        block.entry = None

    _pool(engine).evict = evict


FAULTS: dict[str, Callable[[Engine], None]] = {
    "cache-ignores-adapter": ignores_adapter,
    "cache-near-prefix": near_prefix,
    "stale-block": stale_block,
}
