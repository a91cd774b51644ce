"""The settings objects of TensorRT-LLM's LLM API, for tests that run without that package.

They only hold values. The library's own objects are accepted wherever these are.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from ..core import validation as check
from ..core.errors import ConfigError


@dataclass(slots=True, kw_only=True)
class GuidedDecodingParams:
    """A constraint on the output: a JSON schema in `json`, or any JSON object with `json_object`.

    A request that sets one of the other three is refused.
    """

    json: Any = None
    json_object: bool = False
    regex: str | None = None
    grammar: str | None = None
    structural_tag: str | None = None


@dataclass(slots=True, kw_only=True)
class SamplingParams:
    """How to generate for one prompt, under TensorRT-LLM's names and with its defaults.

    Decoding is greedy unless `temperature`, `top_k` or `top_p` asks for sampling. `best_of`
    sequences are generated, by sampling or with `use_beam_search`, and the best `n` are returned.

    The fields in UNTRANSLATED exist so that a module which sets one can be imported. A request
    that sets one is refused by that field's name.
    """

    max_tokens: int = 32
    min_tokens: int | None = None
    n: int = 1
    best_of: int | None = None

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    top_p_decay: float | None = None
    top_p_min: float | None = None
    top_p_reset_ids: int | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    guided_decoding: Any = None

    use_beam_search: bool = False
    length_penalty: float | None = None
    early_stopping: int | None = None
    beam_search_diversity_rate: float | None = None

    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    end_id: int | None = None
    pad_id: int | None = None

    add_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    exclude_input_from_output: bool = True

    logprobs: int | None = None
    prompt_logprobs: int | None = None
    return_context_logits: bool = False
    return_generation_logits: bool = False

    additional_model_outputs: Any = None
    apply_batched_logits_processor: bool = False
    bad: str | Sequence[str] | None = None
    bad_token_ids: Sequence[int] | None = None
    beam_width_array: Sequence[int] | None = None
    embedding_bias: Any = None
    logits_processor: Any = None
    logprobs_mode: str = "raw"
    logprobs_simple_format: bool = False
    lookahead_config: Any = None
    min_p: float | None = None
    no_repeat_ngram_size: int | None = None
    prompt_ignore_length: int | None = None
    prompt_logprobs_simple_format: bool = False
    return_encoder_output: bool = False
    return_perf_metrics: bool = False
    return_routed_experts: bool = False
    spaces_between_special_tokens: bool = True
    thinking_token_budget: int | None = None

    def __post_init__(self) -> None:
        """Fill in `best_of`, and raise ConfigError for the values that TensorRT-LLM refuses."""
        check.whole("n", self.n, 1)
        self.best_of = self.best_of or self.n
        check.whole("best_of", self.best_of, self.n)
        check.whole("top_k", self.top_k, optional=True)
        check.number("top_p", self.top_p, 0, 1, optional=True)
        check.number("temperature", self.temperature, 0, optional=True)
        check.whole("truncate_prompt_tokens", self.truncate_prompt_tokens, 1, optional=True)
        may_repeat = self.use_beam_search or os.environ.get("TLLM_ALLOW_N_GREEDY_DECODING")
        if self.best_of > 1 and self.greedy and not may_repeat:
            raise ConfigError(
                f"greedy decoding gives one sequence, but n and best_of ask for {self.best_of}; "
                "set temperature, top_k, top_p or use_beam_search"
            )

    @property
    def greedy(self) -> bool:
        """Whether `temperature`, `top_k` and `top_p` leave only the likeliest token at a step."""
        if (self.temperature, self.top_k, self.top_p) == (None, None, None):
            return True
        return self.temperature == 0 or self.top_k == 1 or self.top_p == 0


# The fields of SamplingParams that our requests cannot express.
UNTRANSLATED = (
    "additional_model_outputs", "apply_batched_logits_processor", "bad", "bad_token_ids",
    "beam_width_array", "embedding_bias", "logits_processor", "logprobs_mode",
    "logprobs_simple_format", "lookahead_config", "min_p", "no_repeat_ngram_size",
    "prompt_ignore_length", "prompt_logprobs_simple_format", "return_encoder_output",
    "return_perf_metrics", "return_routed_experts", "spaces_between_special_tokens",
    "thinking_token_budget",
)  # fmt: skip


@dataclass(slots=True)
class LoRARequest:
    """The LoRA adapter for one prompt. The engine caches it under `lora_int_id`.

    Two ids are two adapters to the engine, even if they have one path. The path may be None for an
    id that the same LLM has been given before.
    """

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str] | None = ""
    lora_ckpt_source: str = "hf"

    def __post_init__(self) -> None:
        """Raise ConfigError if nothing is at the path, or the format is unknown."""
        check.one_of("lora_ckpt_source", self.lora_ckpt_source, ("hf", "nemo"))
        # Path("") would be the current folder, which exists.
        if self.lora_path is not None and not os.path.exists(self.lora_path):  # noqa: PTH110
            raise ConfigError(
                f"the lora_path {os.fspath(self.lora_path)!r} does not exist; give an adapter's "
                "folder or a .nemo archive"
            )

    name = property(lambda request: request.lora_name)
    adapter_id = property(lambda request: request.lora_int_id)
    path = property(lambda request: request.lora_path)
    ckpt_source = property(lambda request: request.lora_ckpt_source)


@dataclass(slots=True)
class LoraConfig:
    """The room for LoRA adapters that an engine sets aside when it loads.

    `lora_target_modules` has TensorRT-LLM's names, such as "attn_q". If it is empty, the modules
    are those of the adapters in `lora_dir`, or else the engine's default. `max_loras` adapters fit
    on the GPU, and `max_cpu_loras` in host memory.
    """

    lora_dir: Sequence[str | os.PathLike[str]] = field(default_factory=list)
    lora_ckpt_source: str = "hf"
    max_lora_rank: int = 64
    lora_target_modules: Sequence[str] = field(default_factory=list)
    trtllm_modules_to_hf_modules: Mapping[str, str] = field(default_factory=dict)
    max_loras: int | None = None
    max_cpu_loras: int | None = None
    swap_gate_up_proj_lora_b_weight: bool = True


class KvCacheConfig(SimpleNamespace):
    """The keywords of an LLM's `kv_cache_config`. The engine checks them as it loads."""


