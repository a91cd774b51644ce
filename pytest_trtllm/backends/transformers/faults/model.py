"""Faults in the model: its weights, its constants and the exchanges between its ranks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ....core.errors import Unsupported
from .. import anatomy
from ..quantize import quantize
from .targets import attention_output_at, layer_at


def _weight_rounding_fault(scheme: str) -> Callable[[Any], None]:
    """Return a fault that rounds the matrices of every layer to the quantisation `scheme`."""
    return lambda model: quantize(model, scheme)


int8_weights = _weight_rounding_fault("int8")
fp8_weights = _weight_rounding_fault("fp8")
int4_weights = _weight_rounding_fault("int4")


def lost_head(model: Any) -> None:
    """Zero the contribution of the middle layer's first attention head."""
    weight = attention_output_at(model, 0.5)
    weight[:, : weight.shape[1] // model.config.get_text_config().num_attention_heads] = 0


def skipped_feed_forward(model: Any) -> None:
    """Zero the last matrix of the first layer's MLP, which removes that MLP's contribution."""
    anatomy.matrix(anatomy.linears(anatomy.decoder_layers(model)[0])[-1]).zero_()


def nan(model: Any) -> None:
    """Put one NaN into the last layer's attention output projection."""
    last = anatomy.decoder_layers(model)[-1]
    anatomy.matrix(anatomy.attention_outputs(last)[0])[0, 0] = torch.nan


def norm_epsilon(model: Any) -> None:
    """Multiply every norm's epsilon by ten, as when 1e-5 is assumed for 1e-6."""
    for module in model.modules():
        for name in vars(module).keys() & {"eps", "variance_epsilon"}:
            setattr(module, name, 10 * getattr(module, name))


def _attention_scale_fault(factor: float) -> Callable[[Any], None]:
    """Return a fault that multiplies the scale of all attention scores by `factor`."""

    def plant(model: Any) -> None:
        """Change the scale of the scores in every attention module of the model."""
        scaled = [m for m in model.modules() if isinstance(vars(m).get("scaling"), float)]
        if not scaled:
            raise Unsupported("this fault needs a model that scales its attention scores")
        for module in scaled:
            module.scaling *= factor

    return plant


attention_scale = _attention_scale_fault(1.05)
attention_scale_1 = _attention_scale_fault(1.01)


def window_off_by_one(model: Any) -> None:
    """Make the model's sliding window one token too wide."""
    owners = (*model.modules(), *anatomy.configs(model))
    windowed = [owner for owner in owners if vars(owner).get("sliding_window")]
    if not windowed:
        raise Unsupported("this fault needs a model with a sliding window")
    for owner in windowed:
        owner.sliding_window += 1


def _rope_base_fault(factor: float) -> Callable[[Any], None]:
    """Return a fault that multiplies RoPE's base by `factor`."""

    def plant(model: Any) -> None:
        """Change the model's tables of RoPE frequencies, in place, to those of the wrong base."""
        tables = [table for name, table in model.named_buffers() if name.endswith("inv_freq")]
        if not tables:
            raise Unsupported("this fault needs a model with rotary positions")
        # Layers may share a table, which must be changed only once.
        for table in {table.data_ptr(): table for table in tables}.values():
            table *= factor ** -(torch.arange(len(table), device=table.device) / len(table))

    return plant


rope_base = _rope_base_fault(1.2)
rope_base_10 = _rope_base_fault(0.9)


def embedding_scale(model: Any) -> None:
    """Make the embeddings 3% too small as they enter the first layer."""
    first = anatomy.decoder_layers(model)[0]
    first.register_forward_pre_hook(lambda _, args: (args[0] * 0.97, *args[1:]))


def _all_reduce_fault(times: int) -> Callable[[Any], None]:
    """Return a fault that all-reduces one layer's attention output `times` times, not once."""

    def plant(model: Any) -> None:
        """Make the middle layer's attention output projection do the wrong all-reduces."""
        linear = anatomy.attention_outputs(layer_at(model, 0.5))[0]
        if not hasattr(linear.weight, "device_mesh"):
            raise Unsupported("this fault needs tensor parallelism; set tp above 1")

        def forward(inputs: Any) -> Any:
            """Return this rank's partial product after the wrong number of all-reduces, plus the
            bias.
            """
            tensors = (inputs, linear.weight, linear.bias)
            inputs, weight, bias = (t.to_local() if hasattr(t, "to_local") else t for t in tensors)
            mesh, width = linear.weight.device_mesh, weight.shape[1]
            # A model with fused Q, K and V, such as Phi-3, gives every rank the whole input.
            if inputs.shape[-1] != width:
                inputs = inputs.split(width, dim=-1)[mesh.get_local_rank()]
            output = torch.nn.functional.linear(inputs, weight)
            for _ in range(times):
                torch.distributed.all_reduce(output, group=mesh.get_group())
            return output if bias is None else output + bias

        linear.forward = forward

    return plant


def _handover_fault(times: int) -> Callable[[Any], None]:
    """Return a fault that multiplies the hidden states between pipeline stages by `times`.

    A pipeline has no all-reduce, so its stages lose or double what they are handed instead.
    """

    def plant(model: Any) -> None:
        """Hook this rank's first layer to scale its input, except in the first pipeline stage."""
        layers = anatomy.decoder_layers(model)
        if all(map(anatomy.linears, layers)):
            raise Unsupported("this fault needs pipeline parallelism; set pp above 1")
        # The layers of other stages are empty here.
        first = next(filter(anatomy.linears, layers))
        if first is not layers[0]:
            first.register_forward_pre_hook(lambda _, args: (args[0] * times, *args[1:]))

    return plant


dropped_all_reduce = _all_reduce_fault(0)
doubled_all_reduce = _all_reduce_fault(2)
dropped_handover = _handover_fault(0)
doubled_handover = _handover_fault(2)
