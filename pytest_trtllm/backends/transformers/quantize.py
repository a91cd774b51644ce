"""Weight-only quantisation by rounding to nearest. Values lose their bits but keep their dtype."""

from __future__ import annotations

from typing import Any

from ...core.quantization import Scheme
from ..quantized import numbers
from . import anatomy

SCHEMES = ("int8", "int4", "fp8")
_INT4_GROUP = 32


def rounded(weight: Any, scheme: str) -> Any:
    """Return a matrix, or a stack of them, quantised to one of SCHEMES and dequantised again.

    int8 has a scale for each output, int4 for each group of 32 inputs, and fp8 for each matrix.
    If the inputs do not divide into such groups, int4 has a scale for each output too.
    """
    if scheme == "fp8":
        return numbers.rounded(weight, Scheme("float", 8, block=(weight.shape[-2], 0)))
    by_group = Scheme("int", 8 if scheme == "int8" else 4, block=(1, 0))
    width = weight.shape[-1]
    if scheme == "int4" and width % _INT4_GROUP == 0:
        width = _INT4_GROUP
    groups = weight.float().reshape(-1, width)
    # The largest magnitude maps to the highest code, 127 or 7, so that nothing is clipped. The
    # scales that `numbers` would choose map it half a code higher.
    _, highest_code = numbers.limits(by_group)
    scales = groups.abs().amax(1).clamp(min=1e-12) / highest_code
    values = numbers.rounded(groups, by_group, scales.view(-1, 1, 1, 1))
    return values.reshape(weight.shape).to(weight.dtype)


def quantize(model: Any, scheme: str) -> None:
    """Round the matrices in the model's layers to `scheme`, in place and keeping their dtype.

    Stacked experts are included. As in real engines, the embeddings and the head are left alone.
    """
    for layer in anatomy.layers(model):
        experts = [weight.data for weight in layer.parameters() if weight.ndim == 3]
        for weight in (*map(anatomy.matrix, anatomy.linears(layer)), *experts):
            weight.copy_(rounded(weight, scheme))
