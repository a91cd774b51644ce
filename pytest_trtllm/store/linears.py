"""The linear layers of a checkpoint, found without loading it."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..core.errors import ConfigError
from ..formats import tensors
from . import checkpoint_files

_IN_A_LAYER = re.compile(r".\.\d+\..")
# Tables, routers and experts are not plain linear layers once loaded, and text skips the towers.
_OTHERS = re.compile(r"embed|relative_attention|expert|router|\.gate$|vision|visual|audio|mtp")
_TRANSPOSED = ("gpt2", "openai-gpt")


@dataclass(frozen=True)
class Linear:
    """`typical` is the median size of a weight."""

    name: str
    outputs: int
    inputs: int
    typical: float


def read_linears(folder: Path, model_type: str) -> list[Linear]:
    """Those in the model's layers, by name."""
    paths = [p for p in checkpoint_files.weight_files(folder) if p.suffix == ".safetensors"]
    found = []
    for path in paths:
        for key, stored in tensors.read_header(path).items():
            name, _, kind = key.rpartition(".")
            # Integers are packed, so their shape is not the layer's.
            plain = len(stored.shape) == 2 and all(stored.shape) and "F" in stored.dtype
            if kind == "weight" and plain and _IN_A_LAYER.search(name) and not _OTHERS.search(name):
                outputs, inputs = stored.shape[:: -1 if model_type in _TRANSPOSED else 1]
                found.append(Linear(name, outputs, inputs, _typical(stored, inputs)))
    if not found:
        raise ConfigError(
            f"{folder} has no linear layers of floats in safetensors files; give the folder of "
            "the unquantised model, saved as safetensors"
        )
    return sorted(found, key=lambda linear: linear.name)


def _typical(stored: tensors.Stored, inputs: int) -> float:
    """A value picked and not summed, which is the same on every machine."""
    sample = stored.sample(512)
    median = 0.0 if sample is None else float(np.sort(np.abs(sample))[len(sample) // 2])
    return median or 0.5 / math.sqrt(inputs)
