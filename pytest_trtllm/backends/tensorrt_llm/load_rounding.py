"""How TensorRT-LLM's engine flow rounds the weights that it quantises without calibration.

This follows `postprocess_weight_only` in its quantization/functional.py, and `symmetric_quantize`
in its cutlass_preprocessors.cpp. Its other recipes calibrate on data, which we cannot repeat.
"""

from __future__ import annotations

from ...core.deployment import Deployment
from ...core.load_rounding import LoadRounding, quantises_at_load
from ...core.quantization import Scheme
from .precision import quant_algo_name

_BITS = {"W8A16": 8, "W4A16": 4}
# The families that are converted by the common weight loader, and not by code of their own.
_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
# A matrix is padded to a multiple of this for each rank, which moves the borders of its shards.
_PADDING = 64


def weight_only_rounding(deployment: Deployment) -> LoadRounding | None:
    """Return how building the engine rounds its weights, or None if we cannot know."""
    spec, shape = deployment.spec, deployment.shape
    bits = _BITS.get(quant_algo_name(spec.quantization))
    if not bits or spec.flow != "engine" or shape.model_type not in _FAMILIES:
        return None
    # A quantised KV cache makes the build calibrate, and `quant_config` may exclude modules.
    is_plain_build = not deployment.declared_precision.kv_cache_dtype
    if not is_plain_build or "quant_config" in spec.options or not quantises_at_load(deployment):
        return None
    widths = (shape.heads * shape.head_dim, shape.intermediate_size or 0)
    if spec.tp > 1 and any(width % (_PADDING * spec.tp) for width in widths):
        return None
    return LoadRounding(
        weights=Scheme("int", bits, (1, 0)),
        top_code=2.0 ** (bits - 1),
        dtype=deployment.dtype,
        shards=spec.tp,
        ties_away=True,
        scale_dtype=deployment.dtype,
    )
