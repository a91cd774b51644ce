"""Finding the linear modules of a checkpoint from its files' headers, without loading it."""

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
# Embedding tables, routers and experts are not plain linear modules once they are loaded. A text
# prompt does not reach the vision and audio towers or the MTP head.
_EXCLUDED = re.compile(r"embed|relative_attention|expert|router|\.gate$|vision|visual|audio|mtp")
# These model types store a weight as inputs by outputs.
_TRANSPOSED = ("gpt2", "openai-gpt")
_SAMPLED_WEIGHTS = 512


@dataclass(frozen=True)
class Linear:
    """One linear module of a model.

    `outputs` and `inputs` count its features, and `typical` is the median magnitude of its weights.
    """

    name: str
    outputs: int
    inputs: int
    typical: float


def read_linears(folder: Path, model_type: str) -> list[Linear]:
    """Return the plain linear modules in the layers of a checkpoint's text model, sorted by name.

    Only floating-point weights in safetensors files count. Raise ConfigError if there are none.
    """
    linears = []
    for path in checkpoint_files.weight_files(folder):
        if path.suffix != ".safetensors":
            continue
        for tensor_name, tensor in tensors.read_header(path).items():
            module, _, parameter = tensor_name.rpartition(".")
            # Integer weights are packed, so their shape is not the module's.
            is_float_matrix = len(tensor.shape) == 2 and all(tensor.shape) and "F" in tensor.dtype
            if parameter != "weight" or not is_float_matrix:
                continue
            if not _IN_A_LAYER.search(module) or _EXCLUDED.search(module):
                continue
            outputs, inputs = tensor.shape
            if model_type in _TRANSPOSED:
                outputs, inputs = inputs, outputs
            linears.append(Linear(module, outputs, inputs, _median_magnitude(tensor, inputs)))
    if not linears:
        raise ConfigError(
            f"{folder} has no linear layers of floats in safetensors files; give the folder of "
            "the unquantised model, saved as safetensors"
        )
    return sorted(linears, key=lambda linear: linear.name)


def _median_magnitude(tensor: tensors.StoredTensor, inputs: int) -> float:
    """Return the median absolute value of a sample of a weight matrix's elements.

    A median involves no sum, so it is the same on every machine. If it is zero or cannot be read,
    return the usual magnitude of freshly initialised weights with that many `inputs`.
    """
    sample = tensor.sample(_SAMPLED_WEIGHTS)
    median = 0.0 if sample is None else float(np.sort(np.abs(sample))[len(sample) // 2])
    return median or 0.5 / math.sqrt(inputs)
