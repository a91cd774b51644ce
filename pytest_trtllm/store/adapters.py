"""Seeded LoRA adapters for any model, the same byte for byte on every machine."""

from __future__ import annotations

import math
import os
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median_low
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core import validation as check
from ..core.deployment import ModelShape
from ..core.errors import ConfigError
from ..core.generation import Adapter
from ..core.lora import NEMO_MODULE, last_part
from ..formats import adapters as formats
from ..formats.model_config import read_shape
from .files import drafting, write_durably
from .linears import Linear, read_linears

# Raise this whenever the same arguments would give other bytes.
GENERATION = 1
# The change in a weight beside the weight's own size, if all of one layer's modules are changed.
# Far above rounding, while the model still has clear favourites.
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
    """Write an adapter with random weights: a folder, or a NeMo archive if `path` ends in .nemo.

    It changes the modules in `targets`, by default every linear one; an archive changes Q, K and
    V. With `zero`, it changes nothing.
    """
    check.whole("seed", seed)
    check.whole("rank", rank, 1)
    check.number("alpha", alpha, 0, above=True)
    check.flag("zero", zero)
    if isinstance(targets, str):
        raise ConfigError(f"targets is {targets!r}; give a list of module names")
    adapter, shape = Adapter(os.fspath(path)), read_shape(Path(model_dir))
    linears = read_linears(Path(model_dir), shape.model_type)
    draw = _Draw(seed, rank, 0.0 if zero else _STRENGTH, len(linears))
    if adapter.source == "hf":
        _write(Path(path), _hf(draw, float(alpha), shape, linears, targets))
    elif targets or shape.encoder_decoder:
        raise ConfigError(
            f"{path} would change the fused QKV of a decoder-only model and no more; leave out "
            "targets, or make a Hugging Face adapter"
        )
    else:
        _write(Path(path), {"": _nemo(draw, shape, linears)})
    return adapter


@dataclass(frozen=True)
class _Draw:
    seed: int
    rank: int
    strength: float
    linears: int

    def pair(self, linear: Linear, scale: float, changed: int) -> tuple[Any, Any]:
        """The matrices for one of `changed` modules. Fewer are each changed more."""
        down = 1 / math.sqrt(linear.inputs)
        change = self.strength * linear.typical * math.sqrt(self.linears / changed)
        up = change / (scale * math.sqrt(self.rank) * down)
        source = np.random.PCG64([self.seed, zlib.crc32(linear.name.encode())])
        return (
            _uniform(source, self.rank, linear.inputs, down),
            _uniform(source, linear.outputs, self.rank, up),
        )


def _uniform(source: Any, rows: int, columns: int, spread: float) -> NDArray[np.float16]:
    """From raw bits, as numpy's distributions may change between its releases."""
    bits = source.random_raw(rows * columns) >> np.uint64(48)
    values = (bits.astype(np.float64) - 32767.5) * (spread * math.sqrt(3) / 32768)
    return values.astype(np.float32).astype(np.float16).reshape(rows, columns)


def _hf(
    draw: _Draw, alpha: float, shape: ModelShape, linears: Sequence[Linear], targets: Sequence[str]
) -> dict[str, bytes]:
    known = {last_part(linear.name) for linear in linears}
    check.known_keys(targets, known, "LoRA target")
    chosen = [linear for linear in linears if last_part(linear.name) in (targets or known)]
    matrices = {}
    for linear in chosen:
        pair = draw.pair(linear, alpha / draw.rank, len(chosen))
        for half, matrix in zip("AB", pair, strict=True):
            matrices[f"base_model.model.{linear.name}.lora_{half}.weight"] = matrix
    config = {
        "peft_type": "LORA",
        "task_type": "SEQ_2_SEQ_LM" if shape.encoder_decoder else "CAUSAL_LM",
        "r": draw.rank,
        "lora_alpha": alpha,
        "target_modules": sorted(set(targets or known)),
    }
    return formats.hf_files(config, matrices)


def _nemo(draw: _Draw, shape: ModelShape, linears: Sequence[Linear]) -> bytes:
    """Its alpha is its rank, as TensorRT-LLM does not scale what it reads from an archive."""
    outputs = (shape.heads + 2 * shape.kv_heads) * shape.head_dim
    typical = median_low(linear.typical for linear in linears)
    matrices = {}
    for layer in range(shape.layers):
        fused = Linear(f"model.layers.{layer}.{NEMO_MODULE}", outputs, shape.hidden_size, typical)
        for half, matrix in zip(("in", "out"), draw.pair(fused, 1, shape.layers), strict=True):
            matrices[f"{fused.name}.linear_{half}.weight"] = matrix
    tuning = {"adapter_dim": draw.rank, "alpha": draw.rank, "target_modules": ["attention_qkv"]}
    config = {
        "precision": 16,
        "hidden_size": shape.hidden_size,
        "num_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_query_groups": shape.kv_heads,
        "peft": {"peft_scheme": "lora", "lora_tuning": tuning},
    }
    return formats.nemo_archive(config, matrices)


def _write(path: Path, files: Mapping[str, bytes]) -> None:
    """All or nothing, and never over something else. The name "" stands for `path` itself."""
    with drafting(path) as draft:
        for name, data in files.items():
            (draft / name).parent.mkdir(exist_ok=True)
            write_durably(draft / name, data)
        try:
            # A folder can only replace an empty one.
            if not path.is_file():
                draft.rename(path)
        except OSError:
            if not path.exists():
                raise
        if not all((path / n).is_file() and (path / n).read_bytes() == files[n] for n in files):
            raise ConfigError(f"{path} already holds something else; remove it, or choose another")
