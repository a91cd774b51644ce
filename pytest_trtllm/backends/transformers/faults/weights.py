"""Faults in the weights."""

from __future__ import annotations

from collections.abc import Callable

import torch

from .. import anatomy
from ..engine import Engine
from ..quantize import quantize


def lost_head(engine: Engine) -> None:
    layers = anatomy.decoder_layers(engine.model)
    weight = anatomy.matrix(anatomy.attention_output(layers[len(layers) // 2]))
    weight[:, : weight.shape[1] // engine.model.config.num_attention_heads] = 0


def skipped_feed_forward(engine: Engine) -> None:
    anatomy.matrix(anatomy.linears(anatomy.decoder_layers(engine.model)[0])[-1]).zero_()


def norm_epsilon(engine: Engine) -> None:
    """The norms' epsilon is ten times the model's, as when 1e-5 is assumed for 1e-6."""
    for module in engine.model.modules():
        for name in vars(module).keys() & {"eps", "variance_epsilon"}:
            setattr(module, name, 10 * getattr(module, name))


def nan_weight(engine: Engine) -> None:
    layer = anatomy.decoder_layers(engine.model)[-1]
    anatomy.matrix(anatomy.attention_output(layer))[0, 0] = torch.nan


FAULTS: dict[str, Callable[[Engine], None]] = {
    "int8-weights": lambda engine: quantize(engine.model, "int8"),
    "fp8-weights": lambda engine: quantize(engine.model, "fp8"),
    "int4-weights": lambda engine: quantize(engine.model, "int4"),
    "lost-head": lost_head,
    "skipped-feed-forward": skipped_feed_forward,
    "norm-epsilon": norm_epsilon,
    "nan": nan_weight,
}
