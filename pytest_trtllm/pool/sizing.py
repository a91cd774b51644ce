"""Choosing the batch and token limits that the user left unset, by trtllm-bench's rule.

The KV cache gets the memory that the weights leave. The batch is as many average requests as fit in
it.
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
# The share of the free memory that the KV cache gets.
_CACHE_SHARE = 0.95
_LEAST_BATCH, _MOST_BATCH = 64, 4096
_LEAST_TOKENS, _MOST_TOKENS = 2048, 32768
# Room for requests that the oracle never saw.
_LEAST_WINDOW = 8192
# The bytes that one value takes in each format. Any other format counts as two.
_WIDTHS = {"float32": 4.0, "fp8": 1.0, "fp8_block_scales": 1.0, "nvfp4": 0.5}


def with_fitted_limits(deployment: Deployment) -> Deployment:
    """Return the deployment with its unset batch, token and sequence limits fitted to its GPUs.

    It is unchanged if its backend has no such limits, it is built already, or its requests' lengths
    are unknown. Raise Unavailable if the weights do not fit in its GPUs.
    """
    spec, shape, lengths = deployment.spec, deployment.shape, deployment.lengths
    if not Capabilities.of(spec).has_token_budget or not deployment.gpus or lengths is None:
        return deployment
    if deployment.engine or (spec.max_batch_size and spec.max_num_tokens):
        return deployment
    dtype = shape.dtype if spec.dtype == "auto" else spec.dtype
    memory_gib = min(gpu.memory for gpu in deployment.gpus) * spec.world_size
    weights_gib = _weight_bytes(deployment, dtype) / GIB
    if weights_gib >= memory_gib:
        raise Unavailable(
            f"{spec.name}'s weights take about {weights_gib:.1f} GiB, and tp={spec.tp} x "
            f"pp={spec.pp} GPUs have {memory_gib:.1f} GiB; raise tp or pp"
        )
    cache_dtype = dtype if spec.kv_cache_dtype in (None, "auto") else spec.kv_cache_dtype
    batch, tokens = bench_limits(
        free_gib=memory_gib - weights_gib,
        token_bytes=cache_bytes_per_token(shape, spec.tp, cache_dtype),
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
    sized_spec = replace(spec, max_batch_size=batch, max_num_tokens=spec.max_num_tokens or tokens)
    return replace(deployment, spec=sized_spec)


def cache_bytes_per_token(shape: ModelShape, tp: int, dtype: str | None) -> float:
    """Return the bytes of KV cache that one token takes, summed over all ranks.

    With more ranks than KV heads, each rank has a copy of one head.
    """
    return 2 * shape.layers * max(tp, shape.kv_heads) * shape.head_dim * _width(dtype)


def bench_limits(
    *, free_gib: float, token_bytes: float, mean_input: float, mean_output: float, pp: int = 1
) -> tuple[int, int]:
    """Return the `max_batch_size` and `max_num_tokens` that trtllm-bench would choose.

    `free_gib` is the memory that the weights leave on all GPUs, and `token_bytes` is the KV cache
    for one token. The mean lengths are in tokens.
    """
    requests = free_gib * GIB * _CACHE_SHARE / (token_bytes * (mean_input + mean_output))
    batch = min(requests, _MOST_BATCH) / pp
    tokens = min(batch * (1 + mean_input / max(mean_output, 1)), _MOST_TOKENS)
    batch_step = 32 if batch < 256 else 128 if batch < 1024 else 256
    tokens_step = 256 if tokens < 4096 else 512 if tokens < 8192 else 1024
    return (
        max(_LEAST_BATCH, _rounded_up(batch, batch_step)),
        max(_LEAST_TOKENS, _rounded_up(tokens, tokens_step)),
    )


def _rounded_up(value: float, step: int) -> int:
    """Return `value` rounded up to a multiple of `step`."""
    return step * math.ceil(value / step)


def _width(name: str | None) -> float:
    """Return the bytes that one value takes in the named dtype or quantisation, by default 2."""
    return _WIDTHS.get(name or "", 2.0)


def _weight_bytes(deployment: Deployment, dtype: str | None) -> float:
    """Return an estimate of the bytes that the weights take once the engine has loaded them.

    That is their size on disk, scaled where the engine casts to `dtype` or quantises as it loads.
    """
    size = sum(file.stat().st_size for file in weight_files(Path(deployment.weights_dir)))
    if isinstance(deployment.weights, EngineConfig) or deployment.weights.quantization:
        return size
    # Random weights are saved in bfloat16, whatever their config says.
    stored = "bfloat16" if deployment.spec.no_weights else deployment.shape.dtype
    return size * _width(deployment.spec.quantization or dtype) / _width(stored)
