"""Faults in what a batch gives the model: masks, positions and the KV cache."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ....core.errors import Unsupported
from ..batch import Batch
from ..quantize import FP8_MOST, rounded

_TILE = 128
_RING = 48
_TABLE = 32
_BLOCK = 16


class PaddingLeak(Batch):
    """Only a tile's worth of each row's padding is masked, so rows of like length are right."""

    def inputs(self, ids: Any) -> dict[str, Any]:
        found = super().inputs(ids)
        mask = found["attention_mask"]
        return found | {"attention_mask": mask | ((1 - mask).cumsum(1) > _TILE)}


class DecodeForgets(Batch):
    """What decoding wrote is lost after a while, as in a ring buffer. A new prefill heals it."""

    def inputs(self, ids: Any) -> dict[str, Any]:
        if self.model.config.is_encoder_decoder:
            raise Unsupported("this fault needs a decoder-only model")
        mask = self.mask.clone()
        mask[:, mask.shape[1] - self.steps : -_RING] = 0
        return super().inputs(ids) | {"attention_mask": mask}


class BadRow(Batch):
    """The sixth row of a batch cannot see the first half of its prompt while decoding."""

    def prefill(self, keep: int = 1) -> Any:
        logits = super().prefill(keep)
        if len(self.rows) > 5:
            self.mask[5, : -len(self.rows[5].tokens) // 2] = 0
        return logits


class StaleBeamCache(Batch):
    """Beams change places, and their KV caches stay where they were."""

    def select(self, indices: Sequence[int]) -> None:
        if len(indices) != len(self.rows) or self.rows[0].request.sampling.beam_width == 1:
            super().select(indices)


def _moving(move: Callable[[Any, bool], Any]) -> type[Batch]:
    """`move` takes the right positions, and whether this is a decode step."""

    class Moved(Batch):
        def inputs(self, ids: Any) -> dict[str, Any]:
            found = super().inputs(ids)
            if "position_ids" not in found:
                raise Unsupported("this fault needs a decoder-only model that takes position ids")
            decoding = self.cache is not None and ids.shape[1] == 1
            return found | {"position_ids": move(found["position_ids"], decoding)}

    return Moved


# Decode steps, and only they, are one position too far.
DecodePosition = _moving(lambda positions, decoding: positions + decoding)
# The table of positions is too short, and its last entry serves for all later ones.
PositionLimit = _moving(lambda positions, _: positions.clamp(max=_TABLE))


def _storing(damage: Callable[[Any, Any], Any]) -> type[Batch]:
    """`damage` takes new entries as [rows, heads, tokens, width], and their places in the row."""

    class Lossy(Batch):
        def forward(self, ids: Any, keep: int) -> Any:
            if getattr(self.model, "_is_stateful", False):
                raise Unsupported("this fault needs a model with no recurrent layers")
            logits = super().forward(ids, keep)
            for entries in self.cached():
                new = entries[:, :, -ids.shape[1] :]
                new.copy_(damage(new, self.mask.cumsum(1)[:, None, -new.shape[2] :, None]))
            return logits

    return Lossy


# With a scale for each token and head, and with none.
Int8KvCache = _storing(lambda new, _: rounded(new, "int8"))
Fp8KvCache = _storing(lambda new, _: new.clamp(-FP8_MOST, FP8_MOST).to(torch.float8_e4m3fn))
# The last slot of each block is never written.
LostKvEntry = _storing(lambda new, places: new * (places % _BLOCK != 0))
