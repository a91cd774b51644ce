"""Weight-only quantisation by rounding. The values lose their bits but keep the model's dtype."""

from __future__ import annotations

from typing import Any

import torch

from . import anatomy

SCHEMES = ("int8", "int4", "fp8")
FP8_MOST = 448
_GROUP = 32


def rounded(weight: Any, scheme: str) -> Any:
    """int8 has a scale an output, int4 one a group of inputs, and FP8 one a matrix."""
    values = weight.float()
    if scheme == "fp8":
        scale = values.abs().amax(dim=(-2, -1), keepdim=True).clamp(min=1e-12) / FP8_MOST
        return ((values / scale).to(torch.float8_e4m3fn).float() * scale).to(weight.dtype)
    if scheme == "int4" and values.shape[-1] % _GROUP == 0:
        values = values.unflatten(-1, (-1, _GROUP))
    scale = values.abs().amax(dim=-1, keepdim=True).clamp(min=1e-12)
    scale = scale / (127 if scheme == "int8" else 7)
    return ((values / scale).round() * scale).reshape(weight.shape).to(weight.dtype)


def quantize(model: Any, scheme: str) -> None:
    """Round the matrices in the model's layers to `scheme`, in place and keeping their dtype.

    Stacked experts are included. As in real engines, the embeddings and the head are left alone.
    """
    for layer in anatomy.layers(model):
        experts = [weight.data for weight in layer.parameters() if weight.ndim == 3]
        for weight in (*map(anatomy.matrix, anatomy.linears(layer)), *experts):
            weight.copy_(rounded(weight, scheme))
