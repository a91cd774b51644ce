"""Faults in where the model takes a token to be."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ....core.errors import Unsupported
from ..engine import Engine

_TABLE = 32


def _moved(engine: Engine, move: Callable[[Any, bool], Any]) -> None:
    """`move` takes the right positions, and whether this is a decode step."""
    if engine.model.config.is_encoder_decoder:
        raise Unsupported("this fault needs a decoder-only model")

    class Moved(engine.batch_class):  # type: ignore[name-defined]
        def inputs(self, ids: Any) -> dict[str, Any]:
            found = super().inputs(ids)
            if "position_ids" not in found:
                raise Unsupported("this fault needs a model that takes position ids")
            decoding = self.cache is not None and ids.shape[1] == 1
            return found | {"position_ids": move(found["position_ids"], decoding)}

    engine.batch_class = Moved


def decode_position(engine: Engine) -> None:
    """Decode steps, and only they, are one position too far."""
    _moved(engine, lambda positions, decoding: positions + decoding)


def position_limit(engine: Engine) -> None:
    """The table of positions is too short, and its last entry serves for all later ones."""
    _moved(engine, lambda positions, _: positions.clamp(max=_TABLE))


def rope_base(engine: Engine) -> None:
    """RoPE's base is a fifth too large."""
    tables = [table for name, table in engine.model.named_buffers() if name.endswith("inv_freq")]
    if not tables:
        raise Unsupported("this fault needs a model with rotary positions")
    for table in {table.data_ptr(): table for table in tables}.values():
        table *= 1.2 ** -(torch.arange(len(table), device=table.device) / len(table))


FAULTS: dict[str, Callable[[Engine], None]] = {
    "decode-position": decode_position,
    "position-limit": position_limit,
    "rope-base": rope_base,
}
