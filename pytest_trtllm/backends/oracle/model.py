"""The reference model as the oracle runs it: dequantised, and in variants.

These are harmless ways to compute the same thing, whose spread a healthy engine may differ by.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from safetensors import safe_open

from ...core.deployment import Deployment
from ...core.errors import Unsupported
from ..quantized.checkpoint import readable
from ..transformers import anatomy, loading, products
from .offloading import Residence, host_memory
from .spilling import Spill


def load(deployment: Deployment, device: str, memory: float | None = None) -> Residence:
    """An export takes its original's config, so that an engine that follows a wrong one drifts."""
    folder, trusted = deployment.weights_dir, deployment.spec.trust_remote_code
    spill = Spill(host_memory(device, memory) / 2, deployment.scratch_dir or None)
    if deployment.weights.stored.readable:
        model = loading.load_dequantised(deployment, deployment.model_dir, "float32", spill)
    else:
        options = _dequantising(folder, trusted)
        held = "float32" if options else _stored_dtype(folder)
        config = loading.load_config(deployment.model_dir, trusted)
        with spill.of_experts():
            model = loading.load_model(folder, held, trusted, config=config, **options)
        if getattr(model, "is_quantized", False) and not options:
            try:
                model = model.dequantize()
            except NotImplementedError as error:
                raise _no_oracle(folder, str(error)) from error
    for module in model.modules():
        if type(module).__name__ == "NewGELUActivation":
            module.forward = partial(_fused_gelu, module.forward)
    found = Residence(model, device, memory, _constants(model, trusted))
    found.use("float32")
    return found


def _fused_gelu(stepwise: Any, x: Any) -> Any:
    """The same formula in one kernel for eight. In half, a floor needs each of their roundings."""
    return torch.nn.functional.gelu(x, approximate="tanh") if x.element_size() == 4 else stepwise(x)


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
        with readable(folder), safe_open(path, "pt") as file:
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
        "this one as `checkpoint`, or record from an engine that you trust (oracle: engine)"
    )


def eager_attention(model: Any) -> ExitStack:
    changes = ExitStack()
    for config in anatomy.configs(model):
        changes.callback(setattr, config, "_attn_implementation", config._attn_implementation)
    for config in anatomy.configs(model):
        config._attn_implementation = "eager"
    return changes


def on_tensor_cores(model: Any) -> ExitStack:
    """For probes. It is several times as fast, and far finer than a signature's byte."""
    linears = (one for layer in anatomy.layers(model) for one in anatomy.linears(layer))
    return _computing(
        [one for one in linears if type(one) in anatomy.LINEARS], products.in_two_terms
    )


def split_sums(model: Any) -> ExitStack:
    """Sum each layer's output projections in two rounded halves, as tensor parallelism does."""
    ends = {
        part
        for layer in anatomy.layers(model)
        for part in (*anatomy.attention_outputs(layer)[:1], *anatomy.linears(layer)[-1:])
    }
    return _computing([part for part in ends if hasattr(part, "weight")], products.in_two_halves)


def _computing(linears: Sequence[Any], way: Any) -> ExitStack:
    patches = ExitStack()
    for linear in linears:
        patches.enter_context(patch.object(linear, "forward", partial(way, linear)))
    return patches
