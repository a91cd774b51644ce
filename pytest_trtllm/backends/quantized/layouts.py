"""Decoding one module's weight from the tensors, or *parts*, that each exporter stores for it."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...core.quantization import Recipe, Scheme
from . import numbers

# The ends of the names that exporters give to a module's codes, its scales and all of its parts.
CODES = ("weight_packed", "qweight", "blocks", "weight")
_SCALES = ("weight_scale", "weight_scale_inv", "scale_inv", "scales")
PARTS = (
    *CODES, *_SCALES, "weight_scale_2", "weight_global_scale", "weight_zero_point", "qzeros",
    "weight_g_idx", "g_idx", "weight_shape", "input_scale", "input_global_scale",
    "input_zero_point", "pre_quant_scale",
)  # fmt: skip
# The last matrix of the attention or the MLP, which writes to the hidden state.
OUTPUT_PROJECTION = re.compile(r"\.(o_proj|out_proj|dense|down_proj|w2|fc2|dense_4h_to_h)\.weight$")
# AWQ's kernels read the eight outputs of a word in this order.
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]
# An E8M0 scale is stored as its exponent plus this.
_E8M0_BIAS = 127


class Damaged(Exception):
    """A module's tensors are damaged. The message continues a sentence about that module."""


@dataclass(frozen=True)
class Weight:
    """A matrix as [outputs, inputs], or a vector. With no `scheme`, `codes` are its plain values.

    If quantised, its values are (`codes` - `zero`) x `scale`. Those two are grids with an entry for
    each block: `scale_rows` maps a row of codes to its row there, and `groups` a column to its
    column. The module multiplies its input by `pre_quant_scale`. Slicing a Weight selects rows.
    """

    codes: Any
    scheme: Scheme | None = None
    scale: Any = None
    zero: Any = None
    scale_rows: Any = None
    groups: Any = None
    pre_quant_scale: Any = None

    def __getitem__(self, rows: slice) -> Weight:
        scale_rows = None if self.scheme is None else self.scale_rows[rows]
        return replace(self, codes=self.codes[rows], scale_rows=scale_rows)

    def to(self, device: str) -> Weight:
        """Return this weight with all its tensors on the device."""
        tensors = {name: value for name, value in vars(self).items() if torch.is_tensor(value)}
        return replace(self, **{name: tensor.to(device) for name, tensor in tensors.items()})

    def per_code(self, grid: Any) -> Any:
        """Expand a grid of per-block scales or zero points, to broadcast over the codes."""
        by_row = grid[self.scale_rows]
        return by_row if by_row.shape[1] == 1 else by_row.index_select(1, self.groups)

    def stored(self) -> Any:
        """Return the dequantised values in float32, without any `pre_quant_scale`."""
        codes = numbers.as_float32(self.codes)
        if self.scheme is None:
            return codes
        if self.zero is not None:
            codes = codes - self.per_code(self.zero)
        return codes * self.per_code(self.scale)

    def values(self) -> Any:
        """Return the float32 weight of an equivalent unquantised module, with `pre_quant_scale`."""
        stored = self.stored()
        return stored if self.pre_quant_scale is None else stored * self.pre_quant_scale


def is_quantised(parts: Mapping[str, Any]) -> bool:
    """Return whether a module's tensors are quantised: no "weight", or a matrix of single bytes."""
    weight = parts.get("weight")
    return weight is None or (weight.ndim > 1 and weight.element_size() == 1)


