"""What can be known of the KV cache that TensorRT-LLM's worker builds.

The worker changes its own copy of the arguments, so `LLM.args` only says what was asked for.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...core.deployment import Deployment
from . import release

V2_OPTION = "kv_cache_config.use_kv_cache_manager_v2"
# FlashMLA runs latent attention of this head size on Hopper, and has blocks of its own size.
_FLASH_MLA_HEAD_SIZE, _FLASH_MLA_SM, _FLASH_MLA_BLOCK = 576, 90, 64
_NVFP4_MLA_BLOCK = 128
_DEFAULT_BLOCK = 32


@dataclass(frozen=True)
class KvCache:
    """The properties of a loaded engine's KV cache.

    Attributes:
        may_be_v2: True unless cache manager V2 is off, as each model resolves "auto" itself.
        may_be_larger: Whether the cache may have room for more than the `max_tokens` asked for.
        pauses_requests: Whether the scheduler may preempt running requests when the cache is full.
    """

    tokens_per_block: int
    may_be_v2: bool
    may_be_larger: bool
    pauses_requests: bool


def kv_cache_of(deployment: Deployment, args: Any) -> KvCache:
    """Infer the KV cache's block size and behaviour from `args`, the loaded LLM's arguments."""
    config = args.kv_cache_config
    block = getattr(deployment.engine or config, "tokens_per_block", _DEFAULT_BLOCK)
    if not deployment.engine:
        block = _latent_attention_block(deployment, args) or block
    may_be_v2 = bool(getattr(config, "use_kv_cache_manager_v2", False))
    offloads = config.host_cache_size or getattr(config, "disk_cache_size", None)
    policy = args.scheduler_config.capacity_scheduler_policy
    return KvCache(
        tokens_per_block=block,
        may_be_v2=may_be_v2,
        # V2 adds a host tier as large as the GPU's. It may also exceed max_tokens on the GPU, to
        # fit its warm-up. Under attention data parallelism, each rank has a cache of that size.
        may_be_larger=may_be_v2 or bool(offloads or args.enable_attention_dp),
        # V2 schedules with MAX_UTILIZATION whatever the policy is.
        pauses_requests=may_be_v2 or getattr(policy, "name", policy) == "MAX_UTILIZATION",
    )


def _latent_attention_block(deployment: Deployment, args: Any) -> int | None:
    """Return the KV cache block size that the model's MLA kernel imposes, or None if none does."""
    config = json.loads(Path(deployment.weights_dir, "config.json").read_text(encoding="utf-8-sig"))
    config = config.get("text_config") or config
    if not config.get("kv_lora_rank") or args.attn_backend not in (None, "TRTLLM"):
        return None
    if "nvfp4" in (args.kv_cache_config.dtype, deployment.weights.kv_cache_dtype):
        return _NVFP4_MLA_BLOCK
    head_size = config["kv_lora_rank"] + (config.get("qk_rope_head_dim") or 0)
    on_hopper = any(model.sm == _FLASH_MLA_SM for model in release.gpu_models(deployment.gpus))
    return _FLASH_MLA_BLOCK if on_hopper and head_size == _FLASH_MLA_HEAD_SIZE else None
