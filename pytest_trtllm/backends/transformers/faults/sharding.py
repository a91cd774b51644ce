"""Faults in the exchanges between ranks."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from ....core.errors import Unsupported
from .. import anatomy
from ..engine import Engine


def _all_reduce_times(times: int, engine: Engine) -> None:
    """On each rank, one attention output in the middle is summed `times` times, not once."""
    layers = [layer for layer in anatomy.decoder_layers(engine.model) if anatomy.linears(layer)]
    projection = anatomy.attention_output(layers[len(layers) // 2])
    if not hasattr(projection.weight, "device_mesh"):
        raise Unsupported("this fault needs tensor parallelism; set tp above 1")
    group = projection.weight.device_mesh.get_group()

    def local(tensor: Any) -> Any:
        return tensor.to_local() if hasattr(tensor, "to_local") else tensor

    def forward(inputs: Any) -> Any:
        part = torch.nn.functional.linear(local(inputs), local(projection.weight))
        for _ in range(times):
            torch.distributed.all_reduce(part, group=group)
        return part if projection.bias is None else part + local(projection.bias)

    projection.forward = forward


def _handover_times(times: int, engine: Engine) -> None:
    """A pipeline has no all-reduce; its stages lose or double what they are handed."""
    layers = anatomy.decoder_layers(engine.model)
    first = next(layer for layer in layers if anatomy.linears(layer))
    if all(map(anatomy.linears, layers)):
        raise Unsupported("this fault needs pipeline parallelism; set pp above 1")
    if first is not layers[0]:
        first.register_forward_pre_hook(lambda _, args: (args[0] * times, *args[1:]))


FAULTS: dict[str, Callable[[Engine], None]] = {
    "dropped-all-reduce": functools.partial(_all_reduce_times, 0),
    "doubled-all-reduce": functools.partial(_all_reduce_times, 2),
    "dropped-handover": functools.partial(_handover_times, 0),
    "doubled-handover": functools.partial(_handover_times, 2),
}
