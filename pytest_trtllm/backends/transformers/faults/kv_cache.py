"""Faults in what the KV cache keeps. A prefill does not read it, so only decoding shows them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ....core.errors import Unsupported
from ..engine import Engine
from ..quantize import rounded

_FP8_MOST = 448
_BLOCK = 16


def _stored_as(engine: Engine, damage: Callable[[Any, Any], Any]) -> None:
    """`damage` takes new entries as [rows, heads, tokens, width], and their places in the row."""
    if getattr(engine.model, "_is_stateful", False):
        raise Unsupported("this fault needs a model with no recurrent layers")

    class Lossy(engine.batch_class):  # type: ignore[name-defined]
        def forward(self, ids: Any, keep: int) -> Any:
            logits = super().forward(ids, keep)
            for entries in (tensor for layer in self.cache for tensor in layer[:2]):
                new = entries[:, :, -ids.shape[1] :]
                new.copy_(damage(new, self.mask.cumsum(1)[:, None, -new.shape[2] :, None]))
            return logits

    engine.batch_class = Lossy


def int8_cache(engine: Engine) -> None:
    """Keys and values have 8 bits, with a scale for each token and head."""
    _stored_as(engine, lambda new, _: rounded(new, "int8"))


def fp8_cache(engine: Engine) -> None:
    """Keys and values are cast to FP8 with no scale."""
    _stored_as(engine, lambda new, _: new.clamp(-_FP8_MOST, _FP8_MOST).to(torch.float8_e4m3fn))


def lost_entry(engine: Engine) -> None:
    """The last slot of each block is never written."""
    _stored_as(engine, lambda new, places: new * (places % _BLOCK != 0))


FAULTS: dict[str, Callable[[Engine], None]] = {
    "int8-kv-cache": int8_cache,
    "fp8-kv-cache": fp8_cache,
    "lost-kv-entry": lost_entry,
}
