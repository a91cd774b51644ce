"""Loading the reference model for the oracle: dequantised, and in no more memory than it needs."""

from __future__ import annotations

import inspect
from pathlib import Path
from typing import Any

from safetensors import safe_open

from ...core.errors import Unsupported
from . import loading
from .upcast import compute_in_float32


def load(folder: str, dtype: str, device: str, trusted: bool) -> Any:
    options = _dequantising(folder, trusted)
    held = _stored_dtype(folder) if dtype == "float32" and not options else dtype
    if device == "cuda":
        options |= {"device_map": "auto", "max_memory": _memory_limits()}
    model = loading.load_model(folder, held, trusted, **options)
    if getattr(model, "is_quantized", False) and "quantization_config" not in options:
        model = _dequantised(model, folder)
    if held != dtype:
        compute_in_float32(model)
    return model


def _stored_dtype(folder: str) -> str:
    """The half type that holds every weight exactly, if there is one. config.json may be wrong."""
    kinds = set()
    for path in Path(folder).glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            kinds |= {file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
    floats = "+".join(sorted(kind for kind in kinds if "F" in kind))
    return {"F16": "float16", "BF16": "bfloat16"}.get(floats, "float32")


def _memory_limits() -> dict[int | str, int]:
    """Leave a fifth of each device for activations and the layer that is in float32."""
    from accelerate.utils import get_max_memory

    return {device: int(0.8 * free) for device, free in get_max_memory().items()}


def _dequantising(folder: str, trusted: bool) -> dict[str, Any]:
    """The options that make transformers dequantise a natively quantised model as it loads."""
    from transformers.quantizers import AutoQuantizationConfig

    stored = getattr(loading.load_config(folder, trusted), "quantization_config", None)
    if (Path(folder) / "hf_quant_config.json").exists():
        raise _no_oracle(folder, "it is a ModelOpt checkpoint")
    if not stored:
        return {}
    config = AutoQuantizationConfig.from_dict(dict(stored))
    if "dequantize" not in inspect.signature(type(config)).parameters:
        return {}
    config.dequantize = True
    return {"quantization_config": config}


def _dequantised(model: Any, folder: str) -> Any:
    try:
        return model.dequantize()
    except NotImplementedError as error:
        raise _no_oracle(folder, str(error)) from error


def _no_oracle(folder: str, reason: str) -> Unsupported:
    return Unsupported(
        f"transformers cannot dequantise {folder} ({reason}). Name the original as `model` and "
        "this one as `checkpoint`, or let a trusted engine be the oracle (oracle: engine)"
    )
