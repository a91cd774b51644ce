"""Running long prompts in blocks of tokens, so that memory grows with their length, not its square.

The blocks are inside each layer. A chunked prefill through the KV cache would change what some
models compute, as where RoPE depends on the prompt's length.
"""

from __future__ import annotations

import sys
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

from ..transformers import anatomy

# The most tokens that go through an MLP at once.
MAX_MLP_TOKENS = 4096
# The most attention scores that eager attention has in memory at once.
MAX_SCORES = 1 << 26


def in_blocks(model: Any) -> ExitStack:
    """Patch the model's attention and MLPs to use less memory, until the returned stack closes."""
    patches = ExitStack()

    def wrap(owner: Any, name: str, wrapper: Any) -> None:
        """Replace the owner's function by `wrapper`, which gets the original as first argument."""
        patches.enter_context(patch.object(owner, name, partial(wrapper, getattr(owner, name))))

    wrap(torch.nn.functional, "scaled_dot_product_attention", _fused_attention)
    for family in {sys.modules[type(layer).__module__] for layer in anatomy.layers(model)}:
        if hasattr(family, "eager_attention_forward"):
            wrap(family, "eager_attention_forward", _eager_attention_in_blocks)
    for layer in anatomy.layers(model):
        if isinstance(getattr(layer, "mlp", None), torch.nn.Module):
            wrap(layer.mlp, "forward", _mlp_in_blocks)
    return patches


def _fused_attention(
    attention: Any, query: Any, key: Any, value: Any, *args: Any, **kwargs: Any
) -> Any:
    """Call torch's fused `attention`, repeating grouped KV heads first if in float32 on a GPU.

    With grouped heads in float32, torch would fall back on a kernel that stores every score.
    """
    if query.is_cuda and query.dtype == torch.float32 and kwargs.pop("enable_gqa", False):
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    return attention(query, key, value, *args, **kwargs)


def _eager_attention_in_blocks(
    attention: Any, module: Any, query: Any, key: Any, *args: Any, **kwargs: Any
) -> Any:
    """Call a family's eager `attention` on one block of queries at a time, and join the outputs.

    The attention weights are then returned as None. A call that is small, or whose arguments
    cannot be split by query, is passed on whole.
    """
    queries = query.shape[2]
    block_size = max(1, MAX_SCORES // (len(query) * query.shape[1] * key.shape[2]))
    if len(args) < 2:
        args = (*args, kwargs.pop("attention_mask", None))
    value, mask, *other_args = args
    has_other_tensors = any(torch.is_tensor(x) and x.ndim > 2 for x in kwargs.values())
    if queries <= block_size or mask is None or mask.shape[-2] != queries or has_other_tensors:
        return attention(module, query, key, value, mask, *other_args, **kwargs)
    outputs = []
    blocks = zip(query.split(block_size, 2), mask.split(block_size, -2), strict=True)
    for block_query, block_mask in blocks:
        # A causal mask hides every key after the block's last query, so those are left out.
        visible = (
            block_mask if mask.dtype == torch.bool else block_mask > torch.finfo(mask.dtype).min
        )
        end = int(visible.flatten(0, -2).any(0).cumsum(0).argmax()) + 1
        inputs = block_query, key[:, :, :end], value[:, :, :end], block_mask[..., :end]
        outputs.append(attention(module, *inputs, *other_args, **kwargs)[0])
    return torch.cat(outputs, 1), None


def _mlp_in_blocks(forward: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    """Call an MLP's `forward` on one block of a long input at a time, and join the outputs."""
    if x.ndim != 3 or x.shape[1] <= MAX_MLP_TOKENS or args or kwargs:
        return forward(x, *args, **kwargs)
    outputs = [forward(block.contiguous()) for block in x.split(MAX_MLP_TOKENS, 1)]
    # Some also return their router's scores, which only training reads.
    if isinstance(outputs[0], tuple):
        return torch.cat([output[0] for output in outputs], 1), *outputs[0][1:]
    return torch.cat(outputs, 1)
