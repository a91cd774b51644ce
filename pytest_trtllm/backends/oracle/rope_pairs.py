"""Making a model's RoPE rotate other pairs of a head's channels.

RoPE pairs either neighbouring channels, as GPT-J does, or channel i of each half, as GPT-NeoX does.
An engine with the other convention acts as if the channels of queries and keys had been reordered
before the model's own rotation. The order does not matter afterwards, since both share it.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch

NEIGHBOURS, HALVES = "neighbours", "halves"
# Queries and keys have axes for rows, heads, tokens and channels. The angles have none for heads.
_HEAD_AXES = 4


def rotated_width(model: Any) -> int | None:
    """Return how many channels of a head RoPE rotates, or None if it has no single such number."""
    buffers = model.named_buffers()
    widths = {2 * len(buffer) for name, buffer in buffers if name.endswith("inv_freq")}
    return widths.pop() if len(widths) == 1 else None


def rotations(model: Any) -> Iterator[tuple[ModuleType, str]]:
    """Yield the Python module and the name of each function with which the model applies RoPE."""
    for module_name in {type(module).__module__ for module in model.modules()}:
        source = sys.modules[module_name]
        yield from ((source, name) for name in vars(source) if name.startswith("apply_rotary"))


def with_pairs(rotate: Callable[..., Any], pairs: str, width: int) -> Callable[..., Any]:
    """Return a function like `rotate` that pairs NEIGHBOURS or HALVES where that does the other."""
    evens_first = torch.cat([torch.arange(0, width, 2), torch.arange(1, width, 2)])
    order = evens_first if pairs == NEIGHBOURS else evens_first.argsort()

    def reordered(argument: Any) -> Any:
        """Return queries or keys with their rotated channels reordered, and others as they are."""
        if getattr(argument, "ndim", 0) != _HEAD_AXES:
            return argument
        return torch.cat([argument[..., order], argument[..., width:]], dim=-1)

    return lambda *args, **kwargs: rotate(*map(reordered, args), **kwargs)
