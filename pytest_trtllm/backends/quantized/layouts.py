"""One module's weight, from the tensors that each exporter stores for it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...core.quantization import Recipe, Scheme
from . import numbers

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


class Damaged(Exception):
    """What is wrong with a module's tensors, as the rest of a sentence about it."""


@dataclass(frozen=True)
class Weight:
    """As [outputs, inputs], or a vector. Where quantised it is (`codes` - `zero`) x `scale`.

    Those two have a column for each of `groups`, and `scale_rows` says which row is a code's.
    The module multiplies its input by `pre_quant_scale`.
    """

    codes: Any
    scheme: Scheme | None = None
    scale: Any = None
    zero: Any = None
    scale_rows: Any = None
    groups: Any = None
    pre_quant_scale: Any = None

    def __getitem__(self, rows: slice) -> Weight:
        index = None if self.scheme is None else self.scale_rows[rows]
        return replace(self, codes=self.codes[rows], scale_rows=index)

    def spread(self, grid: Any) -> Any:
        """A scale or zero point for each code."""
        own = grid[self.scale_rows]
        return own if own.shape[1] == 1 else own.index_select(1, self.groups)

    def stored(self) -> Any:
        if self.scheme is None:
            return self.codes.float()
        codes = self.codes.float()
        return (codes if self.zero is None else codes - self.spread(self.zero)) * self.spread(
            self.scale
        )

    def values(self) -> Any:
        """What an unquantised module would hold in its place."""
        stored = self.stored()
        return stored if self.pre_quant_scale is None else stored * self.pre_quant_scale


def is_quantised(parts: Mapping[str, Any]) -> bool:
    plain = parts.get("weight")
    return plain is None or (plain.ndim > 1 and plain.element_size() == 1)


def weight_of(parts: Mapping[str, Any], recipe: Recipe | None, layout: str) -> Weight:
    """`parts` are the module's tensors, by the end of their names."""
    if not parts.keys() & set(CODES):
        raise Damaged("is missing")
    if not is_quantised(parts):
        if parts.keys() & set(_SCALES):
            raise Damaged(f"has a scale, but is stored as {parts['weight'].dtype}")
        return Weight(parts["weight"])
    if recipe is None:
        raise Damaged("is quantised, though the config gives it no format")
    scheme, scale = recipe.weights, next((parts[n] for n in _SCALES if n in parts), None)
    if scale is None:
        raise Damaged("has no weight scale")
    codes, zero = _codes(parts, scheme, layout)
    scale = (scale.float() - 127).exp2() if scale.dtype == torch.uint8 else scale.float()
    rows, columns = (own or whole for own, whole in zip(scheme.block, codes.shape, strict=True))
    grid = -(-len(codes) // rows), -(-codes.shape[1] // columns)
    scale = _shaped("weight scale", scale.t() if "qweight" in parts else scale, grid)
    if scheme.scales == "e4m3":
        if (outer := static_scale(parts, "weight", "weight_scale_2")) is None:
            raise Damaged("has no global weight scale")
        scale = scale * outer
    if zero is not None:
        zero = _shaped("zero point", zero[: grid[0]].float(), grid)
    elif not scheme.symmetric:
        raise Damaged("has no zero point")
    width = (codes.shape[1],)
    groups = parts.get("g_idx", parts.get("weight_g_idx", torch.arange(*width) // columns))
    if groups.min() < 0 or groups.max() >= grid[1]:
        raise Damaged(f"has a g_idx that names a group beyond its {grid[1]}")
    if (smoothing := parts.get("pre_quant_scale")) is not None:
        smoothing = _shaped("pre_quant_scale", smoothing.float(), width)
    index = torch.arange(len(codes)) // rows
    return Weight(codes, scheme, scale, zero, index, _shaped("g_idx", groups, width), smoothing)


def static_scale(parts: Mapping[str, Any], of: str, name: str) -> Any:
    """compressed-tensors stores the reciprocal of a global scale."""
    if (found := parts.get(f"{of}_global_scale")) is not None:
        return 1 / _shaped(f"{of}_global_scale", found.float(), ())
    return _shaped(name, parts[name].float(), ()) if name in parts else None


def _shaped(name: str, tensor: Any, shape: tuple[int, ...]) -> Any:
    if [size for size in tensor.shape if size != 1] != [size for size in shape if size != 1]:
        raise Damaged(f"has a {name} of shape {list(tensor.shape)}, not {list(shape)}")
    return tensor.reshape(shape)


def _signed(words: Any, bits: int) -> Any:
    return (numbers.unpacked(words, bits) - 2 ** (bits - 1)).view(torch.int8)


def _codes(parts: Mapping[str, Any], scheme: Scheme, layout: str) -> tuple[Any, Any]:
    """With their zero points, if any. Integers are signed."""
    name, bits = next(name for name in CODES if name in parts), scheme.bits
    stored, zero = parts[name], parts.get("weight_zero_point", parts.get("qzeros"))
    kind = scheme.kind, bits, stored.dtype
    if kind in (("float", 8, numbers.E4M3), ("int", 8, torch.int8)):
        return stored, zero
    if kind == ("float", 4, torch.uint8):
        return numbers.from_e2m1(stored.flatten(1)), None
    if kind == ("int", 4, torch.uint8) and layout == "modelopt":
        halves = torch.stack([stored << 4, stored], 1).view(torch.int8)
        return (halves >> 4).flatten(0, 1), None
    if scheme.kind != "int" or stored.dtype != torch.int32:
        raise Damaged(f"is stored as {stored.dtype}, which is not {scheme}")
    if name == "weight_packed":
        columns = int(parts["weight_shape"][-1]) if "weight_shape" in parts else None
        return _signed(stored, bits)[:, :columns], zero if zero is None else _signed(zero.T, bits).T
    if zero is None:
        raise Damaged("has no zero point")
    if layout == "awq":
        both = (_signed(one, bits).unflatten(1, (-1, 8))[..., _AWQ_ORDER] for one in (stored, zero))
        codes, zero = (one.flatten(1).T.contiguous() for one in both)
        return codes, zero
    # The first version of GPTQ's files holds each zero point less 1.
    zero = (numbers.unpacked(zero, bits).T.int() + (layout == "gptq")) % 2**bits - 2 ** (bits - 1)
    return _signed(stored.T, bits), zero
