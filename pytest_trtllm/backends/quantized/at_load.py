"""An unquantised model's weights as they are once an engine has quantised them at load."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch

from ...core.deployment import Deployment
from ...core.load_rounding import LoadRounding
from ...core.quantization import Quantization, Recipe
from . import numbers
from .checkpoint import Checkpoint, WeightEntry

# The projections that engines concatenate into one matrix, in that matrix's order.
_FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
# Tensor parallelism splits these projections by their inputs, and the others by their outputs.
_ROW_PARALLEL = ("o_proj", "down_proj", "dense", "dense_4h_to_h")
_FUSED_IN_FILES = ("qkv_proj", "gate_up_proj", "query_key_value", "dense_h_to_4h")
_PROJECTIONS = "|".join((*_FUSED[0], *_FUSED[1], *_ROW_PARALLEL, *_FUSED_IN_FILES))
_PROJECTION = re.compile(rf"(?P<block>.*layers\.\d+\..+)\.(?P<name>{_PROJECTIONS})\.weight")


def quantised_weights(deployment: Deployment) -> Checkpoint:
    """Return the weights that a deployment computes with: an export's, or those rounded at load."""
    if deployment.rounding:
        return RoundedAtLoad(deployment.source_dir, deployment.rounding)
    return Checkpoint(deployment.weights_dir, deployment.weights.stored)


class RoundedAtLoad(Checkpoint):
    """A folder of unquantised weights that reads like an export with this `rounding`."""

    def __init__(self, folder: str, rounding: LoadRounding) -> None:
        super().__init__(folder, Quantization(own_rounding=True))
        self.rounding = rounding
        # The rounded weights that wait to be read, as a fused matrix gives several at once.
        self._unread: dict[str, Any] = {}

    @cached_property
    def _projections(self) -> set[str]:
        """Return the names, as in the files, of the modules that the engine quantises."""
        return {entry.module for name, entry in self.entries.items() if _PROJECTION.fullmatch(name)}

    def recipe(self, entry: WeightEntry) -> Recipe | None:
        """Return the formats of a projection's weight and input, or None for any other entry."""
        is_bias = entry.tensor.endswith("bias")
        if is_bias or entry.module not in self._projections:
            return None
        is_expert = entry.expert is not None or ".experts." in entry.module
        inputs = self.rounding.expert_inputs if is_expert else self.rounding.inputs
        return Recipe(self.rounding.weights, inputs)

    def _stored(self, name: str) -> Any:
        """Return the tensor with this shared name as the files have it."""
        entry = self.entries[name]
        tensor = self.parts(entry)["weight"]
        return tensor[entry.rows] if entry.rows else tensor

    def _own_rounding(self, name: str, original: Checkpoint, dtype: Any) -> Any:
        """Return a projection's weight rounded and dequantised, or any other tensor as stored."""
        match = _PROJECTION.fullmatch(name)
        if not match:
            return self._stored(name)
        if name not in self._unread:
            members = [match["name"]]
            if self.rounding.fused:
                members = list(next((f for f in _FUSED if match["name"] in f), members))
            names = [f"{match['block']}.{member}.weight" for member in members]
            matrices = [self._stored(member) for member in names]
            axis = 1 if match["name"] in _ROW_PARALLEL else 0
            rounded = _rounded_by_shard(matrices, axis, self.rounding)
            self._unread.update(zip(names, rounded, strict=True))
        return self._unread.pop(name).to(dtype)


def _rounded_by_shard(matrices: Sequence[Any], axis: int, rounding: LoadRounding) -> list[Any]:
    """Return the matrices after rounding them as one fused matrix, in shards along `axis`."""
    shards = zip(*(matrix.chunk(rounding.shards, axis) for matrix in matrices), strict=True)
    rounded_shards = [
        _rounded(torch.cat(pieces), rounding).split([len(piece) for piece in pieces])
        for pieces in shards
    ]
    return [torch.cat(pieces, axis) for pieces in zip(*rounded_shards, strict=True)]


def _rounded(matrix: Any, rounding: LoadRounding) -> Any:
    """Return one matrix in float32, quantised with the engine's arithmetic and dequantised."""
    rows, columns = rounding.weights.block
    if not columns or matrix.shape[1] % columns:
        columns = matrix.shape[1]
    weights = matrix.to(getattr(torch, rounding.dtype)).float()
    blocks = weights.reshape(-1, columns) if rows else weights.reshape(1, -1)
    largest = blocks.abs().amax(1, keepdim=True)
    # A block of zeros stays zero under any scale.
    scales = largest.where(largest > 0, 1.0) / rounding.top_code
    scaled = blocks * (1 / scales) if rounding.by_reciprocal else blocks / scales
    if rounding.ties_away:
        scaled = scaled.where(scaled.frac().abs() != 0.5, scaled + scaled.sign() / 2)
    codes = numbers.nearest_code(scaled, rounding.weights)
    kept_scales = scales.to(getattr(torch, rounding.scale_dtype)).float()
    return (codes * kept_scales).reshape(matrix.shape)
