"""Long prompts in blocks of tokens, so that memory grows with their length and not its square.

The blocks are inside each layer. Through the cache they would change what some models compute, as
where RoPE depends on the prompt's length.
"""

from __future__ import annotations

import sys
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

from ..transformers import anatomy

TOKENS = 4096
# The most scores that eager attention holds at once.
SCORES = 1 << 26


def in_blocks(model: Any) -> ExitStack:
    patches = ExitStack()

    def wrap(owner: Any, name: str, wrapper: Any) -> None:
        patches.enter_context(patch.object(owner, name, partial(wrapper, getattr(owner, name))))

    wrap(torch.nn.functional, "scaled_dot_product_attention", _fused)
    for family in {sys.modules[type(layer).__module__] for layer in anatomy.layers(model)}:
        if hasattr(family, "eager_attention_forward"):
            wrap(family, "eager_attention_forward", _eager)
    for layer in anatomy.layers(model):
        if isinstance(getattr(layer, "mlp", None), torch.nn.Module):
            wrap(layer.mlp, "forward", _feed_forward)
    return patches


def _fused(attention: Any, query: Any, key: Any, value: Any, *rest: Any, **named: Any) -> Any:
    """With shared heads in float32, torch would fall back on a kernel that holds every score."""
    if query.is_cuda and query.dtype == torch.float32 and named.pop("enable_gqa", False):
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    return attention(query, key, value, *rest, **named)


def _eager(attention: Any, module: Any, query: Any, key: Any, *rest: Any, **named: Any) -> Any:
    size = max(1, SCORES // (len(query) * query.shape[1] * key.shape[2]))
    value, mask, *more = rest if rest[1:] else (*rest, named.pop("attention_mask", None))
    by_query = [x for x in named.values() if torch.is_tensor(x) and x.ndim > 2]
    if query.shape[2] <= size or mask is None or mask.shape[-2] != query.shape[2] or by_query:
        return attention(module, query, key, value, mask, *more, **named)
    found = []
    for rows, own in zip(query.split(size, 2), mask.split(size, -2), strict=True):
        # A causal mask hides every key after the block's last query.
        seen = own if own.dtype == torch.bool else own > torch.finfo(own.dtype).min
        end = int(seen.flatten(0, -2).any(0).cumsum(0).argmax()) + 1
        given = key[:, :, :end], value[:, :, :end], own[..., :end]
        found.append(attention(module, rows, *given, *more, **named)[0])
    return torch.cat(found, 1), None


def _feed_forward(forward: Any, x: Any, *rest: Any, **named: Any) -> Any:
    if x.ndim != 3 or x.shape[1] <= TOKENS or rest or named:
        return forward(x, *rest, **named)
    blocks = [forward(block.contiguous()) for block in x.split(TOKENS, 1)]
    # Some also give their router's scores, which only training reads.
    if isinstance(blocks[0], tuple):
        return torch.cat([block[0] for block in blocks], 1), *blocks[0][1:]
    return torch.cat(blocks, 1)