def weight_of(parts: Mapping[str, Any], recipe: Recipe | None, layout: str) -> Weight:
    """Decode a module's weight from `parts`, which are its tensors by the ends of their names.

    `layout` names the exporter's format. Raise Damaged if a tensor is missing or does not fit it.
    """
    if not parts.keys() & set(CODES):
        raise Damaged("is missing")
    if not is_quantised(parts):
        if parts.keys() & set(_SCALES):
            raise Damaged(f"has a scale, but is stored as {parts['weight'].dtype}")
        return Weight(parts["weight"])
    if recipe is None:
        raise Damaged("is quantised, though the config gives it no format")
    scheme = recipe.weights
    scale = next((parts[name] for name in _SCALES if name in parts), None)
    if scale is None:
        raise Damaged("has no weight scale")
    codes, zero = _codes_and_zero_points(parts, scheme, layout)
    outputs, inputs = codes.shape
    block_rows = scheme.block[0] or outputs
    block_columns = scheme.block[1] or inputs
    grid = math.ceil(outputs / block_rows), math.ceil(inputs / block_columns)
    scale = (scale.float() - _E8M0_BIAS).exp2() if scale.dtype == torch.uint8 else scale.float()
    scale = _with_shape("weight scale", scale.t() if "qweight" in parts else scale, grid)
    if scheme.scales == "e4m3":
        global_scale = static_scale(parts, "weight", "weight_scale_2")
        if global_scale is None:
            raise Damaged("has no global weight scale")
        scale = scale * global_scale
    if zero is not None:
        zero = _with_shape("zero point", zero[: grid[0]].float(), grid)
    elif not scheme.symmetric:
        raise Damaged("has no zero point")
    groups = parts.get("g_idx", parts.get("weight_g_idx", torch.arange(inputs) // block_columns))
    if groups.min() < 0 or groups.max() >= grid[1]:
        raise Damaged(f"has a g_idx that names a group beyond its {grid[1]}")
    pre_quant_scale = parts.get("pre_quant_scale")
    if pre_quant_scale is not None:
        pre_quant_scale = _with_shape("pre_quant_scale", pre_quant_scale.float(), (inputs,))
    groups = _with_shape("g_idx", groups, (inputs,))
    scale_rows = torch.arange(outputs) // block_rows
    return Weight(codes, scheme, scale, zero, scale_rows, groups, pre_quant_scale)


def static_scale(parts: Mapping[str, Any], operand: str, name: str) -> Any:
    """Return a module's one scale for its whole "weight" or "input", or None if it has none.

    That is the part `name`, unless compressed-tensors stored its reciprocal as a global scale.
    """
    global_name = f"{operand}_global_scale"
    if global_name in parts:
        return 1 / _with_shape(global_name, parts[global_name].float(), ())
    return _with_shape(name, parts[name].float(), ()) if name in parts else None


def _with_shape(name: str, tensor: Any, shape: tuple[int, ...]) -> Any:
    """Return the tensor in `shape`. Raise Damaged unless they differ only in axes of size 1."""
    if [size for size in tensor.shape if size != 1] != [size for size in shape if size != 1]:
        raise Damaged(f"has a {name} of shape {list(tensor.shape)}, not {list(shape)}")
    return tensor.reshape(shape)


def _unpack_signed(words: Any, bits: int) -> Any:
    """Unpack unsigned fields of `bits` bits, and return them as int8 less half of their range."""
    return (numbers.unpacked(words, bits) - 2 ** (bits - 1)).view(torch.int8)


def _unpack_awq(words: Any, bits: int) -> Any:
    """Unpack AWQ's codes or zero points into signed integers, with outputs on the first axis."""
    by_word = _unpack_signed(words, bits).unflatten(1, (-1, 8))
    return by_word[..., _AWQ_ORDER].flatten(1).T.contiguous()


def _codes_and_zero_points(
    parts: Mapping[str, Any], scheme: Scheme, layout: str
) -> tuple[Any, Any]:
    """Return a module's unpacked codes as [outputs, inputs], and its zero points or None.

    Integers are made signed. Raise Damaged if the stored dtype does not fit the scheme.
    """
    name = next(name for name in CODES if name in parts)
    stored, bits = parts[name], scheme.bits
    zero = parts.get("weight_zero_point", parts.get("qzeros"))
    storage = scheme.kind, bits, stored.dtype
    if storage in (("float", 8, numbers.E4M3), ("int", 8, torch.int8)):
        return stored, zero
    if storage == ("float", 4, torch.uint8):
        return numbers.from_e2m1(stored.flatten(1)), None
    if storage == ("int", 4, torch.uint8) and layout == "modelopt":
        # Each byte has two rows' codes. The arithmetic shift extends their signs.
        nibbles = torch.stack([stored << 4, stored], 1).view(torch.int8)
        return (nibbles >> 4).flatten(0, 1), None
    if scheme.kind != "int" or stored.dtype != torch.int32:
        raise Damaged(f"is stored as {stored.dtype}, which is not {scheme}")
    if name == "weight_packed":
        columns = int(parts["weight_shape"][-1]) if "weight_shape" in parts else None
        codes = _unpack_signed(stored, bits)[:, :columns]
        return codes, None if zero is None else _unpack_signed(zero.T, bits).T
    if zero is None:
        raise Damaged("has no zero point")
    if layout == "awq":
        return _unpack_awq(stored, bits), _unpack_awq(zero, bits)
    zero = numbers.unpacked(zero, bits).T.int()
    if layout == "gptq":
        # The first version of GPTQ's files stores each zero point less 1.
        zero = (zero + 1) % 2**bits
    return _unpack_signed(stored.T, bits), zero - 2 ** (bits - 1)
