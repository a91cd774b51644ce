"""Batch and token limits where the user set none, by trtllm-bench's rule.

The KV cache gets what the weights leave. The batch is as many average requests as fit in it.
"""

from __future__ import annotations

import math
from dataclasses import replace
from pathlib import Path

from ..core.capabilities import Capabilities
from ..core.deployment import Deployment, EngineConfig, ModelShape
from ..core.errors import Unavailable
from ..store.checkpoint_files import weight_files

GIB = 1 << 30
_CACHE_SHARE = 0.95
_LEAST_BATCH = 64
# Room for requests that the oracle never saw.
_LEAST_WINDOW = 8192
# Bytes a value. Any other format counts as two.
_WIDTHS = {"float32": 4.0, "fp8": 1.0, "fp8_block_scales": 1.0, "nvfp4": 0.5}


def sized(deployment: Deployment) -> Deployment:
    spec, shape, lengths = deployment.spec, deployment.shape, deployment.lengths
    if not Capabilities.of(spec).has_token_budget or not deployment.gpus or lengths is None:
        return deployment
    if deployment.engine or (spec.max_batch_size and spec.max_num_tokens):
        return deployment
    dtype = shape.dtype if spec.dtype == "auto" else spec.dtype
    memory = min(gpu.memory for gpu in deployment.gpus) * spec.world_size
    weights = _weight_bytes(deployment, dtype) / GIB
    if weights >= memory:
        raise Unavailable(
            f"{spec.name}'s weights take about {weights:.1f} GiB, and tp={spec.tp} x pp={spec.pp} "
            f"GPUs have {memory:.1f} GiB; raise tp or pp"
        )
    cache = dtype if spec.kv_cache_dtype in (None, "auto") else spec.kv_cache_dtype
    batch, tokens = bench_limits(
        free_gib=memory - weights,
        token_bytes=cache_bytes_per_token(shape, spec.tp, cache),
        mean_input=lengths.mean_input,
        mean_output=lengths.mean_output,
        pp=spec.pp,
    )
    # The C++ sampler has buffers of batch x beams x max_seq_len, whatever is sent.
    batch = min(batch, max(lengths.requests, _LEAST_BATCH))
    window = max(_LEAST_WINDOW, 2 * lengths.longest_sequence)
    if not spec.max_seq_len and window < (shape.max_positions or 0):
        spec = replace(spec, max_seq_len=window)
    if spec.max_num_tokens:
        # A decoding step takes one token for each beam of each request.
        batch = max(1, min(batch, spec.max_num_tokens // spec.max_beam_width))
    batch = spec.max_batch_size or batch
    tokens = max(tokens, batch * spec.max_beam_width)
    if shape.encoder_decoder or not spec.options.get("enable_chunked_prefill"):
        # Re-anchoring submits a prompt together with most of its output.
        tokens = max(tokens, lengths.longest_sequence + batch)
    limits = replace(spec, max_batch_size=batch, max_num_tokens=spec.max_num_tokens or tokens)
    return replace(deployment, spec=limits)


def cache_bytes_per_token(shape: ModelShape, tp: int, dtype: str | None) -> float:
    """Over all ranks. With more ranks than KV heads, each rank has a copy of one."""
    return 2 * shape.layers * max(tp, shape.kv_heads) * shape.head_dim * _width(dtype)


def bench_limits(
    *, free_gib: float, token_bytes: float, mean_input: float, mean_output: float, pp: int = 1
) -> tuple[int, int]:
    """`max_batch_size` and `max_num_tokens`. `free_gib` is what the weights leave on all GPUs."""
    requests = free_gib * GIB * _CACHE_SHARE / (token_bytes * (mean_input + mean_output))
    batch = min(requests, 4096) / pp
    tokens = min(batch * (1 + mean_input / max(mean_output, 1)), 32768)
    return (
        max(_LEAST_BATCH, _rounded_up(batch, 32 if batch < 256 else 128 if batch < 1024 else 256)),
        max(2048, _rounded_up(tokens, 256 if tokens < 4096 else 512 if tokens < 8192 else 1024)),
    )


def _rounded_up(value: float, step: int) -> int:
    return step * math.ceil(value / step)


def _width(name: str | None) -> float:
    return _WIDTHS.get(name or "", 2.0)


def _weight_bytes(deployment: Deployment, dtype: str | None) -> float:
    """The size on disk, scaled where the engine casts or quantises as it loads."""
    size = sum(file.stat().st_size for file in weight_files(Path(deployment.weights_dir)))
    if isinstance(deployment.weights, EngineConfig) or deployment.weights.quantization:
        return size
    # Random weights are saved in bfloat16, whatever their config says.
    stored = "bfloat16" if deployment.spec.no_weights else deployment.shape.dtype
    return size * _width(deployment.spec.quantization or dtype) / _width(stored)
