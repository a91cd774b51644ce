"""Requests that go through Whisper together: clips to its encoder, and prompts to its decoder."""

from __future__ import annotations

from typing import Any

from ..speech import Frontend
from .batch import EncoderDecoderBatch


class SpeechBatch(EncoderDecoderBatch):
    """Rows that a speech model runs together. `frontend` turns their clips into spectrograms.

    The rows' prompts with their prefixes must be equally long, as the decoder gets no position ids.
    """

    frontend: Frontend

    def prefill_input(self) -> tuple[Any, Any]:
        """Run the encoder on the clips, and return the ids and the mask of the decoder's input."""
        features = self.frontend.batch([row.request for row in self.rows])
        encoder = self.model.get_encoder()
        self.encoded = encoder(features.to(self.model.device, self.model.dtype)).last_hidden_state
        # Every clip is padded to the whole window, and the decoder attends to all of that.
        self.encoder_mask = self.encoded.new_ones(self.encoded.shape[:2]).long()
        return self.padded([row.tokens for row in self.rows], left=False)
