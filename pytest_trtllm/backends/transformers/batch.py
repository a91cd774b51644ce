"""Rows that go through the model together, with their KV cache."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers

from ...core.generation import Request


@dataclass(frozen=True)
class Row:
    request: Request
    prompt: tuple[int, ...]

    @property
    def tokens(self) -> tuple[int, ...]:
        return (*self.prompt, *self.request.prefix)

    @property
    def steps(self) -> int:
        return self.request.sampling.max_new_tokens

    def after(self, tokens: Sequence[int]) -> Row:
        return Row(replace(self.request, prefix=(*self.request.prefix, *tokens)), self.prompt)

    @property
    def scored(self) -> bool:
        return self.request.output.context_logits or self.request.output.prompt_logprobs is not None

    @property
    def alone(self) -> bool:
        return self.scored or self.request.sampling.beam_width > 1


class Batch:
    """For a decoder-only model. Rows are padded on the left."""

    use_cache = True

    def __init__(self, model: Any, rows: Sequence[Row], adapters: Any) -> None:
        self.model = model
        self.rows = list(rows)
        self.adapters = adapters
        self.steps = 0
        self.accepted = inspect.signature(type(model).forward).parameters
        self.cache_name = next(
            name for name in ("cache", "past_key_values", "cache_params") if name in self.accepted
        )
        self.cache: Any = None
        self.mask: Any = None

    def prefill(self, keep: int = 1) -> Any:
        """Float32 logits of the last `keep` positions, as [rows, keep, vocabulary]."""
        self._adapt()
        ids, self.mask = self.first_input()
        return self.forward(ids, keep)

    def first_input(self) -> tuple[Any, Any]:
        return self.padded([row.tokens for row in self.rows], left=True)

    def step(self, tokens: Sequence[int]) -> Any:
        """Feed one token a row, and give the next logits as [rows, vocabulary]."""
        self.steps += 1
        return self.extend([(token,) for token in tokens])[:, 0]

    def extend(self, tokens: Sequence[Sequence[int]]) -> Any:
        """Feed several. A row that gets fewer than others cannot go on afterwards."""
        ids, mask = self.padded(tokens, left=False)
        self.mask = torch.cat([self.mask, mask], dim=1)
        return self.forward(ids, ids.shape[1])

    def select(self, indices: Sequence[int]) -> None:
        """Keep, repeat or reorder rows."""
        index = torch.tensor(indices, device=self.model.device)
        self.rows = [self.rows[i] for i in indices]
        self.mask = self.mask[index]
        self.cache.reorder_cache(index)

    def cached(self) -> list[Any]:
        """Each layer's keys, then its values, as [rows, heads, length, width]."""
        return [tensor for layer in self.cache for tensor in layer[:2]]

    def _adapt(self) -> None:
        if self.adapters:
            self.adapters.use([row.request.adapter for row in self.rows])

    def inputs(self, ids: Any) -> dict[str, Any]:
        found = {"input_ids": ids, "attention_mask": self.mask}
        if "position_ids" in self.accepted:
            found["position_ids"] = (self.mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        return found

    def forward(self, ids: Any, keep: int) -> Any:
        self._adapt()
        inputs = self.inputs(ids)
        if "logits_to_keep" in self.accepted:
            inputs["logits_to_keep"] = keep
        output = self.model(**inputs, use_cache=self.use_cache, **{self.cache_name: self.cache})
        self.cache = getattr(output, self.cache_name)
        # Some models in transformers 4 start with one, which cannot reorder its rows.
        if isinstance(self.cache, tuple):
            halves = self.model.config.is_encoder_decoder
            kind = transformers.EncoderDecoderCache if halves else transformers.DynamicCache
            self.cache = kind.from_legacy_cache(self.cache)
        return output.logits[:, -keep:].float()

    def padded(self, sequences: Sequence[Sequence[int]], left: bool) -> tuple[Any, Any]:
        width, rows = max(map(len, sequences)), []
        for row, tokens in zip(self.rows, sequences, strict=True):
            own = [(token, 1) for token in tokens]
            padding = [(row.request.sampling.pad_id or 0, 0)] * (width - len(own))
            rows.append(padding + own if left else own + padding)
        return torch.tensor(rows, device=self.model.device).permute(2, 0, 1).contiguous().unbind()


class EncoderDecoderBatch(Batch):
    """Prefixes must be equally long, as such decoders take no position ids."""

    def first_input(self) -> tuple[Any, Any]:
        ids, self.encoder_mask = self.padded([row.prompt for row in self.rows], left=False)
        encoder = self.model.get_encoder()
        self.encoded = encoder(input_ids=ids, attention_mask=self.encoder_mask).last_hidden_state
        config = self.model.generation_config
        first = (config.decoder_start_token_id, config.forced_bos_token_id)
        start = tuple(token for token in first if token is not None)
        return self.padded([(*start, *row.request.prefix) for row in self.rows], left=False)

    def select(self, indices: Sequence[int]) -> None:
        super().select(indices)
        self.encoded = self.encoded[list(indices)]
        self.encoder_mask = self.encoder_mask[list(indices)]

    def inputs(self, ids: Any) -> dict[str, Any]:
        return {
            "encoder_outputs": (self.encoded,),
            "attention_mask": self.encoder_mask,
            "decoder_input_ids": ids,
        }
