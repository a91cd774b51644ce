"""Requests that go through the model together, with their attention mask and KV cache."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import transformers

from ...core.generation import Request
from .images import ImageInputs


@dataclass(frozen=True)
class Row:
    """One sequence of a batch: a request, and the token ids of its prompt.

    Its repr, with the names of the class and fields, is part of the keys in the oracle's journal.
    """

    request: Request
    prompt: tuple[int, ...]

    @property
    def tokens(self) -> tuple[int, ...]:
        """Return the ids that precede the first generated token: the prompt, then the prefix."""
        return (*self.prompt, *self.request.prefix)

    @property
    def steps(self) -> int:
        """Return the most tokens that this row may generate."""
        return self.request.sampling.max_new_tokens

    def extended(self, tokens: Sequence[int]) -> Row:
        """Return a copy of this row with `tokens` added to its prefix, as if already generated."""
        return Row(replace(self.request, prefix=(*self.request.prefix, *tokens)), self.prompt)

    @property
    def scores_prompt(self) -> bool:
        """Return whether the request asks for the logits or logprobs of its prompt's tokens."""
        return self.request.output.context_logits or self.request.output.prompt_logprobs is not None

    @property
    def needs_own_batch(self) -> bool:
        """Return whether the row cannot share a batch, as it scores its prompt or uses beams."""
        return self.scores_prompt or self.request.sampling.beam_width > 1


class Batch:
    """Rows that a decoder-only model runs together. They are padded on the left.

    `adapters` applies each row's LoRA adapter, or is None. `steps` counts the decode steps so far.
    `images` are those of the batch's only request, if it has any.
    """

    use_cache = True
    images: ImageInputs | None = None

    def __init__(self, model: Any, rows: Sequence[Row], adapters: Any) -> None:
        self.model = model
        self.rows = list(rows)
        self.adapters = adapters
        self.steps = 0
        self._forward_parameters = inspect.signature(type(model).forward).parameters
        self._cache_name = next(
            name
            for name in ("cache", "past_key_values", "cache_params")
            if name in self._forward_parameters
        )
        self.cache: Any = None
        self.mask: Any = None

    def prefill(self, keep: int = 1) -> Any:
        """Run the prompts, and return the last `keep` positions' logits.

        They are in float32, as [rows, keep, vocabulary].
        """
        self._set_adapters()
        ids, self.mask = self.prefill_input()
        return self.forward(ids, keep)

    def prefill_input(self) -> tuple[Any, Any]:
        """Return the ids and the attention mask of the rows' prompts, padded on the left."""
        return self.padded([row.tokens for row in self.rows], left=True)

    def step(self, tokens: Sequence[int]) -> Any:
        """Feed one token to each row, and return the next logits as [rows, vocabulary]."""
        self.steps += 1
        return self.extend([(token,) for token in tokens])[:, 0]

    def extend(self, tokens: Sequence[Sequence[int]]) -> Any:
        """Feed several tokens to each row, and return their logits as [rows, tokens, vocabulary].

        A row that gets fewer than others is padded on the right, and cannot go on afterwards.
        """
        ids, mask = self.padded(tokens, left=False)
        self.mask = torch.cat([self.mask, mask], dim=1)
        return self.forward(ids, ids.shape[1])

    def select(self, indices: Sequence[int]) -> None:
        """Keep only the rows at `indices`, with their KV cache. Rows may repeat or change order."""
        index = torch.tensor(indices, device=self.model.device)
        self.rows = [self.rows[i] for i in indices]
        self.mask = self.mask[index]
        self.cache.reorder_cache(index)

    def cache_tensors(self) -> list[Any]:
        """Return each layer's cached keys and then its values, as [rows, heads, length, width]."""
        return [tensor for layer in self.cache for tensor in layer[:2]]

    def _set_adapters(self) -> None:
        """Make the model apply each row's LoRA adapter, if the engine has any."""
        if self.adapters:
            self.adapters.use([row.request.adapter for row in self.rows])

    def inputs(self, ids: Any) -> dict[str, Any]:
        """Return the model's arguments for these new ids: with the mask, and positions if taken."""
        inputs = {"input_ids": ids, "attention_mask": self.mask}
        if "position_ids" in self._forward_parameters:
            inputs["position_ids"] = (self.mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        return inputs

    def forward(self, ids: Any, keep: int) -> Any:
        """Run the model on new ids, update the KV cache, and return the last `keep` logits.

        They are in float32, as [rows, keep, vocabulary]. The mask must already cover `ids`.
        """
        self._set_adapters()
        inputs = self.inputs(ids)
        if "logits_to_keep" in self._forward_parameters:
            inputs["logits_to_keep"] = keep
        inputs |= {"use_cache": self.use_cache, self._cache_name: self.cache}
        with self.images.added_to(inputs) if self.images else nullcontext(inputs) as arguments:
            output = self.model(**arguments)
        self.cache = getattr(output, self._cache_name)
        # Some models in transformers 4 return a tuple, which cannot reorder its rows.
        if isinstance(self.cache, tuple):
            if self.model.config.is_encoder_decoder:
                self.cache = transformers.EncoderDecoderCache.from_legacy_cache(self.cache)
            else:
                self.cache = transformers.DynamicCache.from_legacy_cache(self.cache)
        return output.logits[:, -keep:].float()

    def padded(self, sequences: Sequence[Sequence[int]], left: bool) -> tuple[Any, Any]:
        """Pad each row's sequence on the left or the right, and return the ids and their mask."""
        width = max(map(len, sequences))
        ids, mask = both = np.zeros((2, len(sequences), width), dtype=np.int64)
        for index, (row, tokens) in enumerate(zip(self.rows, sequences, strict=True)):
            content = slice(width - len(tokens), width) if left else slice(len(tokens))
            ids[index] = row.request.sampling.pad_id or 0
            ids[index, content], mask[index, content] = tokens, 1
        return torch.from_numpy(both).to(self.model.device).unbind()


class EncoderDecoderBatch(Batch):
    """Rows that an encoder-decoder model runs together. The prompts go to the encoder.

    The rows' prefixes must be equally long, as such decoders take no position ids.
    """

    def prefill_input(self) -> tuple[Any, Any]:
        """Run the encoder, and return the decoder's first ids and mask: start tokens and prefix."""
        ids, self.encoder_mask = self.padded([row.prompt for row in self.rows], left=False)
        encoder = self.model.get_encoder()
        self.encoded = encoder(input_ids=ids, attention_mask=self.encoder_mask).last_hidden_state
        config = self.model.generation_config
        start_ids = (config.decoder_start_token_id, config.forced_bos_token_id)
        start = tuple(token for token in start_ids if token is not None)
        return self.padded([(*start, *row.request.prefix) for row in self.rows], left=False)

    def select(self, indices: Sequence[int]) -> None:
        """Keep only the rows at `indices`, with their KV cache and their encoder outputs."""
        super().select(indices)
        self.encoded = self.encoded[list(indices)]
        self.encoder_mask = self.encoder_mask[list(indices)]

    def inputs(self, ids: Any) -> dict[str, Any]:
        """Return the model's arguments for these new decoder ids, with the encoder's outputs."""
        return {
            "encoder_outputs": (self.encoded,),
            "attention_mask": self.encoder_mask,
            "decoder_input_ids": ids,
        }
