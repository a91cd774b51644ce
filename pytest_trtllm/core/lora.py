"""What a LoRA adapter's config says about its ranks, scales and target modules."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from . import input_limits
from .errors import ConfigError
from .frozen import FrozenMap
from .validation import Checked, Count, section

HF_CONFIG = "adapter_config.json"
HF_WEIGHTS = "adapter_model.safetensors"
NEMO_CONFIG = "model_config.yaml"
NEMO_WEIGHTS = "model_weights.ckpt"
NEMO_MODULE = "self_attention.adapter_layer.lora_kqv_adapter"
# TensorRT-LLM's name for each Hugging Face module. Its "gate" really is Hugging Face's up_proj.
TRTLLM_UNFUSED_MODULES = {
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "o_proj": "attn_dense",
    "gate_proj": "mlp_h_to_4h",
    "up_proj": "mlp_gate",
    "down_proj": "mlp_4h_to_h",
}
TRTLLM_MODULES = {**TRTLLM_UNFUSED_MODULES, "qkv_proj": "attn_qkv", "gate_up_proj": "mlp_gate_up"}
# With any of these, the change is more than two matrices beside a linear layer.
_EXTRAS = (
    "alora_invocation_tokens", "layer_replication", "lora_bias", "modules_to_save",
    "trainable_token_indices", "use_dora",
)  # fmt: skip
# These ways to start training also change the base model's weights.
_BASE_CHANGING_INITS = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")


@dataclass(frozen=True, kw_only=True)
class LoraSettings(Checked):
    """The settings of a LoRA adapter, from PEFT's config or NeMo's.

    `targets` are the last parts of the names of what it changes, and are empty where the config
    gives a pattern. `parameters` are those of PEFT's `target_parameters`, such as stacked experts
    have. `rank_pattern` and `alpha_pattern` override the rank and alpha for modules that match a
    regular expression. `extras` names the settings in use that go beyond plain LoRA.
    """

    rank: Count
    alpha: float
    rslora: bool = False
    targets: Sequence[str] = ()
    parameters: Sequence[str] = ()
    rank_pattern: Mapping[str, Count] = field(default_factory=FrozenMap)
    alpha_pattern: Mapping[str, float] = field(default_factory=FrozenMap)
    extras: Sequence[str] = ()

    @classmethod
    def from_hf(cls, config: Any) -> LoraSettings:
        """Return the settings in a parsed adapter_config.json, or raise ConfigError if it is
        invalid.
        """
        if not isinstance(config, Mapping) or config.get("peft_type", "LORA") != "LORA":
            raise ConfigError("it is not the config of a LoRA adapter; give one of peft_type LORA")
        parameters = _last_parts(config.get("target_parameters")) - {"weight"}
        modules = _last_parts(config.get("target_modules"))
        extras = [key for key in _EXTRAS if config.get(key)]
        if config.get("bias", "none") != "none":
            extras.append("bias")
        if str(config.get("init_lora_weights")).lower().startswith(_BASE_CHANGING_INITS):
            extras.append(f"init_lora_weights={config['init_lora_weights']}")
        return cls(
            rank=config.get("r"),  # type: ignore[arg-type]
            alpha=config.get("lora_alpha"),  # type: ignore[arg-type]
            rslora=config.get("use_rslora") or False,
            targets=tuple(sorted(modules | parameters)),
            parameters=tuple(sorted(parameters)),
            rank_pattern=_validated_patterns(config, "rank_pattern"),
            alpha_pattern=_validated_patterns(config, "alpha_pattern"),
            extras=tuple(extras),
        )

    @classmethod
    def from_nemo(cls, config: Any) -> LoraSettings:
        """Return the settings in a parsed NeMo model_config.yaml. Alpha defaults to the rank."""
        if not isinstance(config, Mapping):
            raise ConfigError(f"{NEMO_CONFIG} holds no mapping; export the adapter again")
        tuning = section(section(config, "peft"), "lora_tuning") or section(config, "lora")
        rank: Any = tuning.get("adapter_dim") or tuning.get("rank")
        return cls(rank=rank, alpha=tuning.get("alpha") or rank)

    @property
    def max_rank(self) -> int:
        """Return the largest rank that the config gives to any module."""
        return max((self.rank, *self.rank_pattern.values()))

    def rank_of(self, module: str) -> int:
        """Return the LoRA rank of the named module: from `rank_pattern`, or else the default."""
        return _value_for(self.rank_pattern, module, self.rank)

    def alpha_of(self, module: str) -> float:
        """Return the LoRA alpha of the named module: from `alpha_pattern`, or else the default."""
        return _value_for(self.alpha_pattern, module, self.alpha)


def last_part(module: str) -> str:
    """Return what follows the last dot of a module's name, such as "q_proj"."""
    return module.rpartition(".")[2]


def is_stacked_experts(module: str) -> bool:
    """Return whether an adapter's name for a module is that of all of a layer's experts.

    PEFT wraps the module once for each parameter, so the inner ones end in `base_layer`.
    """
    return bool(re.search(r"\.experts(\.base_layer)*$", module))


def _last_parts(names: Any) -> set[str]:
    """Return the last dotted part of each name in a list, or nothing if `names` is not a list."""
    return {last_part(str(name)) for name in names} if isinstance(names, list) else set()


def _validated_patterns(config: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    """Return the config's mapping under `key`. Raise ConfigError if a key of it is a bad regex."""
    patterns = section(config, key)
    for pattern in patterns:
        try:
            with input_limits.pattern_time_limit(key):
                _value_for({pattern: 0}, "", 0)
        except re.error as error:
            raise ConfigError(f"{key} has the bad pattern {pattern!r} ({error}); fix it") from None
    return patterns


def _value_for(patterns: Mapping[str, Any], module: str, default: Any) -> Any:
    """Return the value of the first pattern that matches the module's name, or else `default`.

    As in PEFT, a pattern must match the whole name, or its end from a dot on.
    """
    matches = (patterns[key] for key in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
    return next(matches, default)
