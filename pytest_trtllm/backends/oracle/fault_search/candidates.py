"""The faults that the search tries. Their names are keys of `KNOWN_FAULTS`."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from ....core.precision import Precision
from ..probes import Fp8Cache, Fp8Weights
from ..rope_pairs import HALVES, NEIGHBOURS

# For each number of the model, the multiples of it from which the search starts.
STARTING_RATIOS = {
    "attention-scale": (0.25, 0.7, 1.4, 4),
    "attention-cap": (0.5, 1000),
    "logit-cap": (0.5, 1000),
    "rope-base": (0.02, 0.3, 3, 50),
    "rope-factor": (0.06, 0.25, 4),
    "norm-epsilon": (0.1, 10, 100),
    "embedding-scale": (0.2, 0.7, 1.4, 5),
    "lora-scale": (0.1, 0.5, 2),
}


class Change(NamedTuple):
    """A fault to plant in the model: its probe's name and argument, and a phrase on its form."""

    name: str
    setting: Any = None
    variant: str = ""


_STRUCTURAL = (
    Change("position", 1),
    Change("position", -1),
    Change("window", 1),
    Change("window", -1),
    Change("no-window"),
    Change("activation"),
    Change("router-bias"),
    Change("router-norm"),
    Change("rope-unscaled"),
    Change("rope-layers", "full_attention", "that of the full-attention layers"),
    Change("rope-layers", "sliding_attention", "that of the sliding-window layers"),
    Change("rope-pairs", NEIGHBOURS, "neighbours, as in GPT-J"),
    Change("rope-pairs", HALVES, "one from each half, as in GPT-NeoX"),
)
# Rounding with another scale gives unrelated errors, so each common choice of scales is tried.
_WEIGHTS = (
    Change("fp8-weights", Fp8Weights(), "a scale for each matrix"),
    Change("fp8-weights", Fp8Weights(fused=True), "a scale for each fused matrix"),
    Change("fp8-weights", Fp8Weights((1, 0)), "a scale for each output channel"),
    Change("fp8-weights", Fp8Weights((128, 128)), "a scale for each block of 128 x 128"),
)
_CACHES = (
    Change("fp8-kv", Fp8Cache()),
    Change("fp8-kv", Fp8Cache(in_prefill=True)),
    Change("fp8-kv", Fp8Cache(in_prefill=True, queries=True)),
    Change("fp8-kv", Fp8Cache(torch.float8_e5m2, in_prefill=True), "E5M2"),
    Change("int8-kv"),
)


def discrete_changes(precision: Precision, has_kv_cache: bool) -> list[Change]:
    """Return the faults to try that have no size to search for.

    Quantisation that the engine's `precision` declares is no fault, and so is left out.
    """
    changes = list(_STRUCTURAL)
    if not precision.quantization:
        changes += _WEIGHTS
    if has_kv_cache and precision.kv_cache_dtype not in precision.quantized:
        changes += _CACHES
    return changes
