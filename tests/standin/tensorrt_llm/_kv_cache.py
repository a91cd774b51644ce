"""The KV cache as the worker sets it up, which `LLM.args` does not show."""

import os
from collections import OrderedDict

from ._release import RELEASE


class KvCache:
    """Tracks which prefixes are cached. It holds no keys or values."""

    def __init__(self, args, model_config, max_seq_len):
        config = args.kv_cache_config
        attention = getattr(args, "attn_backend", None)
        self.reuses = config.enable_block_reuse and attention != "FLASHINFER"
        if os.environ.get("FORCE_DETERMINISTIC") == "1":
            self.reuses = False
        self.block = getattr(config, "tokens_per_block", 32)
        # The stand-in's GPU is a Hopper, where latent attention of this size runs on FlashMLA.
        if getattr(model_config, "kv_lora_rank", None) == 512:
            self.block = 128 if config.dtype == "nvfp4" else 64
        choice = getattr(config, "use_kv_cache_manager_v2", False)
        # Each model makes its own choice for "auto". Ours take V2 from 1.4, where it can run.
        automatic = RELEASE >= "1.4" and (args.max_beam_width or 1) == 1
        self.is_v2 = automatic if choice == "auto" else choice
        policy = args.scheduler_config.capacity_scheduler_policy
        self.pauses = self.is_v2 or policy == "MAX_UTILIZATION"
        self.gpu_tokens = config.max_tokens or 1 << 20
        # A byte stands for a token.
        self.host_tokens = config.host_cache_size or 0
        if self.is_v2:
            # V2 keeps room for its warm-up, whatever max_tokens says, and adds a host tier.
            self.gpu_tokens = max(self.gpu_tokens, max_seq_len)
            if config.host_cache_size is None:
                self.host_tokens = self.gpu_tokens
        self._blocks = OrderedDict()

    def look_up(self, ids, salt):
        """Return how many leading blocks of the prompt are cached."""
        if not self.reuses:
            return 0
        keys = self._keys(ids, salt)
        return next((at for at, key in enumerate(keys) if key not in self._blocks), len(keys))

    def store(self, ids, salt):
        """Add the prompt's blocks, and evict the least recently used ones that no longer fit."""
        for key in reversed(self._keys(ids, salt)):
            self._blocks[key] = None
            self._blocks.move_to_end(key)
        while len(self._blocks) * self.block > self.gpu_tokens + self.host_tokens:
            self._blocks.popitem(last=False)

    def _keys(self, ids, salt):
        return [(salt, *ids[:end]) for end in range(self.block, len(ids), self.block)]
