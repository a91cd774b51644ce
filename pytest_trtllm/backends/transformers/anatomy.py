"""Finding the parts of a model, whatever its family calls them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

LINEARS = (torch.nn.Linear, Conv1D)
_ATTENTION_OUTPUTS = ("o_proj", "out_proj", "dense", "c_proj", "o", "wo")


def stacks(module: Any) -> Iterator[Any]:
    """The outermost lists of layers: the encoder's, if any, then the decoder's."""
    for child in module.children():
        if isinstance(child, torch.nn.ModuleList):
            yield child
        else:
            yield from stacks(child)


def layers(model: Any) -> list[Any]:
    return [layer for stack in stacks(model) for layer in stack]


def decoder_layers(model: Any) -> list[Any]:
    """A model may have other lists too, as in the projector of a vision tower."""
    found = list(stacks(model))
    decoding = [stack for stack in found if any("Decoder" in type(one).__name__ for one in stack)]
    return list((decoding or found)[-1])


def linears(module: Any) -> list[Any]:
    return [part for part in module.modules() if isinstance(part, LINEARS)]


def matrix(linear: Any) -> Any:
    """A view of the weight as [outputs, inputs]; GPT-2 stores it the other way round."""
    return linear.weight.data.T if isinstance(linear, Conv1D) else linear.weight.data


def attention_outputs(layer: Any) -> list[Any]:
    """The projections that merge the heads of a layer's attention, self-attention's first."""
    named = [(name, part) for name, part in layer.named_modules() if "att" in name.lower()]
    return [part for name, part in named if name.rpartition(".")[2] in _ATTENTION_OUTPUTS]


def configs(model: Any) -> list[Any]:
    return list({id(m.config): m.config for m in model.modules() if hasattr(m, "config")}.values())


def is_recurrent(model: Any) -> bool:
    """Whether any layer keeps a state other than keys and values."""
    config = model.config.get_text_config()
    kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ()
    others = set(kinds) - {"full_attention", "sliding_attention", "chunked_attention", "attention"}
    return bool(others or getattr(model, "_is_stateful", False))
