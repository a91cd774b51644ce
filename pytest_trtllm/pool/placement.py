"""How many GPUs a job takes, and which ones would do."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..core.capabilities import Capabilities
from ..core.deployment import Gpu
from ..core.errors import Unavailable
from ..core.spec import LLMSpec
from ..core.validation import listed

# The share of a GPU's memory that the oracle's weights are planned to take.
_WEIGHTS_SHARE = 0.7


@dataclass(frozen=True)
class Placement:
    """A worker's need for `count` GPUs out of `candidates`, to run `ranks` ranks.

    A `count` of None leaves the choice of GPUs to the launcher.
    """

    count: int | None = 0
    candidates: Sequence[Gpu] = ()
    ranks: int = 1


def avoids_gpus(spec: LLMSpec) -> bool:
    """Return whether an engine uses none of our GPUs: it is on the CPU, or is a running server.

    A server that we start ourselves does run on our GPUs.
    """
    return spec.device == "cpu" or bool(spec.url and not spec.server)


def for_engine(spec: LLMSpec, gpus: Sequence[Gpu], may_leave_host: bool) -> Placement:
    """Return the GPUs that an engine needs out of `gpus`, or raise Unavailable if too few suit.

    If the launcher `may_leave_host` and this host has too few, the choice is left to the launcher.
    """
    ranks = spec.world_size
    if avoids_gpus(spec):
        return Placement(ranks=ranks)
    if may_leave_host and len(gpus) < ranks:
        return Placement(None, ranks=ranks)
    needs_gpu = spec.device == "cuda" or spec.min_gpu_memory or spec.min_sm
    if not gpus and not needs_gpu and not Capabilities.of(spec).needs_gpu:
        # Then the ranks are processes on the CPU.
        return Placement(ranks=ranks)
    needs = f"needs {ranks} GPU{'s' if ranks > 1 else ''}"
    if len(gpus) < ranks:
        layout = f" for tp={spec.tp} x pp={spec.pp}" if ranks > 1 else ""
        raise Unavailable(f"{needs}{layout}, and this run has {len(gpus) or 'none'}")
    shortcomings = [_lacking(spec, gpu) for gpu in gpus]
    suitable = [gpu for gpu, lack in zip(gpus, shortcomings, strict=True) if not lack]
    if len(suitable) < ranks:
        first_shortcoming = next(filter(None, shortcomings))
        count = f"; only {len(suitable)} fit" if suitable else ""
        raise Unavailable(f"{needs} with {first_shortcoming}{count}")
    return Placement(ranks, suitable, ranks)


def _lacking(spec: LLMSpec, gpu: Gpu) -> str | None:
    """Return a phrase on what the engine needs and this GPU lacks, or None if the GPU suits."""
    if spec.min_gpu_memory and gpu.memory < spec.min_gpu_memory:
        return f"{spec.min_gpu_memory:g} GiB, and the {gpu.name} has {gpu.memory:.1f} GiB"
    actual = f"and the {gpu.name} is SM {gpu.sm}"
    if spec.min_sm and gpu.sm < spec.min_sm:
        return f"SM {spec.min_sm} or later, {actual}"
    engine = Capabilities.of(spec)
    for kernels, name, part in (
        (engine.weight_kernels, spec.quantization, "weights"),
        (engine.cache_kernels, spec.kv_cache_dtype, "KV caches"),
    ):
        first_sm, unsupported_sms = kernels.get(name or "", (0, ()))
        if gpu.sm < first_sm or gpu.sm in unsupported_sms:
            exceptions = f", but not {listed(unsupported_sms, 'or')}" if unsupported_sms else ""
            required = f"SM {first_sm} or later{exceptions}"
            return f"{engine.title}'s kernels for {name} {part} ({required}), {actual}"
    if spec.world_size > 1 and gpu.is_slice:
        return "MIG off, as ranks cannot span MIG slices"
    return None


def oracle_capacity(gpus: Sequence[Gpu]) -> float:
    """Return the most GiB of weights that the oracle can hold on these GPUs without offloading."""
    whole = [gpu.memory for gpu in gpus if not gpu.is_slice]
    return _WEIGHTS_SHARE * (sum(whole) or min((gpu.memory for gpu in gpus), default=0))


def for_oracle(spec: LLMSpec, gib: float, gpus: Sequence[Gpu], may_leave_host: bool) -> Placement:
    """Return the GPUs for an oracle whose weights take `gib` GiB: enough for them, or else all.

    What does not fit is offloaded to the host's memory.
    """
    if spec.device == "cpu":
        return Placement(0)
    if not gpus:
        return Placement(None if may_leave_host else 0)
    whole = [gpu for gpu in gpus if not gpu.is_slice]
    if not whole:
        return Placement(1, gpus)
    needed = math.ceil(gib / (_WEIGHTS_SHARE * min(gpu.memory for gpu in whole)))
    return Placement(min(max(needed, 1), len(whole)), whole)
