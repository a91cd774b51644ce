"""Making LoRA adapters from a seed for any model, the same byte for byte on every machine."""

from __future__ import annotations

import math
import os
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median_low

import numpy as np
from numpy.typing import NDArray

from ..core import atomic
from ..core import validation as check
from ..core.deployment import ModelShape
from ..core.errors import ConfigError
from ..core.generation import Adapter
from ..core.lora import NEMO_MODULE, last_part
from ..formats import adapters as adapter_formats
from ..formats.model_config import read_shape
from .files import temporary_path_for
from .linears import Linear, read_linears

# Raise this whenever the same arguments would give other bytes.
GENERATION = 1
# The size of a weight's change relative to the weight, when every linear module is adapted. It is
# far above rounding error, yet leaves the model with clearly preferred tokens.
_STRENGTH = 0.5


def make_adapter(
    path: str | os.PathLike[str],
    model_dir: str | os.PathLike[str],
    *,
    seed: int = 0,
    rank: int = 8,
    alpha: float = 16,
    targets: Sequence[str] = (),
    zero: bool = False,
) -> Adapter:
    """Write a LoRA adapter with random weights for the model in `model_dir`, and return it.

    It is a Hugging Face folder, or a NeMo archive if `path` ends in .nemo. It changes the modules
    in `targets`, by default every linear one; an archive changes Q, K and V. With `zero`, it
    changes nothing. Different content that is already at `path` is an error.
    """
    check.whole("seed", seed)
    check.whole("rank", rank, 1)
    check.number("alpha", alpha, 0, above=True)
    check.flag("zero", zero)
    if isinstance(targets, str):
        raise ConfigError(f"targets is {targets!r}; give a list of module names")
    adapter = Adapter(os.fspath(path))
    shape = read_shape(Path(model_dir))
    linears = read_linears(Path(model_dir), shape.model_type)
    weights = _RandomWeights(seed, rank, 0.0 if zero else _STRENGTH, len(linears))
    if adapter.source == "hf":
        files = _hugging_face_files(weights, float(alpha), shape, linears, targets)
    elif targets or shape.encoder_decoder:
        raise ConfigError(
            f"{path} would change the fused QKV of a decoder-only model and no more; leave out "
            "targets, or make a Hugging Face adapter"
        )
    else:
        files = {"": _nemo_archive(weights, shape, linears)}
    _write_once(Path(path), files)
    return adapter


@dataclass(frozen=True)
class _RandomWeights:
    """The source of one adapter's random matrices.

    `strength` is the size of a weight's change relative to the weight, if all of the model's
    `total_modules` linear modules are adapted.
    """

    seed: int
    rank: int
    strength: float
    total_modules: int

    def matrices(
        self, linear: Linear, scale: float, adapted_modules: int
    ) -> tuple[NDArray[np.float16], NDArray[np.float16]]:
        """Return LoRA's down and up matrices (A and B) for one linear module.

        `scale` is the factor that an engine will apply to their product. The fewer modules are
        adapted, the more each is changed, so that the total effect stays about the same.
        """
        down_std = 1 / math.sqrt(linear.inputs)
        change = self.strength * linear.typical * math.sqrt(self.total_modules / adapted_modules)
        up_std = change / (scale * math.sqrt(self.rank) * down_std)
        generator = np.random.PCG64([self.seed, zlib.crc32(linear.name.encode())])
        down = _uniform_matrix(generator, self.rank, linear.inputs, down_std)
        up = _uniform_matrix(generator, linear.outputs, self.rank, up_std)
        return down, up


def _uniform_matrix(
    generator: np.random.PCG64, rows: int, columns: int, std: float
) -> NDArray[np.float16]:
    """Return a matrix of uniform random values with mean 0 and the standard deviation `std`.

    It is made from raw bits, as numpy's distributions may change between its releases.
    """
    top_16_bits = generator.random_raw(rows * columns) >> np.uint64(48)
    values = (top_16_bits.astype(np.float64) - 32767.5) * (std * math.sqrt(3) / 32768)
    return values.astype(np.float32).astype(np.float16).reshape(rows, columns)


def _hugging_face_files(
    weights: _RandomWeights,
    alpha: float,
    shape: ModelShape,
    linears: Sequence[Linear],
    targets: Sequence[str],
) -> dict[str, bytes]:
    """Return the content of each file of a random PEFT adapter, by file name.

    It adapts the modules named in `targets`, or all of `linears` if that is empty.
    """
    module_names = {last_part(linear.name) for linear in linears}
    check.known_keys(targets, module_names, "LoRA target")
    target_names = set(targets or module_names)
    adapted = [linear for linear in linears if last_part(linear.name) in target_names]
    tensors = {}
    for linear in adapted:
        down, up = weights.matrices(linear, alpha / weights.rank, len(adapted))
        tensors[f"base_model.model.{linear.name}.lora_A.weight"] = down
        tensors[f"base_model.model.{linear.name}.lora_B.weight"] = up
    config = {
        "peft_type": "LORA",
        "task_type": "SEQ_2_SEQ_LM" if shape.encoder_decoder else "CAUSAL_LM",
        "r": weights.rank,
        "lora_alpha": alpha,
        "target_modules": sorted(target_names),
    }
    return adapter_formats.hf_files(config, tensors)


def _nemo_archive(weights: _RandomWeights, shape: ModelShape, linears: Sequence[Linear]) -> bytes:
    """Return the content of a NeMo archive with a random adapter for each layer's fused QKV.

    Its alpha equals its rank, as TensorRT-LLM does not scale what it reads from an archive.
    """
    outputs = (shape.heads + 2 * shape.kv_heads) * shape.head_dim
    typical = median_low(linear.typical for linear in linears)
    tensors = {}
    for layer in range(shape.layers):
        fused = Linear(f"model.layers.{layer}.{NEMO_MODULE}", outputs, shape.hidden_size, typical)
        down, up = weights.matrices(fused, 1, shape.layers)
        tensors[f"{fused.name}.linear_in.weight"] = down
        tensors[f"{fused.name}.linear_out.weight"] = up
    rank = weights.rank
    tuning = {"adapter_dim": rank, "alpha": rank, "target_modules": ["attention_qkv"]}
    config = {
        "precision": 16,
        "hidden_size": shape.hidden_size,
        "num_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_query_groups": shape.kv_heads,
        "peft": {"peft_scheme": "lora", "lora_tuning": tuning},
    }
    return adapter_formats.nemo_archive(config, tensors)


def _write_once(path: Path, files: Mapping[str, bytes]) -> None:
    """Create the folder `path` with all of these files in one step, unless it already has them.

    The name "" makes `path` itself the file. Raise ConfigError if `path` has other content, which
    is never overwritten.
    """
    with temporary_path_for(path) as temporary:
        for name, data in files.items():
            (temporary / name).parent.mkdir(exist_ok=True)
            atomic.write_and_sync(temporary / name, data)
        try:
            # Renaming would replace a file, but fails on a folder that is not empty.
            if not path.is_file():
                temporary.rename(path)
        except OSError:
            if not path.exists():
                raise
        for name, data in files.items():
            if not (path / name).is_file() or (path / name).read_bytes() != data:
                raise ConfigError(
                    f"{path} already holds something else; remove it, or choose another"
                )
