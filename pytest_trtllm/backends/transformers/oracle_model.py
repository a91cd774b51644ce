"""The reference model as the oracle runs it: dequantised, and in variants.

These are harmless ways to compute the same thing, whose spread a healthy engine may differ by.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from safetensors import safe_open

from ...core.deployment import Deployment
from ...core.errors import Unsupported
from . import anatomy, loading
from .residence import Residence


def load(deployment: Deployment, device: str, memory: float | None = None) -> Residence:
    """An export takes its original's config, so that an engine that follows a wrong one drifts."""
    folder, trusted = deployment.weights_dir, deployment.spec.trust_remote_code
    if deployment.weights.stored.recipes:
        model = loading.load_dequantised(deployment, deployment.model_dir, "float32")
    else:
        options = _dequantising(folder, trusted)
        held = "float32" if options else _stored_dtype(folder)
        config = loading.load_config(deployment.model_dir, trusted)
        model = loading.load_model(folder, held, trusted, config=config, **options)
        if getattr(model, "is_quantized", False) and not options:
            try:
                model = model.dequantize()
            except NotImplementedError as error:
                raise _no_oracle(folder, str(error)) from error
    found = Residence(model, device, memory, _constants(model, trusted))
    found.use("float32")
    return found


def _constants(model: Any, trusted: bool) -> dict[str, Any]:
    """In float32, the buffers that were worked out in half, such as an embedding scale."""
    stored = model.state_dict().keys()
    names = [n for n, b in model.named_buffers() if b.element_size() == 2 and n not in stored]
    if not names:
        return {}
    from accelerate import init_empty_weights

    options = {loading.DTYPE_ARGUMENT: torch.float32, "trust_remote_code": trusted}
    with init_empty_weights(include_buffers=False):
        wide = loading.model_class(model.config).from_config(copy.deepcopy(model.config), **options)
    return {name: wide.get_buffer(name) for name in names}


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


def on_tensor_cores(model: Any) -> ExitStack:
    """For probes: each product as two in TF32, which hold 21 bits of float32's 24 between them.

    That is several times as fast, and far finer than a signature's byte.
    """
    patches = ExitStack()
    for linear in (one for layer in anatomy.layers(model) for one in anatomy.linears(layer)):
        if type(linear) is torch.nn.Linear:
            patches.enter_context(patch.object(linear, "forward", partial(_in_two_terms, linear)))
    return patches


def _in_two_terms(linear: Any, x: Any) -> Any:
    high = (x.view(torch.int32) & -0x2000).view(torch.float32)
    torch.set_float32_matmul_precision("high")
    try:
        found = torch.nn.functional.linear(high, linear.weight, linear.bias)
        found.view(-1, found.shape[-1]).addmm_((x - high).flatten(0, -2), linear.weight.T)
    finally:
        torch.set_float32_matmul_precision("highest")
    return found


def split_sums(model: Any) -> ExitStack:
    """Sum each layer's output projections in two rounded halves, as tensor parallelism does."""
    hooks = ExitStack()
    for layer in anatomy.layers(model):
        for part in {*anatomy.attention_outputs(layer)[:1], *anatomy.linears(layer)[-1:]}:
            if hasattr(part, "weight"):
                hooks.enter_context(part.register_forward_hook(_in_two_halves))
    return hooks


def _in_two_halves(linear: Any, args: tuple[Any, ...], output: Any) -> Any:
    halves = zip(args[0].chunk(2, -1), anatomy.matrix(linear).chunk(2, -1), strict=True)
    sums = [(x.float() @ weight.float().T).to(output.dtype) for x, weight in halves]
    return sum(sums[1:] if linear.bias is None else [*sums[1:], linear.bias], sums[0])
