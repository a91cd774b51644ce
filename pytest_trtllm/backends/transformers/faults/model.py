"""Faults in the model: its weights, its constants and the exchanges between its ranks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ....core.errors import Unsupported
from .. import anatomy
from ..quantize import quantize
from .layers import _layer, _merging


def _rounding(scheme: str) -> Callable[[Any], None]:
    return lambda model: quantize(model, scheme)


int8_weights, fp8_weights, int4_weights = map(_rounding, ("int8", "fp8", "int4"))


def lost_head(model: Any) -> None:
    weight = _merging(model, 0.5)
    weight[:, : weight.shape[1] // model.config.num_attention_heads] = 0


def skipped_feed_forward(model: Any) -> None:
    anatomy.matrix(anatomy.linears(anatomy.decoder_layers(model)[0])[-1]).zero_()


def nan(model: Any) -> None:
    last = anatomy.decoder_layers(model)[-1]
    anatomy.matrix(anatomy.attention_outputs(last)[0])[0, 0] = torch.nan


def norm_epsilon(model: Any) -> None:
    """The norms' epsilon is ten times the model's, as when 1e-5 is assumed for 1e-6."""
    for module in model.modules():
        for name in vars(module).keys() & {"eps", "variance_epsilon"}:
            setattr(module, name, 10 * getattr(module, name))


def _scaling_attention(factor: float) -> Callable[[Any], None]:
    def plant(model: Any) -> None:
        scaled = [m for m in model.modules() if isinstance(vars(m).get("scaling"), float)]
        if not scaled:
            raise Unsupported("this fault needs a model that scales its attention scores")
        for module in scaled:
            module.scaling *= factor

    return plant


attention_scale, attention_scale_1 = _scaling_attention(1.05), _scaling_attention(1.01)


def window_off_by_one(model: Any) -> None:
    """The sliding window is one token too wide."""
    owners = (*model.modules(), *anatomy.configs(model))
    windowed = [owner for owner in owners if vars(owner).get("sliding_window")]
    if not windowed:
        raise Unsupported("this fault needs a model with a sliding window")
    for owner in windowed:
        owner.sliding_window += 1


def _rebasing(factor: float) -> Callable[[Any], None]:
    def plant(model: Any) -> None:
        tables = [table for name, table in model.named_buffers() if name.endswith("inv_freq")]
        if not tables:
            raise Unsupported("this fault needs a model with rotary positions")
        for table in {table.data_ptr(): table for table in tables}.values():
            table *= factor ** -(torch.arange(len(table), device=table.device) / len(table))

    return plant


rope_base, rope_base_10 = _rebasing(1.2), _rebasing(0.9)


def embedding_scale(model: Any) -> None:
    """The first layer gets embeddings that are 3% too small."""
    first = anatomy.decoder_layers(model)[0]
    first.register_forward_pre_hook(lambda _, args: (args[0] * 0.97, *args[1:]))


def _all_reducing(times: int) -> Callable[[Any], None]:
    """On each rank, one attention output in the middle is summed `times` times, not once."""

    def plant(model: Any) -> None:
        linear = anatomy.attention_outputs(_layer(model, 0.5))[0]
        if not hasattr(linear.weight, "device_mesh"):
            raise Unsupported("this fault needs tensor parallelism; set tp above 1")

        def forward(inputs: Any) -> Any:
            parts = (inputs, linear.weight, linear.bias)
            inputs, weight, bias = (t.to_local() if hasattr(t, "to_local") else t for t in parts)
            output = torch.nn.functional.linear(inputs, weight)
            for _ in range(times):
                torch.distributed.all_reduce(output, group=linear.weight.device_mesh.get_group())
            return output if bias is None else output + bias

        linear.forward = forward

    return plant


def _handing_over(times: int) -> Callable[[Any], None]:
    """A pipeline has no all-reduce; its stages lose or double what they are handed."""

    def plant(model: Any) -> None:
        layers = anatomy.decoder_layers(model)
        if all(map(anatomy.linears, layers)):
            raise Unsupported("this fault needs pipeline parallelism; set pp above 1")
        if (first := next(filter(anatomy.linears, layers))) is not layers[0]:
            first.register_forward_pre_hook(lambda _, args: (args[0] * times, *args[1:]))

    return plant


dropped_all_reduce, doubled_all_reduce = _all_reducing(0), _all_reducing(2)
dropped_handover, doubled_handover = _handing_over(0), _handing_over(2)
