"""Kinds of damage to real exports of a Llama. Each is done to a copy."""

import json
import shutil
from dataclasses import dataclass

import torch
from safetensors.torch import load_file, save_file

LAYER = "model.layers.1."


@dataclass(frozen=True)
class Damage:
    """`change` gives the new `tensor`, or None. A verdict must name what `named` starts."""

    recipe: str
    tensor: str
    change: object
    named: str = ""

    @property
    def expected(self):
        return LAYER + (self.named or self.tensor.rpartition(".")[0])

    def apply(self, export, folder):
        tensors = copy_of(export, folder)
        name = LAYER + self.tensor
        if self.change is excluded:
            config = json.loads((folder / "config.json").read_text())
            config["quantization_config"]["ignore"].append(name.removesuffix(".weight"))
            (folder / "config.json").write_text(json.dumps(config))
        elif (changed := self.change(tensors[name].clone(), tensors)) is None:
            del tensors[name]
        else:
            tensors[name] = changed.contiguous()
        save_file(tensors, folder / "model.safetensors")
        return folder


def copy_of(export, folder):
    """All but the weights, which it gives."""
    shutil.copytree(export, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    return load_file(export / "model.safetensors")


def everywhere(export, folder, change):
    """Copy the export with `change(name, tensor)` for each tensor. None leaves a tensor out."""
    changed = {name: change(name, tensor) for name, tensor in copy_of(export, folder).items()}
    kept = {name: tensor.contiguous() for name, tensor in changed.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors")
    return folder


def tile_transposed(name, tensor):
    """Transpose one tile of 32 x 32 stored values in each quantised matrix."""
    is_codes = name.endswith("weight_packed") or (tensor.ndim == 2 and tensor.element_size() == 1)
    if not is_codes or "scale" in name or min(tensor.shape) < 32:
        return tensor
    changed = tensor.clone()
    changed[:32, :32] = tensor[:32, :32].T
    return changed


def times(factor, where=...):
    def change(tensor, _):
        wide = tensor.float()
        wide[where] = wide[where] * factor
        return wide.to(tensor.dtype)

    return change


def swapped(one, other):
    def change(tensor, _):
        tensor[one], tensor[other] = tensor[other].clone(), tensor[one].clone()
        return tensor

    return change


def missing(*_):
    return None


def excluded():
    pass


def _block_transposed(tensor, _):
    tensor[64:128, 64:128] = tensor[64:128, 64:128].T.clone()
    return tensor


def _nibbles_swapped(tensor, _):
    return tensor << 4 | tensor >> 4


def _of_layer_0(name):
    return lambda _, tensors: tensors[f"model.layers.0.{name}"].clone()


_Q, _K, _V, _O = (f"self_attn.{name}_proj." for name in "qkvo")
_GATE, _UP, _DOWN = (f"mlp.{name}_proj." for name in ("gate", "up", "down"))
_NORM = "post_attention_layernorm.weight"
_BLOCKS = (slice(0, 32), slice(0, 8)), (slice(32, 64), slice(8, 16))
_FP8, _NVFP4, _AWQ = "modelopt-fp8", "modelopt-nvfp4", "modelopt-int4-awq"
_INT4, _GPTQ, _INT8 = (f"llmcompressor-{n}" for n in ("int4", "int4-gptq", "int8-smoothquant"))
_DYNAMIC, _STATIC = "llmcompressor-fp8-dynamic", "llmcompressor-fp8"
KINDS = {
    "a tensor's scale 10% off": Damage(_FP8, _UP + "weight_scale", times(1.1)),
    "a tensor's scale 3% off": Damage(_FP8, _Q + "weight_scale", times(0.97)),
    "one row's scale 10% off": Damage(_DYNAMIC, _O + "weight_scale", times(1.1, 100)),
    "one block's scale 10% off": Damage(
        "llmcompressor-fp8-block", _GATE + "weight_scale", times(0.9, (3, 2))
    ),
    "one INT4 group's scale 10% off": Damage(_INT4, _DOWN + "weight_scale", times(1.1, (77, 5))),
    "one NVFP4 group's scale 10% off": Damage(_NVFP4, _V + "weight_scale", times(1.1, (77, 5))),
    "one GPTQ group's scale 10% off": Damage(_GPTQ, _K + "weight_scale", times(1.1, (77, 5))),
    "a global scale 10% off": Damage(_NVFP4, _DOWN + "weight_scale_2", times(1.1)),
    "a global scale inverted": Damage(
        "llmcompressor-nvfp4", _K + "weight_global_scale", lambda t, _: 1 / t
    ),
    "GPTQ's scales 10% off": Damage(_GPTQ, _UP + "weight_scale", times(1.1)),
    "AWQ's scales 10% off": Damage(_AWQ, _GATE + "weight_scale", times(0.9)),
    "AWQ's scales 10% off, behind folded rows": Damage(
        "llmcompressor-int4-awq", _DOWN + "weight_scale", times(1.1)
    ),
    "a missing scale": Damage(_DYNAMIC, _V + "weight_scale", missing),
    "a scale of the wrong shape": Damage(_INT4, _UP + "weight_scale", lambda t, _: t.T),
    "scales in another order": Damage(_INT4, _Q + "weight_scale", lambda t, _: t.flip(1)),
    "a scale that is NaN": Damage(_DYNAMIC, _K + "weight_scale", times(torch.nan, 5)),
    "missing zero points": Damage("llmcompressor-int4-awq", _Q + "weight_zero_point", missing),
    "zero points off by one": Damage("autoround-gptq", _O + "qzeros", lambda t, _: t + 0x11111111),
    "swapped blocks": Damage(_INT4, _GATE + "weight_packed", swapped(*_BLOCKS)),
    "swapped blocks under GPTQ": Damage(_GPTQ, _GATE + "weight_packed", swapped(*_BLOCKS)),
    "two rows swapped": Damage(_INT8, _K + "weight", swapped(3, 4)),
    "a transposed block": Damage(_FP8, _DOWN + "weight", _block_transposed),
    "a transposed matrix": Damage(_DYNAMIC, _Q + "weight", lambda t, _: t.T),
    "swapped nibbles": Damage(_NVFP4, _UP + "weight", _nibbles_swapped),
    "another layer's matrix": Damage(_FP8, _O + "weight", _of_layer_0(_O + "weight")),
    "a missing matrix": Damage(_AWQ, _V + "weight", missing),
    "a missing norm": Damage(_INT4, _NORM, missing),
    "a zeroed matrix": Damage(_FP8, _GATE + "weight", times(0)),
    "a zeroed end": Damage(_INT8, _UP + "weight", times(0, slice(-8, None))),
    "one value that is NaN": Damage(_FP8, _K + "weight", times(torch.nan, (9, 9))),
    "a matrix cut short": Damage(_INT4, _O + "weight_packed", lambda t, _: t[:-64]),
    "4 bits in INT8": Damage(_INT8, _O + "weight", lambda t, _: t >> 4 << 4),
    "3 bits in INT4": Damage(_INT4, _V + "weight_packed", lambda t, _: t & ~0x11111111),
    "an excluded module quantised": Damage(_DYNAMIC, _DOWN + "weight", excluded),
    "a changed norm": Damage(_DYNAMIC, _NORM, times(1.1)),
    "a lost pre_quant_scale": Damage(_AWQ, _O + "pre_quant_scale", missing),
    "a missing input scale": Damage(_FP8, _Q + "input_scale", missing),
    "an input scale that clips": Damage(_STATIC, _UP + "input_scale", times(0.05)),
    "an input scale far too large": Damage(
        "modelopt-int8-smoothquant", _GATE + "input_scale", times(30)
    ),
    "a missing KV scale": Damage(_STATIC, "self_attn.v_scale", missing, "self_attn.v_scale"),
    "a KV scale that clips": Damage(_STATIC, "self_attn.k_scale", times(0.05), "self_attn.k_scale"),
}
