"""The reference model as the oracle runs it: dequantised, in little memory, and in variants.

These are harmless ways to compute the same thing, whose spread a healthy engine may differ by.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from ...core.deployment import Deployment
from ...core.errors import Unsupported
from . import anatomy, loading


def load(deployment: Deployment, dtype: str, device: str) -> Any:
    """An export takes its original's config, so that an engine that follows a wrong one drifts."""
    folder, trusted = deployment.weights_dir, deployment.spec.trust_remote_code
    options: dict[str, Any] = {}
    if device == "cuda":
        from accelerate.utils import get_max_memory

        # Leave a fifth of each device for activations and the layer that is in float32.
        limits = {place: int(0.8 * free) for place, free in get_max_memory().items()}
        options |= {"device_map": "auto", "max_memory": limits}
    if deployment.weights.stored.recipes:
        return loading.load_dequantised(deployment, deployment.model_dir, dtype, **options)
    options |= _dequantising(folder, trusted)
    plain = dtype == "float32" and "quantization_config" not in options
    held = _stored_dtype(folder) if plain else dtype
    options["config"] = loading.load_config(deployment.model_dir, trusted)
    model = loading.load_model(folder, held, trusted, **options)
    if getattr(model, "is_quantized", False) and "quantization_config" not in options:
        try:
            model = model.dequantize()
        except NotImplementedError as error:
            raise _no_oracle(folder, str(error)) from error
    if held != dtype:
        _compute_in_float32(model)
    return model


def _compute_in_float32(model: Any) -> None:
    """Layers stay half but while they run, so that memory does not double."""
    layers = anatomy.layers(model)

    def widened(layer: Any, forward: Any, *args: Any, **named: Any) -> Any:
        """With other parameters, so that a gradient may keep them after the layer has run."""
        half = [(m, *pair) for m in layer.modules() for pair in m.named_parameters(recurse=False)]
        for module, name, weight in half:
            setattr(module, name, torch.nn.Parameter(weight.float(), requires_grad=False))
        try:
            return forward(*args, **named)
        finally:
            for module, name, weight in half:
                setattr(module, name, weight)

    for weight in set(model.parameters()) - {w for layer in layers for w in layer.parameters()}:
        weight.data = weight.data.float()
    for layer in layers:
        layer.forward = partial(widened, layer, layer.forward)


def _stored_dtype(folder: str) -> str:
    """The half type that holds every weight exactly, if there is one. config.json may be wrong."""
    kinds = set()
    for path in Path(folder).glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            kinds |= {file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
    floats = "+".join(sorted(kind for kind in kinds if "F" in kind))
    return {"F16": "float16", "BF16": "bfloat16"}.get(floats, "float32")


def _dequantising(folder: str, trusted: bool) -> dict[str, Any]:
    """The options that make transformers dequantise a natively quantised model as it loads."""
    from transformers.quantizers import AutoQuantizationConfig

    stored = getattr(loading.load_config(folder, trusted), "quantization_config", None)
    if (Path(folder) / "hf_quant_config.json").exists():
        raise _no_oracle(folder, "it is a ModelOpt checkpoint in a format that we do not read")
    if not stored:
        return {}
    config = AutoQuantizationConfig.from_dict(dict(stored))
    if "dequantize" not in inspect.signature(type(config)).parameters:
        return {}
    config.dequantize = True
    return {"quantization_config": config}


def _no_oracle(folder: str, reason: str) -> Unsupported:
    return Unsupported(
        f"transformers cannot dequantise {folder} ({reason}). Name the original as `model` and "
        "this one as `checkpoint`, or let a trusted engine be the oracle (oracle: engine)"
    )


@contextmanager
def eager_attention(model: Any) -> Iterator[None]:
    before = [(config, config._attn_implementation) for config in anatomy.configs(model)]
    for config, _ in before:
        config._attn_implementation = "eager"
    try:
        yield
    finally:
        for config, name in before:
            config._attn_implementation = name


def split_sums(model: Any) -> ExitStack:
    """Sum each layer's output projections in two rounded halves, as tensor parallelism does."""
    hooks = ExitStack()
    for layer in anatomy.layers(model):
        for part in {*anatomy.attention_outputs(layer)[:1], *anatomy.linears(layer)[-1:]}:
            if hasattr(part, "weight") and not part.weight.is_meta:
                hooks.enter_context(part.register_forward_hook(_in_two_halves))
    return hooks


def _in_two_halves(linear: Any, args: tuple[Any, ...], output: Any) -> Any:
    halves = zip(args[0].chunk(2, -1), anatomy.matrix(linear).chunk(2, -1), strict=True)
    sums = [(x.float() @ weight.float().T).to(output.dtype) for x, weight in halves]
    return sum(sums[1:] if linear.bias is None else [*sums[1:], linear.bias], sums[0])
