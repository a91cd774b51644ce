"""Simulating the quantisation of a model's activations and KV cache, as an engine would do it."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import torch
import transformers

from ...core.deployment import Deployment
from ...core.errors import Unsupported
from ...core.quantization import ACTIVATIONS, FP8, KV_CACHE, Scheme
from . import layouts, numbers
from .at_load import quantised_weights
from .checkpoint import Checkpoint, shared_name

_EXPERT = re.compile(r".+\.\d+\.[^.]+\.experts\.\d+\.(?P<projection>\w+)")
# The start of a module's name, up to its layer number.
_LAYER = re.compile(r".+?\.\d+(?=\.)")
# Modules that an export may have, and the model that generates text does not.
_UNUSED = re.compile(r"vis(ual|ion)|audio|multi_modal|mtp")


@dataclass(frozen=True)
class Quantizer:
    """A function that quantises activations to `scheme`, and dequantises them again.

    `scale` is the static scale, or None for dynamic ones, and `label` names it in messages. The
    input is multiplied by `pre_quant_scale` first and divided by it afterwards, because the
    dequantised weights already include it.
    """

    label: str
    scheme: Scheme
    scale: Any = None
    zero: Any = 0
    pre_quant_scale: Any = 1
    _constants: dict[Any, Sequence[Any]] = field(default_factory=dict, init=False, compare=False)

    def __call__(self, x: Any) -> Any:
        scale, zero, smoothing = self._constants_on(x.device)
        if not torch.is_tensor(smoothing):
            return numbers.rounded(x, self.scheme, scale, zero)
        rounded = numbers.rounded(x.float() * smoothing, self.scheme, scale, zero)
        return (rounded / smoothing).to(x.dtype)

    def _constants_on(self, device: Any) -> Sequence[Any]:
        """Return the scale, the zero point and the `pre_quant_scale`, on this device.

        They are copied there only once, as each copy waits for the GPU.
        """
        if device not in self._constants:
            self._constants[device] = [
                value.to(device) if torch.is_tensor(value) else value
                for value in (self.scale, self.zero, self.pre_quant_scale)
            ]
        return self._constants[device]


# This takes a quantizer and an input, and returns what the module gets in the input's place.
InputHook = Callable[[Quantizer, Any], Any]


def simulate(model: Any, deployment: Deployment, without: Collection[str] = ()) -> ExitStack:
    """Quantise activations and KV cache as the deployment does, until the returned stack closes.

    Those of ACTIVATIONS and KV_CACHE that are in `without` stay in the model's dtype.
    """
    hooks = ExitStack()
    if ACTIVATIONS in deployment.run_time_roundings and ACTIVATIONS not in without:
        hooks.enter_context(round_inputs(model, quantised_weights(deployment)))
    if deployment.cache and KV_CACHE not in without:
        # The scale is 1, as in TensorRT-LLM. Within a float's range, the scale hardly matters.
        quantizer = Quantizer("", deployment.cache, torch.tensor(1.0))
        hooks.enter_context(on_cache_update(model, lambda _, __, x: quantizer(x)))
    return hooks


def input_quantizers(export: Checkpoint) -> dict[str, Quantizer]:
    """Return a quantizer for each module whose inputs the export quantises, by its shared name."""
    quantizers = {}
    for name, entry in export.entries.items():
        recipe = export.recipe(entry)
        if recipe and recipe.inputs:
            parts = {} if export.quantization.own_rounding else export.parts(entry)
            scale = layouts.static_scale(parts, "input", "input_scale")
            scale_name = entry.parts.get("input_global_scale", entry.parts.get("input_scale"))
            quantizers[name.removesuffix(".weight")] = Quantizer(
                scale_name or entry.label,
                recipe.inputs,
                scale if recipe.inputs.static else None,
                parts.get("input_zero_point", 0),
                parts.get("pre_quant_scale", 1),
            )
    return quantizers


def round_inputs(model: Any, export: Checkpoint, hook: InputHook = Quantizer.__call__) -> ExitStack:
    """Quantise each module input that the export quantises, until the returned stack closes.

    If `hook` is given, it is called with the quantizer and the input instead, and returns the input
    to use. Raise Unsupported if the model has no module for one of them.
    """
    modules = {shared_name(name): module for name, module in model.named_modules()}
    hooks = ExitStack()

    def hook_input(module: Any, quantizer: Quantizer) -> None:
        """Pass the module's first argument through the hook."""
        hooks.enter_context(
            module.register_forward_pre_hook(lambda _, args: (hook(quantizer, args[0]), *args[1:]))
        )

    def hook_down_input(experts: Any, quantizer: Quantizer) -> None:
        """Pass the input of stacked experts' down projections through the hook."""
        gate = experts._apply_gate
        hooks.enter_context(
            patch.object(experts, "_apply_gate", lambda x: hook(quantizer, gate(x)))
        )

    # The quantizers of stacked experts, by layer and by whether they are for the down projection.
    stacked = defaultdict[tuple[str, bool], list[Quantizer]](list)
    for name, quantizer in input_quantizers(export).items():
        layer_match = _LAYER.match(name)
        layer = layer_match[0] if layer_match else ""
        if name in modules:
            hook_input(modules[name], quantizer)
        elif layer in modules and (expert := _EXPERT.fullmatch(name)):
            stacked[layer, expert["projection"] == "down_proj"].append(quantizer)
        elif layer in modules and not _UNUSED.search(name):
            raise _no_module_error(quantizer)
    for (layer, is_down), quantizers in stacked.items():
        shared = _shared_quantizer(quantizers)
        experts = next((m for m in modules[layer].modules() if hasattr(m, "_apply_gate")), None)
        if experts is None:
            raise _no_module_error(shared)
        if is_down:
            hook_down_input(experts, shared)
        else:
            hook_input(experts, shared)
    return hooks


