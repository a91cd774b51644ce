from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, InstanceOf, create_model

from .._lora import LoraConfig
from .._release import BASE, ENGINE, KV_CACHE, RELEASE, TORCH, names

_ALGORITHMS = ["W8A16", "W4A16", "W4A16_AWQ", "FP8", "FP8_BLOCK_SCALES", "INT8", "NVFP4"]
QuantAlgo = Enum("QuantAlgo", {name: name for name in _ALGORITHMS}, type=str)
_POLICIES = ["MAX_UTILIZATION", "GUARANTEED_NO_EVICT", "STATIC_BATCH"]
CapacitySchedulerPolicy = Enum("CapacitySchedulerPolicy", {p: p for p in _POLICIES}, type=str)


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


# In 1.0 the nested models drop a key that they do not know.
_Nested = BaseModel if RELEASE == "1.0" else _Strict


def _model(name, base, fields, **typed):
    return create_model(name, __base__=base, **{key: typed.get(key, (Any, None)) for key in fields})


@dataclass
class QuantConfig:
    quant_algo: QuantAlgo | None = None
    kv_cache_quant_algo: QuantAlgo | None = None
    group_size: int = 128


@dataclass(slots=True)
class PluginConfig:
    tokens_per_block: int = 32
    use_paged_context_fmha: bool = True


@dataclass
class BuildConfig:
    max_batch_size: int = 2048
    max_input_len: int = 1024
    max_seq_len: int | None = None
    max_num_tokens: int = 8192
    max_beam_width: int = 1
    gather_context_logits: bool = False
    gather_generation_logits: bool = False
    lora_config: LoraConfig = field(default_factory=LoraConfig)
    plugin_config: PluginConfig = field(default_factory=PluginConfig)


class DecodingBaseConfig(_Nested):
    decoding_type: Literal["MTP", "Eagle", "NGram", "Draft_Target"]
    max_draft_len: int | None = None
    max_matching_ngram_size: int | None = None
    num_nextn_predict_layers: int | None = None
    speculative_model_dir: str | None = None
    use_relaxed_acceptance_for_thinking: bool = False
    if RELEASE < "1.4":
        eagle3_one_model: bool = True

    if RELEASE < "1.3":

        @classmethod
        def from_dict(cls, data):
            if data.get("decoding_type") not in ("MTP", "Eagle", "NGram", "DraftTarget"):
                raise ValueError(f"Invalid decoding type: {data.get('decoding_type')}")
            kind = data.pop("decoding_type")
            return cls(decoding_type=kind.replace("DraftTarget", "Draft_Target"), **data)


class DraftTargetDecodingConfig(DecodingBaseConfig):
    decoding_type: Literal["Draft_Target"] = "Draft_Target"


KvCacheConfig = _model(
    "KvCacheConfig",
    _Nested,
    KV_CACHE,
    enable_block_reuse=(bool, True),
    dtype=(str, "auto"),
    tokens_per_block=(int, 32),
    use_kv_cache_manager_v2=(bool | Literal["auto"], "auto"),
)
CudaGraphConfig = _model(
    "CudaGraphConfig", _Nested, names("batch_sizes enable_padding max_batch_size", v13="mode")
)
_KnobConfig = _model("ExtendedRuntimePerfKnobConfig", _Nested, ["cuda_graph_mode"])
_SchedulerConfig = _model(
    "SchedulerConfig",
    _Nested,
    ["capacity_scheduler_policy"],
    capacity_scheduler_policy=(
        CapacitySchedulerPolicy,
        CapacitySchedulerPolicy.GUARANTEED_NO_EVICT,
    ),
)
_Speculation = DecodingBaseConfig if RELEASE >= "1.3" else InstanceOf[DecodingBaseConfig]
_TYPED = {
    "dtype": (str, "auto"),
    "tensor_parallel_size": (int, 1),
    "pipeline_parallel_size": (int, 1),
    "kv_cache_config": (KvCacheConfig, KvCacheConfig()),
    "cuda_graph_config": (CudaGraphConfig | None, CudaGraphConfig()),
    "extended_runtime_perf_knob_config": (_KnobConfig | None, None),
    "scheduler_config": (_SchedulerConfig, _SchedulerConfig()),
    "speculative_config": (_Speculation | None, None),
    "lora_config": (InstanceOf[LoraConfig] | None, None),
    "build_config": (InstanceOf[BuildConfig] | None, None),
    "quant_config": (InstanceOf[QuantConfig] | None, None),
    "enable_mixed_sampler": (bool, False),
    "enable_trtllm_sampler": (bool, False),
    "sampler_type": (str, "auto"),
}


class _TorchBase(_Strict):
    _quant_config: Any = None

    @property
    def quant_config(self):
        return self._quant_config


TorchLlmArgs = _model("TorchLlmArgs", _TorchBase, BASE + TORCH, **_TYPED)
if RELEASE < "1.3":
    TrtLlmArgs = _model("TrtLlmArgs", _Strict, BASE + ENGINE, **_TYPED)
