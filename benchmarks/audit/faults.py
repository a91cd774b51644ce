"""Faults at seeded places and of seeded sizes, planted in the weights of vLLM or transformers."""

import math
import random
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from pytest_trtllm.backends.transformers.quantize import rounded

_ATTENTION = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj")
_MLP = ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
# The kinds that the seeds take in turn.
KINDS = {
    "dense": (
        "lost head",
        "scale",
        "weak head",
        "scale",
        "4 bits",
        "scale",
        "lost channels",
        "scale",
    ),
    "mixture": (
        "lost expert",
        "scale",
        "expert scale",
        "lost head",
        "swapped experts",
        "weak head",
    ),
    "fp8": ("25% scale",),
}
# vLLM stacks these matrices, in this order.
_FUSED = {"self_attn.qkv_proj": _ATTENTION[:3], "mlp.gate_up_proj": _MLP[:2]}


@dataclass(frozen=True)
class Fault:
    """A fault in the part `name` of a layer. `gain` is None if it is no gain.

    `other` is the second of two swapped experts.
    """

    kind: str
    layer: int
    name: str
    gain: float | None = None
    other: str = ""


def drawn(family, seed, config):
    """Return the fault with this seed, of the kinds of `family`, for a model with this config."""
    draw = random.Random(f"{family} {seed}")
    kind = KINDS[family][seed % len(KINDS[family])]
    layer = draw.randrange(config["num_hidden_layers"])
    matrix = draw.choice(_ATTENTION if family == "mixture" else _ATTENTION + _MLP)
    if kind.endswith("head"):
        gain = 0.0 if kind == "lost head" else round(draw.uniform(0.3, 0.7), 2)
        return Fault(kind, layer, f"head {draw.randrange(config['num_attention_heads'])}", gain)
    if "expert" in kind:
        first, second = (f"expert {n}" for n in draw.sample(range(config["num_local_experts"]), 2))
        gain = {"lost expert": 0.0, "expert scale": draw.choice((0.5, 0.8, 1.25, 1.5))}.get(kind)
        return Fault(kind, layer, first, gain, second if gain is None else "")
    if kind == "25% scale":
        return Fault(kind, layer, matrix, draw.choice((0.8, 1.25)))
    if kind == "scale":
        error = math.exp(draw.uniform(math.log(0.03), math.log(0.3)))
        return Fault(kind, layer, matrix, round(1 + draw.choice((-1, 1)) * error, 3))
    return Fault(kind, layer, matrix)


def _layer_tensors(model, layer):
    """Return a layer's parameters by their names within it."""
    prefix = f"layers.{layer}."
    return {
        name.partition(prefix)[2]: w.data for name, w in model.named_parameters() if prefix in name
    }


def _matrix(tensors, name, config):
    """Return a view of a matrix as [outputs, inputs], or in FP8 of its scales as [outputs, 1]."""
    fused = next((key for key, members in _FUSED.items() if name in members), None)
    stored = name if f"{name}.weight" in tensors else fused
    scales = tensors.get(f"{stored}.weight_scale")
    whole = tensors[f"{stored}.weight"] if scales is None else scales.view(-1, 1)
    if stored == name:
        return whole
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    shares = (heads, kv_heads, kv_heads) if name in _ATTENTION else (1, 1)
    rows = [len(whole) * share // sum(shares) for share in shares]
    return whole.split(rows)[_FUSED[fused].index(name)]


def _targets(model, fault, config):
    """Return views of all that the fault changes."""
    tensors = _layer_tensors(model, fault.layer)
    if fault.name.startswith("head"):
        heads = _matrix(tensors, _ATTENTION[-1], config).chunk(config["num_attention_heads"], 1)
        return [heads[int(fault.name.split()[1])]]
    if not fault.name.startswith("expert"):
        return [_matrix(tensors, fault.name, config)]
    # The down projections come last.
    stacks = [tensor for tensor in tensors.values() if tensor.ndim == 3]
    if fault.gain is not None:
        return [stacks[-1][int(fault.name.split()[1])]]
    return [stack[int(name.split()[1])] for stack in stacks for name in (fault.name, fault.other)]


@contextmanager
def planted(model, fault, config):
    """Change the model's weights in place within the block, so that CUDA graphs see the fault."""
    with torch.inference_mode():
        targets = _targets(model, fault, config)
        intact = [target.clone() for target in targets]
        for index, target in enumerate(targets):
            if fault.gain is not None:
                target.copy_(target.float() * fault.gain)
            elif fault.kind == "swapped experts":
                target.copy_(intact[index ^ 1])
            elif fault.kind == "4 bits":
                target.copy_(rounded(target, "int4"))
            else:
                target[-16:] = 0
    try:
        yield
    finally:
        with torch.inference_mode():
            for target, values in zip(targets, intact, strict=True):
                target.copy_(values)
