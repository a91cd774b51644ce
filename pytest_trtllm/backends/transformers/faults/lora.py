"""Faults in serving adapters. They need `lora` in the configuration."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ....core.errors import Unsupported
from ....core.generation import Adapter
from ..engine import Engine
from ..lora.changes import Change


def _slots(engine: Engine) -> Any:
    if engine.adapters is None:
        raise Unsupported("this fault needs room for adapters; set lora")
    return engine.adapters


def ignored_alpha(engine: Engine) -> None:
    """Every adapter has the scale 1."""
    slots = _slots(engine)
    install = slots.install

    def unscaled(changes: Mapping[str, Change]) -> str:
        return install({n: replace(c, alpha=c.rank, rslora=False) for n, c in changes.items()})

    slots.install = unscaled


def swapped_adapters(engine: Engine) -> None:
    """The first two adapters of a batch get each other's rows."""
    slots = _slots(engine)
    use = slots.use

    def swapped(adapters: Sequence[Adapter | None]) -> None:
        pair = list(dict.fromkeys(filter(None, adapters)))[:2]
        other: dict[Any, Adapter] = dict(zip(pair, reversed(pair), strict=True))
        use([other.get(adapter, adapter) for adapter in adapters])

    slots.use = swapped


def stale_adapter(engine: Engine) -> None:
    """An adapter that has left host memory is not read again, and gets the newest one's weights."""
    slots = _slots(engine)
    fetch, seen = slots.fetch, set()

    def stale(adapter: Adapter) -> Mapping[str, Change]:
        if adapter in seen and adapter not in slots.on_host:
            return next(reversed(slots.on_host.values()))
        seen.add(adapter)
        return fetch(adapter)

    slots.fetch = stale


FAULTS: dict[str, Callable[[Engine], None]] = {
    "ignored-alpha": ignored_alpha,
    "swapped-adapters": swapped_adapters,
    "stale-adapter": stale_adapter,
}
