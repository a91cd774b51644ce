"""The arguments that a vision-language model takes beside the token ids, in each pass of a row.

Families pad and stack their pixels in different ways, so a row with images runs in a batch of its
own. That batch has several rows only in beam search, where they share their prompt.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.functional import pad

# These say of each token whether it is an image's, and so are zero for generated tokens.
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
# This says which images each token may attend to, in a model with cross-attention.
_CROSS_MASK = "cross_attention_mask"


class ImageInputs:
    """One row's images, from the `processed` tensors that the model's processor made of it."""

    def __init__(self, model: Any, processed: Mapping[str, Any]) -> None:
        self._model = model
        self._tensors = {
            name: value.to(model.device, model.dtype if value.is_floating_point() else value.dtype)
            for name, value in processed.items()
            if torch.is_tensor(value) and name != "attention_mask"
        }
        self._prompt_length = self._tensors["input_ids"].shape[1]
        self._positions = self._multimodal_positions()

    def _multimodal_positions(self) -> Any:
        """Return the prompt's positions as [axes, 1, tokens] under M-RoPE, and otherwise None."""
        locate = getattr(self._model.base_model, "get_rope_index", None)
        if not locate:
            return None
        wanted = inspect.signature(locate).parameters
        return locate(**{name: self._tensors[name] for name in wanted if name in self._tensors})[0]

    @contextmanager
    def added_to(self, inputs: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        """Yield the model's arguments for one pass: the text's `inputs`, and the images' own.

        The pass must run within the block. Only a pass that has the whole prompt gets the pixels.
        """
        ids, length = inputs["input_ids"], inputs["attention_mask"].shape[1]
        generated = length - self._prompt_length
        arguments = dict(inputs)
        is_prefill = ids.shape[1] == length and generated >= 0
        if is_prefill:
            arguments = self._tensors | arguments
            for name in arguments.keys() & _TOKEN_TYPES:
                arguments[name] = pad(arguments[name], (0, generated))
            arguments["input_ids"] = self._without_generated_placeholders(ids)
        if self._positions is not None:
            # An image takes fewer positions than it has tokens, and the text goes on after them.
            later = self._positions.max() + 1 + torch.arange(generated, device=ids.device)
            positions = torch.cat([self._positions, later.expand(len(self._positions), 1, -1)], -1)
            arguments["position_ids"] = positions[..., -ids.shape[1] :].expand(-1, len(ids), -1)
        if _CROSS_MASK in self._tensors:
            tokens = torch.arange(length, device=ids.device).clamp(max=self._prompt_length - 1)
            arguments[_CROSS_MASK] = self._tensors[_CROSS_MASK][:, tokens].expand(
                len(ids), -1, -1, -1
            )
            # transformers 4 needs this to find the new tokens' rows of that mask.
            if "cache_position" in inspect.signature(type(self._model).forward).parameters:
                arguments["cache_position"] = torch.arange(length).to(ids)[-ids.shape[1] :]

        def restore_ids(_: Any, args: Any) -> Any:
            """Give the embedding table the generated tokens as they really are."""
            if args[0].shape != ids.shape or not is_prefill:
                return None
            start = self._prompt_length
            return torch.cat([args[0][:, :start], ids[:, start:]], 1), *args[1:]

        with self._model.get_input_embeddings().register_forward_pre_hook(restore_ids):
            yield arguments

    def _without_generated_placeholders(self, ids: Any) -> Any:
        """Return the ids with 0 for each image token that follows the prompt.

        A model may generate its image token, which is then plain text. But in a pass with pixels,
        transformers would look for an image to put there.
        """
        config = self._model.config
        token = getattr(config, "image_token_id", None) or getattr(config, "image_token_index", -1)
        is_generated = torch.arange(ids.shape[1], device=ids.device) >= self._prompt_length
        return ids.masked_fill(is_generated & (ids == token), 0)
