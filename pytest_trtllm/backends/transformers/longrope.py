"""LongRoPE, which has one set of RoPE factors for short sequences and another for long ones.

transformers picks the set once for each forward pass, by the longest row of the batch. So a short
row's output would depend on its neighbours, and a row that outgrows the original context while
decoding would attend with long-factor queries to short-factor keys.

Here the logits of each generated token are those of an uncached pass over its own sequence so far,
which is also what Phi-3's `generate` computes for a single prompt. The engine batches only rows of
one regime, and a row that crosses the boundary runs alone and rebuilds its KV cache there.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch

from .batch import Batch, Row

Regime = Literal["short", "crossing", "long"]
# Phi-3's first configs called it "su".
_ROPE_TYPES = ("longrope", "su")


def switch_length(config: Any) -> int | None:
    """Return the longest sequence that uses LongRoPE's short factors, or None without LongRoPE."""
    config = config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    per_layer_type = [value for value in rope.values() if isinstance(value, Mapping)]
    for parameters in per_layer_type or [rope]:
        if parameters.get("rope_type", parameters.get("type")) in _ROPE_TYPES:
            name = "original_max_position_embeddings"
            length = parameters.get(name) or getattr(config, name, None)
            return int(length or config.max_position_embeddings)
    return None


def regime(row: Row, switch: int | None) -> Regime:
    """Return which LongRoPE factors a row uses from its prefill to its last decode step.

    It is "crossing" if the row outgrows the length `switch` while decoding, and "short" if that is
    None.
    """
    # The last generated token is never fed back.
    final_length = len(row.tokens) + row.steps - 1
    if switch is None or final_length <= switch:
        return "short"
    return "long" if len(row.tokens) > switch else "crossing"


class LongRopeBatch(Batch):
    """A batch whose rows share a regime. Rows that cross the boundary must be equally long."""

    def __init__(self, model: Any, rows: Sequence[Row], adapters: Any) -> None:
        super().__init__(model, rows, adapters)
        self.switch = switch_length(model.config) or 0
        self.sequences = [row.tokens for row in rows]

    def prefill(self, keep: int = 1) -> Any:
        """Run the prompts, and return the last `keep` positions' logits.

        If those lie on both sides of LongRoPE's boundary, each side is computed with its own
        factors.
        """
        length = max(map(len, self.sequences))
        straddles_switch = length - keep < self.switch < length
        # Engines score a prompt in one pass, so all of a long prompt has the long factors.
        if self.rows[0].scores_prompt or not straddles_switch:
            return super().prefill(keep)
        return self._recompute(keep)

    def extend(self, tokens: Sequence[Sequence[int]]) -> Any:
        """Feed tokens to each row and return their logits. Crossing the boundary rebuilds the
        cache.
        """
        before = max(map(len, self.sequences))
        self.sequences = [(*old, *new) for old, new in zip(self.sequences, tokens, strict=True)]
        after = max(map(len, self.sequences))
        if before <= self.switch < after:
            return self._recompute(after - before)
        return super().extend(tokens)

    def select(self, indices: Sequence[int]) -> None:
        """Keep only the rows at `indices`, with their KV cache and their tokens so far."""
        super().select(indices)
        self.sequences = [self.sequences[index] for index in indices]

    def _recompute(self, keep: int) -> Any:
        """Rebuild the cache with the long factors, and return the last `keep` positions' logits.

        Those of them that lie within the original context come from a pass with the short factors.
        """
        ids, mask = self.padded(self.sequences, left=True)
        long_positions = ids.shape[1] - self.switch
        passes = [(self.switch, keep - long_positions), (ids.shape[1], long_positions)]
        logits = []
        for length, kept in passes:
            if kept > 0:
                self.cache, self.mask = None, mask[:, :length]
                logits.append(self.forward(ids[:, :length], kept))
        return torch.cat(logits, dim=1)
