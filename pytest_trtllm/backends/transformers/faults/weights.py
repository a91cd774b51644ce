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


def nan_weight(engine: Engine) -> None:
    layer = anatomy.decoder_layers(engine.model)[-1]
    anatomy.matrix(anatomy.attention_output(layer))[0, 0] = torch.nan


FAULTS: dict[str, Callable[[Engine], None]] = {
    "int8-weights": lambda engine: quantize(engine.model, "int8"),
    "int4-weights": lambda engine: quantize(engine.model, "int4"),
    "lost-head": lost_head,
    "skipped-feed-forward": skipped_feed_forward,
    "nan": nan_weight,
}
