"""Choosing the layer or matrix that a planted fault damages."""

from __future__ import annotations

from typing import Any

from .. import anatomy


def layer_at(model: Any, depth: float) -> Any:
    """Return the layer at `depth`, a fraction from 0 to below 1, of this rank's decoder layers."""
    layers = [layer for layer in anatomy.decoder_layers(model) if anatomy.linears(layer)]
    return layers[int(depth * len(layers))]


def attention_output_at(model: Any, depth: float) -> Any:
    """Return the weight of the attention's output projection in the layer at the fraction `depth`.

    It is a writable view, as [outputs, inputs].
    """
    return anatomy.matrix(anatomy.attention_outputs(layer_at(model, depth))[0])
