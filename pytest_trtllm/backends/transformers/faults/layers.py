"""Faults that no probe is made for: in one layer, in the activations and among the experts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ....core.errors import Unsupported
from .. import anatomy
from ..quantize import rounded


def _layer(model: Any, share: float) -> Any:
    """Among the layers that this rank holds."""
    layers = [layer for layer in anatomy.decoder_layers(model) if anatomy.linears(layer)]
    return layers[int(share * len(layers))]


def _merging(model: Any, share: float) -> Any:
    """The matrix that merges the heads, that far through the layers."""
    return anatomy.matrix(anatomy.attention_outputs(_layer(model, share))[0])


def scaled_matrix(model: Any) -> None:
    """One matrix has a scale that is a quarter too large."""
    _merging(model, 0.6).mul_(1.25)


def swapped_heads(model: Any) -> None:
    weight = _merging(model, 0.3)
    width = weight.shape[1] // model.config.num_attention_heads
    weight[:, : 2 * width] = weight[:, : 2 * width].roll(width, 1)


def transposed_tile(model: Any) -> None:
    tile = _merging(model, 0.5)[:32, :32]
    tile.copy_(tile.T.clone())


def lost_channels(model: Any) -> None:
    """A kernel leaves out the last sixteen outputs of one matrix."""
    anatomy.matrix(anatomy.linears(_layer(model, 0.7))[-1])[-16:] = 0


def shifted_norm(model: Any) -> None:
    """One norm's weights are one channel off."""
    weight = next(
        p for name, p in _layer(model, 0.4).named_parameters() if "norm" in name or "ln_" in name
    )
    weight.data.copy_(weight.data.roll(1))


def int4_matrix(model: Any) -> None:
    """A matrix that was to be left out is quantised."""
    weight = _merging(model, 0.0)
    weight.copy_(rounded(weight, "int4"))


def fp8_embeddings(model: Any) -> None:
    table = model.get_input_embeddings().weight.data
    table.copy_(rounded(table, "fp8"))


def _inputs(change: Callable[[Any], Any]) -> Callable[[Any], None]:
    """Of each layer's matrix that merges the heads."""

    def plant(model: Any) -> None:
        for layer in anatomy.decoder_layers(model):
            for linear in anatomy.attention_outputs(layer):
                linear.register_forward_pre_hook(lambda _, args: change(args[0]))

    return plant


def _clipped(values: Any) -> Any:
    most = 0.8 * values.abs().amax(-1, keepdim=True)
    return values.clamp(-most, most)


# With a scale for each token.
fp8_activations = _inputs(lambda values: rounded(values[..., None, :], "fp8")[..., 0, :])
int8_activations = _inputs(lambda values: rounded(values, "int8"))
clipped_activations = _inputs(_clipped)


def _experts(model: Any) -> list[Any]:
    stacked = [weight.data for weight in _layer(model, 0.5).parameters() if weight.ndim == 3]
    if not stacked:
        raise Unsupported("this fault needs a mixture of experts, with stacked weights")
    return stacked


def lost_expert(model: Any) -> None:
    _experts(model)[-1][0] = 0


def swapped_experts(model: Any) -> None:
    for weights in _experts(model):
        weights[:2] = weights[:2].flip(0)


def fewer_experts(model: Any) -> None:
    """Each token goes to one expert too few."""
    routers = [module for module in model.modules() if vars(module).get("top_k", 0) > 1]
    if not routers:
        raise Unsupported("this fault needs a mixture that sends a token to several experts")
    for router in routers:
        router.top_k -= 1
