"""Faults in what a batch gives the model: masks, positions and the KV cache."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ....core.errors import Unsupported
from ..batch import Batch
from ..quantize import rounded

# The sizes of the imagined kernels and buffers, in tokens.
_TILE_TOKENS = 128
_RING_BUFFER_TOKENS = 48
_BLOCK_TOKENS = 16
_LAST_POSITION = 32
_BAD_ROW = 5
_FP8_MAX = 448


class PaddingLeak(Batch):
    """A fault in which only one tile of each row's padding is masked.

    Rows of similar length are therefore still right.
    """

    def inputs(self, ids: Any) -> dict[str, Any]:
        """Return the model's arguments, with each row's padding beyond the first tile unmasked."""
        inputs = super().inputs(ids)
        mask = inputs["attention_mask"]
        return inputs | {"attention_mask": mask | ((1 - mask).cumsum(1) > _TILE_TOKENS)}


class DecodeForgets(Batch):
    """A fault in which old decoded tokens drop out of the KV cache, as in a ring buffer.

    A new prefill of the same tokens is right.
    """

    def inputs(self, ids: Any) -> dict[str, Any]:
        """Return the model's arguments, with all but the most recent decoded tokens masked out."""
        if self.model.config.is_encoder_decoder:
            raise Unsupported("this fault needs a decoder-only model")
        mask = self.mask.clone()
        mask[:, mask.shape[1] - self.steps : -_RING_BUFFER_TOKENS] = 0
        return super().inputs(ids) | {"attention_mask": mask}


class BadRow(Batch):
    """A fault in which a batch's sixth row cannot see its prompt's first half while decoding."""

    def prefill(self, keep: int = 1) -> Any:
        """Return the right prefill logits, and then mask out the first half of the sixth row's
        prompt.
        """
        logits = super().prefill(keep)
        if len(self.rows) > _BAD_ROW:
            self.mask[_BAD_ROW, : -len(self.rows[_BAD_ROW].tokens) // 2] = 0
        return logits


class StaleBeamCache(Batch):
    """A fault in which beams change places, and their KV caches stay where they were."""

    def select(self, indices: Sequence[int]) -> None:
        """Select the rows at `indices`, but wrongly do nothing where beams are only reordered."""
        if len(indices) != len(self.rows) or self.rows[0].request.sampling.beam_width == 1:
            super().select(indices)


def _position_fault(move: Callable[[Any, bool], Any]) -> type[Batch]:
    """Return a faulty batch class that passes its position ids through `move`.

    `move` takes the right positions, and whether this is a decode step.
    """

    class WrongPositions(Batch):
        """A batch that gives the model wrong position ids."""

        def inputs(self, ids: Any) -> dict[str, Any]:
            """Return the model's arguments, with the position ids altered by the fault."""
            inputs = super().inputs(ids)
            if "position_ids" not in inputs:
                raise Unsupported("this fault needs a decoder-only model that takes position ids")
            decoding = self.cache is not None and ids.shape[1] == 1
            return inputs | {"position_ids": move(inputs["position_ids"], decoding)}

    return WrongPositions


# Decode steps, and only they, are one position too far.
DecodePosition = _position_fault(
    lambda positions, decoding: positions + 1 if decoding else positions
)
# The table of positions is too short, and its last entry serves for all later ones.
PositionLimit = _position_fault(lambda positions, _: positions.clamp(max=_LAST_POSITION))


def _cache_fault(damage: Callable[[Any, Any], Any]) -> type[Batch]:
    """Return a faulty batch class that passes each new KV cache entry through `damage`.

    `damage` takes the entries as [rows, heads, tokens, width], and their places in the row, counted
    from 1.
    """

    class LossyCache(Batch):
        """A batch that damages keys and values once they are in the KV cache."""

        def forward(self, ids: Any, keep: int) -> Any:
            """Run the model and return its logits, and then damage the KV cache entries that it
            added.
            """
            if getattr(self.model, "_is_stateful", False):
                raise Unsupported("this fault needs a model with no recurrent layers")
            logits = super().forward(ids, keep)
            for entries in self.cache_tensors():
                new = entries[:, :, -ids.shape[1] :]
                places = self.mask.cumsum(1)[:, None, -new.shape[2] :, None]
                new.copy_(damage(new, places))
            return logits

    return LossyCache


# The cache is rounded to INT8, with a scale for each token and head.
Int8KvCache = _cache_fault(lambda new, _: rounded(new, "int8"))
# The cache is rounded to FP8, with a scale of 1.
Fp8KvCache = _cache_fault(lambda new, _: new.clamp(-_FP8_MAX, _FP8_MAX).to(torch.float8_e4m3fn))
# The last slot of each block is never written.
LostKvEntry = _cache_fault(lambda new, places: new * (places % _BLOCK_TOKENS != 0))
