"""Number formats of few bits: unpacking their codes, and rounding to them."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from ...core.quantization import Scheme


class _FloatFormat(NamedTuple):
    """A float format's largest value, its smallest normal one, and the gap from 1 to the next."""

    largest: float
    smallest_normal: float
    epsilon: float


E4M3 = torch.float8_e4m3fn
# By their bits, E4M3 and E2M1.
_FLOATS = {8: _FloatFormat(448.0, 2.0**-6, 2.0**-3), 4: _FloatFormat(6.0, 1.0, 0.5)}
_E4M3_MAX = _FLOATS[8].largest
_E4M3_SMALLEST = 2**-9
_E2M1_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_FLOAT32_EXPONENT_MASK = 0x7F800000
_TINY = 1e-30
# Shifted left by 7 bits, an E4M3 code is the float16 of its value times this, subnormals included.
_E4M3_AS_HALF = 2.0**-8
_E4M3_NAN = 0x7F


def unpacked(words: Any, bits: int) -> Any:
    """Return the `bits`-wide fields that are packed along the last axis, lowest first, as uint8."""
    octets = words.contiguous().view(torch.uint8)
    mask = 2**bits - 1
    if 8 % bits == 0:
        fields = [(octets >> shift) & mask for shift in range(0, 8, bits)]
        return torch.stack(fields, -1).flatten(-2)
    # A field may span two bytes.
    starts = torch.arange(octets.shape[-1] * 8 // bits) * bits
    wide = torch.nn.functional.pad(octets, (0, 1)).short()
    pairs = wide[..., starts // 8] | (wide[..., starts // 8 + 1] << 8)
    return ((pairs >> (starts % 8).short()) & mask).to(torch.uint8)


def from_e2m1(packed: Any) -> Any:
    """Unpack bytes of two FP4 (E2M1) codes each into E4M3, which has every such value exactly."""
    by_code = torch.cat([_E2M1_MAGNITUDES, -_E2M1_MAGNITUDES]).to(E4M3).view(torch.uint8)
    by_byte = by_code[unpacked(torch.arange(256, dtype=torch.uint8), 4).long()].view(torch.int16)
    pairs = by_byte.index_select(0, packed.flatten().int())
    return pairs.view(E4M3).view(*packed.shape[:-1], -1)


def _half_bits(codes: Any) -> Any:
    """Return E4M3 codes as the bits of the float16 values that are `_E4M3_AS_HALF` times theirs."""
    # Widening extends the sign over two of the bits that the shift keeps, and one must stay clear.
    return codes.view(torch.int8).short().bitwise_left_shift_(7).bitwise_and_(~0x4000)


def _magnitude_codes(codes: Any) -> Any:
    """Return E4M3 codes without their signs, as integers, which have the order of the values."""
    return codes.view(torch.uint8) & _E4M3_NAN


def as_float32(codes: Any) -> Any:
    """Return codes of any dtype in float32. On a CPU, torch converts E4M3 several times slower."""
    if codes.dtype != E4M3 or not codes.is_cpu or not codes.numel():
        return codes.float()
    if _magnitude_codes(codes).max() == _E4M3_NAN:
        return codes.float()
    return _half_bits(codes).view(torch.float16).float().div_(_E4M3_AS_HALF)


def are_near(codes: Any, values: Any, scale: Any, max_gaps: float) -> bool:
    """Return whether each E4M3 code is within `max_gaps` codes of its value over its `scale`.

    Floats of one sign are in the order of their bits, so this needs only a subtraction of integers.
    """
    ideal_bits = (values * (_E4M3_AS_HALF / scale)).half().view(torch.int16)
    lowest, highest = torch.stack(ideal_bits.sub_(_half_bits(codes)).aminmax()).tolist()
    return max(-lowest, highest) <= max_gaps * 2**7


def use_their_range(codes: Any) -> bool:
    """Return whether E4M3 codes have no NaN, and most rows reach 16, far above the subnormals.

    Rounding to such codes has the format's usual relative error, whatever their exact scale is.
    """
    largest_by_row = _magnitude_codes(codes).amax(1)
    code_of_16 = 0x58
    return bool((largest_by_row.max() < _E4M3_NAN) & (largest_by_row.median() >= code_of_16))


def limits(scheme: Scheme) -> tuple[float, float]:
    """Return the lowest and highest value that a code of the scheme can have, before scaling."""
    if scheme.kind == "int":
        return -(2.0 ** (scheme.bits - 1)), 2.0 ** (scheme.bits - 1) - 1
    largest = _FLOATS[scheme.bits].largest
    return -largest, largest


def spacing(magnitudes: Any, scheme: Scheme) -> Any:
    """Return the gap between the scheme's codes around each float32 magnitude: 1 for integers."""
    if scheme.kind == "int":
        return 1.0
    float_format = _FLOATS[scheme.bits]
    normal = magnitudes.clamp(min=float_format.smallest_normal)
    power_of_two = (normal.view(torch.int32) & _FLOAT32_EXPONENT_MASK).view(torch.float32)
    return power_of_two * float_format.epsilon


def nearest_code(x: Any, scheme: Scheme) -> Any:
    """Return each value clamped to the scheme's range and rounded to its nearest code, unscaled."""
    x = x.clamp(*limits(scheme))
    if scheme.kind == "int":
        return x.round()
    if scheme.bits == 8 and x.is_cuda:
        # This gives the same values in two kernels, and a GPU's time goes into starting them.
        return x.to(E4M3).to(x.dtype)
    gap = spacing(x.abs(), scheme)
    return (x / gap).round() * gap


def unit_scale_range(scheme: Scheme) -> float:
    """Return the largest magnitude that the scheme is meant to cover with a static scale of 1."""
    low, high = limits(scheme)
    half_range = (high - low) / 2
    return half_range * _E4M3_MAX if scheme.scales == "e4m3" else half_range


def rounded(x: Any, scheme: Scheme, scale: Any = None, zero: Any = 0) -> Any:
    """Return `x` quantised to the scheme and dequantised again, in its own shape and dtype.

    `scale` and `zero` are a static scale and zero point. Without them, each block's are taken from
    its own values. For the blocks, the last axis is the columns and all the others are the rows.
    """
    matrix = x.float().reshape(-1, x.shape[-1])
    rows = scheme.block[0] or matrix.shape[0]
    columns = scheme.block[1] or matrix.shape[1]
    padding = 0, -x.shape[-1] % columns, 0, -len(matrix) % rows
    padded = torch.nn.functional.pad(matrix, padding) if any(padding) else matrix
    # Axes 1 and 3 run within a block.
    blocks = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    low, high = limits(scheme)
    step = blocks.abs().amax((1, 3), keepdim=True).clamp(min=_TINY) / ((high - low) / 2)
    if scheme.scales == "e4m3":
        global_scale = step.max() / _E4M3_MAX if scale is None else scale
        block_scales = nearest_code(step / global_scale, Scheme("float", 8))
        step = block_scales.clamp(min=_E4M3_SMALLEST) * global_scale
    elif scheme.scales == "e8m0":
        step = step.log2().ceil().exp2()
    elif scale is not None:
        step = scale
    elif not scheme.symmetric:
        minimum = blocks.amin((1, 3), keepdim=True).clamp(max=0)
        step = (blocks.amax((1, 3), keepdim=True).clamp(min=_TINY) - minimum) / (high - low)
        zero = (low - minimum / step).round()
    values = (nearest_code(blocks / step + zero, scheme) - zero) * step
    return values.view(padded.shape)[: len(matrix), : x.shape[-1]].reshape(x.shape).to(x.dtype)
