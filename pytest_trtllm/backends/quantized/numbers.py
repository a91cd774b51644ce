"""Number formats of few bits: unpacking their codes, and rounding to them."""

from __future__ import annotations

from typing import Any

import torch

from ...core.quantization import Scheme

E4M3 = torch.float8_e4m3fn
# By bits: the largest value, the least normal one, and the gap from 1 to the next.
_FLOATS = {8: (448.0, 2.0**-6, 2.0**-3), 4: (6.0, 1.0, 0.5)}
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_EXPONENT = 0x7F800000
_TINY = 1e-30


def unpacked(words: Any, bits: int) -> Any:
    """As uint8, the fields that fill each row of the words from its lowest bit up."""
    octets = words.contiguous().view(torch.uint8)
    if 8 % bits == 0:
        return torch.stack([octets >> at & 2**bits - 1 for at in range(0, 8, bits)], -1).flatten(-2)
    starts = torch.arange(octets.shape[-1] * 8 // bits) * bits
    wide = torch.nn.functional.pad(octets, (0, 1)).short()
    pairs = wide[..., starts // 8] | wide[..., starts // 8 + 1] << 8
    return (pairs >> (starts % 8).short() & 2**bits - 1).to(torch.uint8)


def from_e2m1(packed: Any) -> Any:
    """As E4M3, which holds each of its values in one byte."""
    values = torch.cat([_E2M1, -_E2M1]).to(E4M3).view(torch.uint8)
    pairs = values[unpacked(torch.arange(256, dtype=torch.uint8), 4).long()].view(torch.int16)
    found = pairs.index_select(0, packed.flatten().int())
    return found.view(E4M3).view(*packed.shape[:-1], -1)


def limits(scheme: Scheme) -> tuple[float, float]:
    if scheme.kind == "int":
        return -(2.0 ** (scheme.bits - 1)), 2.0 ** (scheme.bits - 1) - 1
    return -_FLOATS[scheme.bits][0], _FLOATS[scheme.bits][0]


def spacing(sizes: Any, scheme: Scheme) -> Any:
    """The gap between the codes around each of these float32 magnitudes."""
    if scheme.kind == "int":
        return 1.0
    _, least, gap = _FLOATS[scheme.bits]
    return (sizes.clamp(min=least).view(torch.int32) & _EXPONENT).view(torch.float32) * gap


def _nearest(x: Any, scheme: Scheme) -> Any:
    x = x.clamp(*limits(scheme))
    gap = spacing(x.abs(), scheme)
    return (x / gap).round() * gap


def reach(scheme: Scheme) -> float:
    """The magnitude that a static scale of 1 is meant for."""
    low, high = limits(scheme)
    return (high - low) / 2 * (_FLOATS[8][0] if scheme.scales == "e4m3" else 1)


def rounded(x: Any, scheme: Scheme, scale: Any = None, zero: Any = 0) -> Any:
    """With the static `scale`, or else with those that `x` itself calls for.

    The last dimension is the columns, and all others are the rows.
    """
    matrix = x.float().reshape(-1, x.shape[-1])
    rows, columns = (own or whole for own, whole in zip(scheme.block, matrix.shape, strict=True))
    padded = torch.nn.functional.pad(matrix, (0, -x.shape[-1] % columns, 0, -len(matrix) % rows))
    cells = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    low, high = limits(scheme)
    step = cells.abs().amax((1, 3), keepdim=True).clamp(min=_TINY) / ((high - low) / 2)
    if scheme.scales == "e4m3":
        outer = step.max() / _FLOATS[8][0] if scale is None else scale
        step = _nearest(step / outer, Scheme("float", 8)).clamp(min=2**-9) * outer
    elif scheme.scales == "e8m0":
        step = step.log2().ceil().exp2()
    elif scale is not None:
        step = scale
    elif not scheme.symmetric:
        least = cells.amin((1, 3), keepdim=True).clamp(max=0)
        step = (cells.amax((1, 3), keepdim=True).clamp(min=_TINY) - least) / (high - low)
        zero = (low - least / step).round()
    found = (_nearest(cells / step + zero, scheme) - zero) * step
    return found.view(padded.shape)[: len(matrix), : x.shape[-1]].reshape(x.shape).to(x.dtype)
