"""Finding the parts of a transformers model, whatever its family calls them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from ...core.components import CONNECTOR, VISION_TOWER, component_named

# GPT-2's linear layers are of the class Conv1D.
LINEARS = (torch.nn.Linear, Conv1D)
_ATTENTION_OUTPUTS = ("o_proj", "out_proj", "dense", "c_proj", "o", "wo")
# The layer types whose only state is a KV cache.
_ATTENTION_TYPES = {"full_attention", "sliding_attention", "chunked_attention", "attention"}


def stacks(module: Any) -> Iterator[Any]:
    """Yield a model's outermost ModuleLists: the encoder's layers, if any, then the decoder's."""
    for child in module.children():
        if isinstance(child, torch.nn.ModuleList):
            yield child
        else:
            yield from stacks(child)


def layers(model: Any) -> list[Any]:
    """Return all of the model's layers in order, those of an encoder or a vision tower included."""
    return [layer for stack in stacks(model) for layer in stack]


def decoder_layers(model: Any) -> list[Any]:
    """Return the layers of the model's text decoder.

    A model may have other lists of modules too, as in the projector of a vision tower. So this is
    the last list with a class named like a decoder layer, or failing that the last of all.
    """
    all_stacks = list(stacks(model))
    decoders = [
        stack for stack in all_stacks if any("Decoder" in type(layer).__name__ for layer in stack)
    ]
    return list((decoders or all_stacks)[-1])


def _outermost(model: Any, component: str) -> Any:
    """Return the first module with weights that is named as this component, or None."""
    for name, module in model.named_modules():
        if component_named(name) == component and any(True for _ in module.parameters()):
            return module
    return None


def vision_tower(model: Any) -> Any:
    """Return the module that encodes a vision-language model's images, or None."""
    return _outermost(model, VISION_TOWER)


def connector(model: Any) -> Any:
    """Return the module that projects a tower's outputs into the language model, or None."""
    return _outermost(model, CONNECTOR)


def vision_layers(model: Any) -> list[Any]:
    """Return the layers in the longest stack of the model's vision tower, if it has one."""
    tower = vision_tower(model)
    return list(max(stacks(tower), key=len, default=())) if tower else []


def linears(module: Any) -> list[Any]:
    """Return the linear layers within a module, in the order of their definition."""
    return [submodule for submodule in module.modules() if isinstance(submodule, LINEARS)]


def matrix(linear: Any) -> Any:
    """Return a writable view of a linear layer's weight as [outputs, inputs].

    GPT-2 stores it the other way round.
    """
    return linear.weight.data.T if isinstance(linear, Conv1D) else linear.weight.data


def attention_outputs(layer: Any) -> list[Any]:
    """Return a layer's attention output projections, which merge the heads.

    That of self-attention comes first, and then that of any cross-attention.
    """
    return [
        module
        for name, module in layer.named_modules()
        if "att" in name.lower() and name.rpartition(".")[2] in _ATTENTION_OUTPUTS
    ]


def configs(model: Any) -> list[Any]:
    """Return each distinct config object that the model or any of its modules has."""
    modules = [module for module in model.modules() if hasattr(module, "config")]
    return list({id(module.config): module.config for module in modules}.values())


def is_recurrent(model: Any) -> bool:
    """Return whether any layer keeps a state other than keys and values, as Mamba's do."""
    config = model.config.get_text_config()
    kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ()
    return bool(set(kinds) - _ATTENTION_TYPES or getattr(model, "_is_stateful", False))
