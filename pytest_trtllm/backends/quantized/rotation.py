"""What a rotated export is compared with, since its values are not the original's.

An exporter first fuses each norm's weight into the matrices that the norm feeds, and then
multiplies the matrices by orthogonal ones. That preserves each fused matrix's Frobenius norm. It
also changes what rounding costs, for better or worse, so our own rounding must rotate too.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from ...core.quantization import Scheme, TensorFault
from . import numbers
from .layouts import OUTPUT_PROJECTION, Weight

if TYPE_CHECKING:
    from .checkpoint import Checkpoint

_IN_LAYER = re.compile(r"(layers\.\d+)\.(\w+)\.")
# A Frobenius norm may be off by this share, or by the format's relative error if that is more.
_MIN_TOLERANCE = 0.05


def rounded(
    original: Checkpoint, export: Checkpoint, name: str, weight: Any, scheme: Scheme
) -> Any:
    """Return the original's `weight` as rounded to `scheme` in a rotated basis, and rotated back.

    The exporter's own rotation is not stored. Any other that mixes as many channels costs as much.
    """
    block = export.quantization.rotation_block
    if OUTPUT_PROJECTION.search(name):
        rotated = _hartley_transform(weight.T, block).T
        return _hartley_transform(numbers.rounded(rotated, scheme).T, block).T.contiguous()
    gain = _feeding_gain(original, export, name, weight.shape[1])
    rotated = _hartley_transform(weight * gain, block)
    error = _hartley_transform(numbers.rounded(rotated, scheme) - rotated, block)
    return weight + (error / gain).nan_to_num(0, 0, 0)


def _hartley_transform(matrix: Any, block: int) -> Any:
    """Return the Hartley transform of each `block` of columns, or of all if that is 0 or misfits.

    It is its own inverse. Like Hadamard's it is orthogonal and spreads each channel over all, but
    it exists for every size.
    """
    columns = matrix.shape[1]
    width = block if block and columns % block == 0 else columns
    blocks = matrix.unflatten(1, (-1, width))
    spectrum = torch.fft.fft(blocks, norm="ortho")
    return (spectrum.real - spectrum.imag).flatten(1)


def _feeding_gain(original: Checkpoint, export: Checkpoint, name: str, columns: int) -> Any:
    """Return the gain by column of the norm that the exporter fused into this matrix, or else 1."""
    place = _IN_LAYER.match(name)
    if not place:
        candidates = ["norm.weight"]
    elif "attn" in place[2]:
        candidates = [f"{place[1]}.input_layernorm.weight"]
    else:
        candidates = [
            f"{place[1]}.{n}_layernorm.weight" for n in ("pre_feedforward", "post_attention")
        ]
    for norm in candidates:
        if norm in original.entries and norm in export.entries:
            gains = _fused_norms(original, export, [norm])
            return gains[0] if gains and len(gains[0]) == columns else 1
    return 1


def size_faults(
    original: Checkpoint, export: Checkpoint, names: Sequence[str]
) -> Iterator[TensorFault]:
    """Yield a fault for each quantised matrix of one layer whose Frobenius norm has changed."""
    shared = [name for name in names if name in original.entries and name in export.entries]
    fused_norms = _fused_norms(original, export, shared)
    if fused_norms is None or not export.quantization.orthogonal:
        return
    for name in shared:
        entry = export.entries[name]
        if not export.recipe(entry):
            continue
        exported, original_values = export.weight(entry), _values(original, name)
        # The files do not say which norm feeds the matrix, so the one that fits best is taken.
        gains = [1, *(gain for gain in fused_norms if len(gain) == original_values.shape[1])]
        size = exported.values().norm()
        ratios = [size / (original_values * gain).norm() for gain in gains]
        ratio = float(min(ratios, key=lambda ratio: ratio.log().abs()))
        if abs(ratio - 1) > _tolerance(exported, original_values):
            text = f"is {ratio:.3g} times as large as the original, which no rotation explains"
            yield TensorFault(entry.label, text)


def _fused_norms(
    original: Checkpoint, export: Checkpoint, names: Sequence[str]
) -> list[Any] | None:
    """Return the gain of each norm that the exporter fused into matrices and then reset.

    Return None if a norm was changed in another way, as by AWQ, whose scales do change sizes.
    """
    gains = []
    for name in names:
        if original.dimensions(name) != 1 or not name.endswith("weight"):
            continue
        before, after = _values(original, name), _values(export, name)
        if (after == 1).all():
            gains.append(before)
        elif not after.any():
            # This family's norms multiply by 1 plus their weight.
            gains.append(1 + before)
        elif not after.allclose(before, rtol=0.01):
            return None
    return gains


def _values(checkpoint: Checkpoint, name: str) -> Any:
    """Return the checkpoint's tensor of this shared name, dequantised to float32."""
    return checkpoint.weight(checkpoint.entries[name]).values()


def _tolerance(exported: Weight, original_values: Any) -> float:
    """Return the share by which a rotated matrix's Frobenius norm may differ from the original's.

    That is the relative error of rounding the original to the export's format, and at least 5%.
    """
    assert exported.scheme
    error = (
        numbers.rounded(original_values, exported.scheme) - original_values
    ).norm() / original_values.norm()
    return max(_MIN_TOLERANCE, float(error))
