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
        # Then the ranks are processes on the CPU.
        return Placement(ranks=ranks)
    needs = f"needs {ranks} GPU{'s' if ranks > 1 else ''}"
    if len(gpus) < ranks:
        layout = f" for tp={spec.tp} x pp={spec.pp}" if ranks > 1 else ""
        raise Unavailable(f"{needs}{layout}, and this run has {len(gpus) or 'none'}")
    lacks = {gpu: lack for gpu in gpus if (lack := _lacking(spec, gpu))}
    fit = [gpu for gpu in gpus if gpu not in lacks]
    if len(fit) < ranks:
        few = f"; only {len(fit)} fit" if fit else ""
        raise Unavailable(f"{needs} with {next(iter(lacks.values()))}{few}")
    return Placement(ranks, fit, ranks)


def _lacking(spec: LLMSpec, gpu: Gpu) -> str | None:
    if spec.min_gpu_memory and gpu.memory < spec.min_gpu_memory:
        return f"{spec.min_gpu_memory:g} GiB, and the {gpu.name} has {gpu.memory:.1f} GiB"
    has = f"and the {gpu.name} is SM {gpu.sm}"
    if spec.min_sm and gpu.sm < spec.min_sm:
        return f"SM {spec.min_sm} or later, {has}"
    engine = Capabilities.of(spec)
    for recipes, name, part in (
        (engine.weight_kernels, spec.quantization, "weights"),
        (engine.cache_kernels, spec.kv_cache_dtype, "KV caches"),
    ):
        first, gaps = recipes.get(name or "", (0, ()))
        if gpu.sm < first or gpu.sm in gaps:
            but = f", but not {listed(gaps, 'or')}" if gaps else ""
            return f"{engine.title}'s kernels for {name} {part} (SM {first} or later{but}), {has}"
    if spec.world_size > 1 and gpu.is_slice:
        return "MIG off, as ranks cannot span MIG slices"
    return None


def for_oracle(spec: LLMSpec, gib: float, gpus: Sequence[Gpu], may_leave_host: bool) -> Placement:
    """Enough GPUs for the weights if there are; what does not fit stays in the host's memory."""
    if spec.device == "cpu" or not gpus:
        return Placement(None if may_leave_host and spec.device != "cpu" else 0)
    whole = [gpu for gpu in gpus if not gpu.is_slice]
    if not whole:
        return Placement(1, gpus)
    needed = math.ceil(gib / (0.7 * min(gpu.memory for gpu in whole)))
    return Placement(min(max(needed, 1), len(whole)), whole)
