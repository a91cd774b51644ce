"""Ways to compute a linear layer: as a GPU rounds, as tensor parallelism does, and quickly."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.functional import linear

from . import anatomy

# With fewer tokens, a product takes as long as reading its weights, in any precision.
_COMPUTE_BOUND_TOKENS = 128
# This many weights stay in the CPU's cache between being converted to float32 and being used.
_SLICE_VALUES = 1 << 19
# This clears the 13 lowest bits of a float32, which TF32 lacks.
_TF32_MASK = -0x2000


def product(inputs: Any, weight: Any, bias: Any = None) -> Any:
    """Return `inputs @ weight.T + bias`. Half precision accumulates in float32, as on a GPU.

    Most CPUs have no half matrix units, and torch's fallback is several times slower than this.
    """
    if not inputs.is_cpu or inputs.element_size() != 2:
        return linear(inputs, weight, bias)
    outputs, width = weight.shape
    columns = inputs.reshape(-1, width).float().T
    slices = weight.split(max(1, _SLICE_VALUES // width))
    sums = torch.cat([rows.float() @ columns for rows in slices]).T
    if bias is not None:
        sums = sums + bias.float()
    return sums.to(inputs.dtype).contiguous().view(*inputs.shape[:-1], outputs)


def in_one_sum(module: Any, inputs: Any) -> Any:
    """Return a linear layer's output, accumulated in float32 and rounded once."""
    return product(inputs, anatomy.matrix(module), module.bias)


def in_two_halves(module: Any, inputs: Any) -> Any:
    """Return a linear layer's output as the sum of two rounded products of half the inputs each."""
    first, second = map(product, inputs.chunk(2, -1), anatomy.matrix(module).chunk(2, -1))
    return first + second if module.bias is None else first + second + module.bias


def in_two_tf32_terms(module: Any, inputs: Any) -> Any:
    """Return a linear layer's output from two TF32 products, of the inputs' high and low bits.

    It runs on tensor cores, and keeps 21 of float32's 24 bits if the weights came from half
    precision. With few tokens it would be no faster, so one plain product is used.
    """
    if inputs.shape[:-1].numel() < _COMPUTE_BOUND_TOKENS:
        return in_one_sum(module, inputs)
    high = (inputs.view(torch.int32) & _TF32_MASK).view(torch.float32)
    torch.set_float32_matmul_precision("high")
    try:
        output = in_one_sum(module, high)
        low = (inputs - high).flatten(0, -2)
        output.view(-1, output.shape[-1]).addmm_(low, anatomy.matrix(module).T)
    finally:
        torch.set_float32_matmul_precision("highest")
    return output
