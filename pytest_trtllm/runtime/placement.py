"""How many GPUs a job takes, and which ones would do."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..core.capabilities import Capabilities
from ..core.deployment import Gpu
from ..core.errors import Unavailable
from ..core.spec import LLMSpec
from .conflicts import check_hardware
from .devices import is_slice


@dataclass(frozen=True)
class Placement:
    """`count` of `candidates`. None leaves the GPUs to the launcher."""

    count: int | None = 0
    candidates: Sequence[Gpu] = ()
    ranks: int = 1


def avoids_gpus(spec: LLMSpec) -> bool:
    """A server that we start runs on our GPUs; one that is already running has its own."""
    return spec.device == "cpu" or bool(spec.url and not spec.server)


def for_engine(spec: LLMSpec, gpus: Sequence[Gpu], may_leave_host: bool) -> Placement:
    ranks = spec.world_size
    if avoids_gpus(spec):
        return Placement(ranks=ranks)
    if may_leave_host and len(gpus) < ranks:
        return Placement(None, ranks=ranks)
    needs_gpu = spec.device == "cuda" or spec.min_gpu_memory or spec.min_sm
    if not gpus and not needs_gpu and not Capabilities.of(spec).needs_gpu:
        return Placement(ranks=ranks)
    suitable = [gpu for gpu in gpus if _suits(spec, gpu)]
    if len(suitable) < ranks:
        check_hardware(spec, gpus)
        raise Unavailable(
            f"needs {ranks} whole GPUs, as ranks cannot span MIG slices, "
            f"and this run has {len(suitable) or 'none'}"
        )
    return Placement(ranks, suitable, ranks)


def _suits(spec: LLMSpec, gpu: Gpu) -> bool:
    try:
        check_hardware(replace(spec, tp=1, pp=1, ep=1), [gpu])
    except Unavailable:
        return False
    return spec.world_size == 1 or not is_slice(gpu)


def for_oracle(spec: LLMSpec, gib: float, gpus: Sequence[Gpu], may_leave_host: bool) -> Placement:
    """Enough GPUs for the weights if there are; what does not fit stays in the host's memory."""
    if spec.device == "cpu" or not gpus:
        return Placement(None if may_leave_host and spec.device != "cpu" else 0)
    whole = [gpu for gpu in gpus if not is_slice(gpu)]
    if not whole:
        return Placement(1, gpus)
    needed = math.ceil(gib / (0.7 * min(gpu.memory for gpu in whole)))
    return Placement(min(max(needed, 1), len(whole)), whole)