class CudaGraphConfig(SimpleNamespace):
    """The keywords of an LLM's `cuda_graph_config`. The engine checks them as it loads."""


def written_fields(settings: Any) -> dict[str, Any] | None:
    """Return the fields that a test has set in a settings object, or None for any other value.

    The object may be one of ours, or a dataclass or pydantic model of any release of TensorRT-LLM.
    Fields at their defaults are left out, so that another backend need not know them.
    """
    if isinstance(settings, SimpleNamespace):
        return dict(vars(settings))
    if dataclasses.is_dataclass(settings):
        defaults = {entry.name: _default_of(entry) for entry in dataclasses.fields(settings)}
    elif model_fields := getattr(type(settings), "model_fields", None):
        defaults = {
            name: entry.get_default(call_default_factory=True)
            for name, entry in model_fields.items()
        }
    else:
        return None
    assigned = getattr(settings, "model_fields_set", ())
    fields = {}
    for name, default in defaults.items():
        # PluginConfig keeps each setting in a private field, behind a property.
        public_name = name.lstrip("_")
        if hasattr(settings, public_name):
            value = getattr(settings, name)
            # A tensor's comparison with None has no single truth value.
            is_default = value is None if default is None else value == default
            if name in assigned or not is_default:
                fields[public_name] = value
    # This names the kind of a speculative_config, and is a default or a class's attribute.
    if hasattr(settings, "decoding_type"):
        fields["decoding_type"] = settings.decoding_type
    return fields


def _default_of(entry: dataclasses.Field[Any]) -> Any:
    """Return the default value of a dataclass's field, which is MISSING if it has none."""
    factory = entry.default_factory
    return entry.default if factory is dataclasses.MISSING else factory()
