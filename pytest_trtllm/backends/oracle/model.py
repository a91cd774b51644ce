"""Loading the oracle's model, dequantised, and switching it between equivalent computations.

The variants are harmless ways to compute the same thing. A healthy engine may differ from the
reference by as much as they do.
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
from ..quantized.checkpoint import reporting_damage
from ..transformers import anatomy, loading, products
from .offloading import OffloadedModel, host_memory
from .spilling import Spill


def load(deployment: Deployment, device: str, memory: float | None = None) -> OffloadedModel:
    """Load the deployment's weights, dequantised, as a model that is ready to run in float32.

    `memory` is the most GiB to take of the device. An export that is not derived is given its
    original's config, so that an engine that follows a wrong config in the export drifts.
    """
    folder, trust_remote_code = deployment.weights_dir, deployment.spec.trust_remote_code
    spill = Spill(host_memory(device, memory) / 2, deployment.scratch_dir or None)
    if deployment.weights.stored.readable or deployment.rounding:
        model = loading.load_dequantised(deployment, deployment.source_dir, "float32", spill)
    else:
        options = _dequantising_options(folder, trust_remote_code)
        dtype = "float32" if options else _stored_dtype(folder)
        config = loading.load_config(deployment.source_dir, trust_remote_code)
        with spill.hook_stacked_experts():
            model = loading.load_model(
                folder,
                dtype,
                trust_remote_code,
                config=config,
                with_vision=deployment.shape.takes_images,
                **options,
            )
        if getattr(model, "is_quantized", False) and not options:
            try:
                model = model.dequantize()
            except NotImplementedError as error:
                raise _cannot_dequantise(folder, str(error)) from error
    for module in model.modules():
        if type(module).__name__ == "NewGELUActivation":
            module.forward = partial(_fused_gelu, module.forward)
    offloaded = OffloadedModel(model, device, memory, _float32_buffers(model, trust_remote_code))
    offloaded.set_dtype("float32")
    return offloaded


def _fused_gelu(unfused_gelu: Any, x: Any) -> Any:
    """Return the tanh approximation of GELU: from one kernel in float32, else from `unfused_gelu`.

    That takes eight kernels, but a noise floor in half precision needs the rounding of each.
    """
    if x.element_size() == 4:
        return torch.nn.functional.gelu(x, approximate="tanh")
    return unfused_gelu(x)


def _float32_buffers(model: Any, trust_remote_code: bool) -> dict[str, Any]:
    """Recompute in float32, and return by name, the buffers that the model computed in half.

    These are constants that no checkpoint stores, such as an embedding scale.
    """
    stored = model.state_dict().keys()
    names = [
        name
        for name, buffer in model.named_buffers()
        if buffer.element_size() == 2 and name not in stored
    ]
    if not names:
        return {}
    from accelerate import init_empty_weights

    options = {loading.DTYPE_ARGUMENT: torch.float32, "trust_remote_code": trust_remote_code}
    config = copy.deepcopy(model.config)
    with init_empty_weights(include_buffers=False):
        loader = loading.model_class(model.config, anatomy.vision_tower(model) is not None)
        float32_model = loader.from_config(config, **options)
    return {name: float32_model.get_buffer(name) for name in names}


def _stored_dtype(folder: str) -> str:
    """Return the half type that all of the folder's float tensors have, or else "float32".

    It is read from the safetensors files, as config.json may be wrong.
    """
    dtypes = set()
    for path in Path(folder).glob("*.safetensors"):
        with reporting_damage(folder), safe_open(path, "pt") as file:
            dtypes |= {file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
    float_dtypes = {dtype for dtype in dtypes if "F" in dtype}
    if float_dtypes == {"F16"}:
        return "float16"
    return "bfloat16" if float_dtypes == {"BF16"} else "float32"


def _dequantising_options(folder: str, trust_remote_code: bool) -> dict[str, Any]:
    """Return the options that make `from_pretrained` dequantise the folder's model as it loads.

    They are empty if it is not quantised, or its format has no such option. A ModelOpt checkpoint,
    which transformers cannot read, raises Unsupported.
    """
    from transformers.quantizers import AutoQuantizationConfig

    stored = getattr(loading.load_config(folder, trust_remote_code), "quantization_config", None)
    if (Path(folder) / "hf_quant_config.json").exists():
        reason = "it is a ModelOpt checkpoint in a format that we do not read"
        raise _cannot_dequantise(folder, reason)
    if not stored:
        return {}
    config = AutoQuantizationConfig.from_dict(dict(stored))
    if "dequantize" not in inspect.signature(type(config)).parameters:
        return {}
    config.dequantize = True
    return {"quantization_config": config}


def _cannot_dequantise(folder: str, reason: str) -> Unsupported:
    """Return the error for a checkpoint that the oracle cannot dequantise, with what to do."""
    return Unsupported(
        f"transformers cannot dequantise {folder} ({reason}). Name the original as `model` and "
        "this one as `checkpoint`, or record from an engine that you trust (oracle: engine)"
    )


def eager_attention(model: Any) -> ExitStack:
    """Switch the model to transformers' eager attention, until the returned stack closes."""
    patches = ExitStack()
    # All are read before any is set, as setting one also sets its sub-configs.
    for config in anatomy.configs(model):
        patches.callback(setattr, config, "_attn_implementation", config._attn_implementation)
    for config in anatomy.configs(model):
        config._attn_implementation = "eager"
    return patches


def on_tensor_cores(model: Any) -> ExitStack:
    """Run the layers' matrix products as two TF32 products each, until the returned stack closes.

    It is for probes: several times as fast as float32, and far finer than the one byte that each
    value of a signature is stored in.
    """
    linears = [
        linear
        for layer in anatomy.layers(model)
        for linear in anatomy.linears(layer)
        if type(linear) in anatomy.LINEARS
    ]
    return _patch_forward(linears, products.in_two_tf32_terms)


def split_sums(model: Any) -> ExitStack:
    """Sum each layer's output projections in two rounded halves, until the returned stack closes.

    That is how tensor parallelism over two ranks rounds them.
    """
    projections = {
        projection
        for layer in anatomy.layers(model)
        for projection in (*anatomy.attention_outputs(layer)[:1], *anatomy.linears(layer)[-1:])
    }
    linears = [projection for projection in projections if hasattr(projection, "weight")]
    return _patch_forward(linears, products.in_two_halves)


def _patch_forward(linears: Sequence[Any], forward: Any) -> ExitStack:
    """Make each linear layer compute `forward(layer, inputs)`, until the returned stack closes."""
    patches = ExitStack()
    for linear in linears:
        patches.enter_context(patch.object(linear, "forward", partial(forward, linear)))
    return patches
