"""Faults that no probe imitates: in one layer, in the activations and among the experts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ....core.errors import Unsupported
from .. import anatomy
from ..quantize import rounded
from .targets import attention_output_at, layer_at


def scaled_matrix(model: Any) -> None:
    """Make one attention output projection 25% too large, as a wrong scale would."""
    attention_output_at(model, 0.6).mul_(1.25)


def swapped_heads(model: Any) -> None:
    """Exchange the first two heads in one layer's attention output projection."""
    weight = attention_output_at(model, 0.3)
    width = weight.shape[1] // model.config.get_text_config().num_attention_heads
    weight[:, : 2 * width] = weight[:, : 2 * width].roll(width, 1)


def transposed_tile(model: Any) -> None:
    """Transpose the first 32 by 32 tile of the middle layer's attention output projection."""
    tile = attention_output_at(model, 0.5)[:32, :32]
    tile.copy_(tile.T.clone())


def lost_channels(model: Any) -> None:
    """Zero the last 16 outputs of one layer's last matrix, as a kernel that skips them would."""
    anatomy.matrix(anatomy.linears(layer_at(model, 0.7))[-1])[-16:] = 0


def shifted_norm(model: Any) -> None:
    """Rotate the weights of one layer's first norm by one channel."""
    parameters = layer_at(model, 0.4).named_parameters()
    weight = next(parameter for name, parameter in parameters if "norm" in name or "ln_" in name)
    weight.data.copy_(weight.data.roll(1))


def int4_matrix(model: Any) -> None:
    """Round the first layer's attention output projection to INT4, as if it was not excluded."""
    weight = attention_output_at(model, 0.0)
    weight.copy_(rounded(weight, "int4"))


def fp8_embeddings(model: Any) -> None:
    """Round the input embedding table to FP8."""
    table = model.get_input_embeddings().weight.data
    table.copy_(rounded(table, "fp8"))


def _activation_fault(change: Callable[[Any], Any]) -> Callable[[Any], None]:
    """Return a fault that passes each attention output projection's input through `change`."""

    def plant(model: Any) -> None:
        """Hook every attention output projection of the model's decoder to alter its input."""
        for layer in anatomy.decoder_layers(model):
            for linear in anatomy.attention_outputs(layer):
                linear.register_forward_pre_hook(lambda _, args: change(args[0]))

    return plant


def _clipped(values: Any) -> Any:
    """Return the values clamped to 80% of each token's largest magnitude."""
    limit = 0.8 * values.abs().amax(-1, keepdim=True)
    return values.clamp(-limit, limit)


# Both roundings have a scale for each token.
fp8_activations = _activation_fault(lambda values: rounded(values[..., None, :], "fp8")[..., 0, :])
int8_activations = _activation_fault(lambda values: rounded(values, "int8"))
clipped_activations = _activation_fault(_clipped)


def _stacked_experts(model: Any) -> list[Any]:
    """Return the middle layer's stacked expert weights, or raise Unsupported if it has none."""
    stacked = [weight.data for weight in layer_at(model, 0.5).parameters() if weight.ndim == 3]
    if not stacked:
        raise Unsupported("this fault needs a mixture of experts, with stacked weights")
    return stacked


def lost_expert(model: Any) -> None:
    """Zero the down projection of the middle layer's first expert."""
    _stacked_experts(model)[-1][0] = 0


def swapped_experts(model: Any) -> None:
    """Exchange the weights of the middle layer's first two experts."""
    for weights in _stacked_experts(model):
        weights[:2] = weights[:2].flip(0)


def fewer_experts(model: Any) -> None:
    """Make every router send each token to one expert too few."""
    routers = [module for module in model.modules() if vars(module).get("top_k", 0) > 1]
    if not routers:
        raise Unsupported("this fault needs a mixture that sends a token to several experts")
    for router in routers:
        router.top_k -= 1