def _shared_quantizer(quantizers: Sequence[Quantizer]) -> Quantizer:
    """Return one quantizer for all of a layer's experts, with the largest of their static scales.

    Fused kernels do the same. It is dynamic if any expert's is, or has a `pre_quant_scale`.
    """
    if all(q.scale is not None and not torch.is_tensor(q.pre_quant_scale) for q in quantizers):
        largest = max(quantizers, key=lambda quantizer: quantizer.scale)
        return Quantizer(largest.label, largest.scheme, largest.scale)
    return Quantizer(quantizers[0].label, quantizers[0].scheme)


def _no_module_error(quantizer: Quantizer) -> Unsupported:
    """Return the error for a quantised input that has no module in the loaded model."""
    return Unsupported(
        f"transformers {transformers.__version__} has no module for {quantizer.label}, so its "
        "activations cannot be simulated; upgrade it, or make a baseline with --trtllm-accept"
    )


def _patch_during_forward(model: Any, patcher: Any) -> ExitStack:
    """Keep a global `mock.patch` active only during this model's forward passes.

    Other models in the process are thus unaffected. It lasts until the returned stack closes.
    """
    # Passes that share offloaded layers overlap, so they are counted.
    running_passes = 0

    def begin_pass(*_: Any) -> None:
        """Count a forward pass, and start the patch if no other is running."""
        nonlocal running_passes
        if not running_passes:
            patcher.start()
        running_passes += 1

    def end_pass(*_: Any) -> None:
        """Count a forward pass as ended, and stop the patch if it was the last."""
        nonlocal running_passes
        running_passes -= 1
        if not running_passes:
            patcher.stop()

    hooks = ExitStack()
    hooks.enter_context(model.register_forward_pre_hook(begin_pass))
    hooks.enter_context(model.register_forward_hook(end_pass, always_call=True))
    return hooks


def on_cache_update(model: Any, hook: Callable[[int, str, Any], Any]) -> ExitStack:
    """Pass new KV cache entries through `hook`, until the returned stack closes.

    `hook` takes the layer's index, "k" or "v", and the tensor, and returns the tensor to store.
    """
    update = transformers.DynamicCache.update

    def hooked_update(
        cache: Any, keys: Any, values: Any, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        """Update the cache with what the hook makes of the keys and values."""
        keys, values = hook(layer_idx, "k", keys), hook(layer_idx, "v", values)
        return update(cache, keys, values, layer_idx, *args, **kwargs)

    patcher = patch.object(transformers.DynamicCache, "update", hooked_update)
    return _patch_during_forward(model, patcher)


def round_queries(model: Any) -> ExitStack:
    """Round the attention's queries to FP8, until the returned stack closes.

    With a quantised KV cache, some kernels run the attention itself in FP8.
    """
    quantizer = Quantizer("", FP8, torch.tensor(1.0))
    attention = torch.nn.functional.scaled_dot_product_attention

    def fp8_attention(query: Any, *args: Any, **kwargs: Any) -> Any:
        """Call torch's fused attention with the queries rounded to FP8."""
        return attention(quantizer(query), *args, **kwargs)

    patcher = patch.object(torch.nn.functional, "scaled_dot_product_attention", fp8_attention)
    return _patch_during_forward(model, patcher)
