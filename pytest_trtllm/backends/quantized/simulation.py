"""Rounding a model's activations and KV cache, as an engine does that runs its export."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
import transformers

from ...core.deployment import Deployment
from ...core.errors import Unsupported
from ...core.quantization import FP8, Scheme
from . import layouts, numbers
from .checkpoint import Checkpoint, shared_name

_EXPERT = re.compile(r"(.+\.\d+)\.[^.]+\.experts\.\d+\.(\w+)")
# Modules that an export may have, and the model that generates text does not.
_UNUSED = re.compile(r"vis(ual|ion)|audio|multi_modal|mtp")


@dataclass(frozen=True)
class Quantizer:
    """`label` names its static `scale`, if it has one."""

    label: str
    scheme: Scheme
    scale: Any = None
    zero: Any = 0
    pre_quant_scale: Any = 1

    def __call__(self, x: Any) -> Any:
        """The dequantised weights have `pre_quant_scale` in them, so it is taken out again."""
        given = (self.scale, self.zero, self.pre_quant_scale)
        scale, zero, pre = (v.to(x.device) if torch.is_tensor(v) else v for v in given)
        return (numbers.rounded(x.float() * pre, self.scheme, scale, zero) / pre).to(x.dtype)


Use = Callable[[Quantizer, Any], Any]


def simulate(model: Any, deployment: Deployment) -> ExitStack:
    hooks = ExitStack()
    if deployment.weights.stored.recipes:
        export = Checkpoint(deployment.weights_dir, deployment.weights.stored)
        hooks.enter_context(round_inputs(model, export))
    if deployment.cache:
        # With a scale of 1, as TensorRT-LLM has. Within a float's range, the scale hardly matters.
        quantizer = Quantizer("", deployment.cache, torch.tensor(1.0))
        hooks.enter_context(on_cache(model, lambda _, __, x: quantizer(x)))
    return hooks


def input_quantizers(export: Checkpoint) -> dict[str, Quantizer]:
    """By the shared name of their module."""
    found = {}
    for name, entry in export.entries.items():
        if (recipe := export.recipe(entry)) and recipe.inputs:
            parts = {} if export.quantization.own_rounding else export.parts(entry)
            scale = layouts.static_scale(parts, "input", "input_scale")
            stored = entry.parts.get("input_global_scale", entry.parts.get("input_scale"))
            found[name.removesuffix(".weight")] = Quantizer(
                stored or entry.label,
                recipe.inputs,
                scale if recipe.inputs.static else None,
                parts.get("input_zero_point", 0),
                parts.get("pre_quant_scale", 1),
            )
    return found


def round_inputs(model: Any, export: Checkpoint, use: Use = Quantizer.__call__) -> ExitStack:
    """Until the exit, each quantised input goes through `use`."""
    modules = {shared_name(name): module for name, module in model.named_modules()}
    hooks, stacked = ExitStack(), defaultdict[tuple[str, bool], list[Quantizer]](list)

    def before(module: Any, quantizer: Quantizer) -> None:
        hook = module.register_forward_pre_hook(lambda _, a: (use(quantizer, a[0]), *a[1:]))
        hooks.enter_context(hook)

    def between(experts: Any, quantizer: Quantizer) -> None:
        gate = experts._apply_gate
        hooks.enter_context(patch.object(experts, "_apply_gate", lambda x: use(quantizer, gate(x))))

    for name, quantizer in input_quantizers(export).items():
        layer = re.match(r".+?\.\d+(?=\.)|", name)[0]  # type: ignore[index]
        if name in modules:
            before(modules[name], quantizer)
        elif layer in modules and (expert := _EXPERT.fullmatch(name)):
            stacked[layer, expert[2] == "down_proj"].append(quantizer)
        elif not _UNUSED.search(name) and layer in modules:
            raise _unplaced(quantizer)
    for (layer, down), each in stacked.items():
        # Fused kernels take the largest of the experts' scales.
        plain = all(q.scale is not None and not torch.is_tensor(q.pre_quant_scale) for q in each)
        largest = max(each, key=lambda q: q.scale) if plain else each[0]
        shared = Quantizer(largest.label, largest.scheme, largest.scale if plain else None)
        experts = next((m for m in modules[layer].modules() if hasattr(m, "_apply_gate")), None)
        if experts is None:
            raise _unplaced(shared)
        if down:
            between(experts, shared)
        else:
            before(experts, shared)
    return hooks


def _unplaced(quantizer: Quantizer) -> Unsupported:
    return Unsupported(
        f"transformers {transformers.__version__} has no module for {quantizer.label}, so its "
        "activations cannot be simulated; upgrade it, or make a baseline with --trtllm-accept"
    )


def _while_running(model: Any, patched: Any) -> ExitStack:
    """Other models in this process are left as they are."""
    hooks, active = ExitStack(), list[Any]()

    def begin(*_: Any) -> None:
        # Passes that share streamed layers overlap.
        active.append(active or patched.start())

    def end(*_: Any) -> None:
        active.pop()
        if not active:
            patched.stop()

    hooks.enter_context(model.register_forward_pre_hook(begin))
    hooks.enter_context(model.register_forward_hook(end, always_call=True))
    return hooks


def on_cache(model: Any, use: Callable[[int, str, Any], Any]) -> ExitStack:
    """Until the exit, each layer's "k" and "v" go through `use` on their way into the cache."""
    update = transformers.DynamicCache.update

    def lossy(cache: Any, keys: Any, values: Any, layer_idx: int, *rest: Any, **named: Any) -> Any:
        pair = use(layer_idx, "k", keys), use(layer_idx, "v", values)
        return update(cache, *pair, layer_idx, *rest, **named)

    return _while_running(model, patch.object(transformers.DynamicCache, "update", lossy))


def round_queries(model: Any) -> ExitStack:
    """Beside a quantised cache, some kernels run the attention itself in FP8."""
    functions, quantizer = torch.nn.functional, Quantizer("", FP8, torch.tensor(1.0))
    attention = functions.scaled_dot_product_attention

    def lossy(query: Any, *rest: Any, **named: Any) -> Any:
        return attention(quantizer(query), *rest, **named)

    return _while_running(model, patch.object(functions, "scaled_dot_product_attention", lossy))
