"""Float32 arithmetic on half weights, one layer at a time, so that memory does not double."""

from __future__ import annotations

from typing import Any

from . import anatomy


def compute_in_float32(model: Any) -> None:
    layers = anatomy.layers(model)
    inside = {id(weight) for layer in layers for weight in layer.parameters()}
    for weight in model.parameters():
        if id(weight) not in inside:
            weight.data = weight.data.float()
    for layer in layers:
        _upcast_while_running(layer)


def _upcast_while_running(layer: Any) -> None:
    stored: dict[str, Any] = {}

    def widen(*_: Any) -> None:
        for name, weight in layer.named_parameters():
            stored[name] = weight.data
            weight.data = weight.data.float()

    def restore(*_: Any) -> None:
        for name, weight in layer.named_parameters():
            weight.data = stored.pop(name)

    layer.register_forward_pre_hook(widen)
    layer.register_forward_hook(restore)
