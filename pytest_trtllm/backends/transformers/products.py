"""Ways to work out a linear layer: as a GPU rounds, as tensor parallelism does, and quickly."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.functional import linear

from . import anatomy

# With fewer tokens, a product takes as long as reading its weights, in any precision.
_MANY_TOKENS = 128


def product(inputs: Any, weight: Any, bias: Any = None) -> Any:
    """In half precision, with a float32 sum as on a GPU.

    Most CPUs have no half matrix units, and torch's fallback is several times slower than this.
    """
    if not inputs.is_cpu or inputs.element_size() != 2:
        return linear(inputs, weight, bias)
    outputs, width = weight.shape
    columns = inputs.reshape(-1, width).float().T
    # In slices that stay in the CPU's cache between being widened and being used.
    slices = weight.split(max(1, (1 << 19) // width))
    sums = torch.cat([part.float() @ columns for part in slices]).T
    if bias is not None:
        sums = sums + bias.float()
    return sums.to(inputs.dtype).contiguous().view(*inputs.shape[:-1], outputs)


def whole(module: Any, inputs: Any) -> Any:
    return product(inputs, anatomy.matrix(module), module.bias)


def in_two_halves(module: Any, inputs: Any) -> Any:
    first, second = map(product, inputs.chunk(2, -1), anatomy.matrix(module).chunk(2, -1))
    return first + second if module.bias is None else first + second + module.bias


def in_two_terms(module: Any, inputs: Any) -> Any:
    """On tensor cores, for half weights: two products in TF32 hold 21 bits of float32's 24."""
    if inputs.shape[:-1].numel() < _MANY_TOKENS:
        return whole(module, inputs)
    high = (inputs.view(torch.int32) & -0x2000).view(torch.float32)
    torch.set_float32_matmul_precision("high")
    try:
        found, low = whole(module, high), (inputs - high).flatten(0, -2)
        found.view(-1, found.shape[-1]).addmm_(low, anatomy.matrix(module).T)
    finally:
        torch.set_float32_matmul_precision("highest")
    return found
