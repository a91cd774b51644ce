"""A spec as plain keyword arguments of `LLM`, for each flow."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...core.deployment import Deployment, EngineConfig
from ...core.errors import ConfigError, Unsupported
from ...core.frozen import thaw
from ...core.precision import DTYPES, Precision
from ...core.spec import LIMITS, LLMSpec, section
from ..llm_api_options import CACHE, REUSE
from ..standalone.llm_api import in_dtype
from . import release
from .adapters import lora_config
from .precision import algorithm

# Options with which we would test something other than the spec.
_HARMLESS_VALUES = {
    "load_format": ("auto", "set no_weights for random weights that the oracle shares"),
    "skip_tokenizer_init": (False, "leave it out, as text prompts need the tokenizer"),
    "generation_config": ("trtllm", "leave it out, as it changes how every request samples"),
}
# These do not change a built engine, so they stay out of its key.
_RUN_TIME = {
    "cuda_graph_config",
    "enable_chunked_prefill",
    "extended_runtime_perf_knob_config",
    "gather_generation_logits",
    "guided_decoding_backend",
    "kv_cache_config",
    "num_postprocess_workers",
    "peft_cache_config",
    "postprocess_tokenizer_dir",
    "scheduler_config",
}
_BUILD_TIME = {"build_config", "calib_config", "fast_build", "quant_config"}


@dataclass(frozen=True)
class Adjustment:
    """An option that the backend sets by itself. A dot in `option` separates section and key."""

    option: str
    value: Any
    reason: str

    def __str__(self) -> str:
        return f"the backend set {self.option} to {self.value}: {self.reason}"


def merged(ours: Mapping[str, Any], theirs: Mapping[str, Any], at: str = "") -> dict[str, Any]:
    """The spec's arguments with the user's options, which may not contradict them."""
    result = {key: value for key, value in ours.items() if value is not None}
    for key, value in theirs.items():
        if isinstance(result.get(key), dict) and isinstance(value, dict):
            result[key] = merged(result[key], value, f"{at}{key}.")
        elif result.setdefault(key, value) != value and value is not None:
            raise ConfigError(
                f"the option {at}{key} is {value!r}, but the configuration makes it "
                f"{result[key]!r}; leave it out of the options"
            )
    return result


def _default(arguments: dict[str, Any], section: str, **values: Any) -> None:
    arguments[section] = {**values, **(arguments.get(section) or {})}


def _without(options: Mapping[str, Any], names: set[str]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if key not in names}


def _options(spec: LLMSpec) -> dict[str, Any]:
    options = thaw(spec.options)
    for key, (harmless, step) in _HARMLESS_VALUES.items():
        if str(options.get(key, harmless)).lower() != str(harmless).lower():
            raise Unsupported(f"the option {key}={options[key]!r} cannot be tested; {step}")
    return options


def _common(spec: LLMSpec) -> dict[str, Any]:
    return {
        "trust_remote_code": spec.trust_remote_code,
        "tensor_parallel_size": spec.tp,
        "pipeline_parallel_size": spec.pp,
        "moe_expert_parallel_size": spec.ep if spec.ep > 1 else None,
    }


def limits(spec: LLMSpec) -> dict[str, int]:
    names = (*LIMITS, "max_beam_width")
    return {name: getattr(spec, name) for name in names if getattr(spec, name)}


def _needed(deployment: Deployment) -> list[Adjustment]:
    """Return the options without which the LLM API cannot run the deployment or be checked."""
    spec, needed = deployment.spec, []
    if spec.options.get("num_postprocess_workers"):
        reason = (
            "the postprocessing workers return no text without it, and trtllm-serve sets it too"
        )
        needed.append(Adjustment("postprocess_tokenizer_dir", deployment.tokenizer_dir, reason))
    if spec.flow == "engine":
        reason = "the engine flow computes logprobs from these logits"
        needed.append(Adjustment("gather_generation_logits", True, reason))
        return needed
    if spec.max_beam_width > 1 and "enable_trtllm_sampler" in release.torch_fields():
        reason = "the default sampler of 1.0 has no beam search"
        needed.append(Adjustment("enable_trtllm_sampler", True, reason))
    if deployment.shape.encoder_decoder:
        reason = "an encoder-decoder model does not load without it"
        needed.append(Adjustment(f"{CACHE}.cross_kv_cache_fraction", 0.5, reason))
    return needed


def adjustments(deployment: Deployment) -> list[Adjustment]:
    """Return the options that the backend sets by itself, because the user left them out."""
    unset = []
    for adjustment in _needed(deployment):
        within, _, name = adjustment.option.rpartition(".")
        given = section(deployment.spec, within) if within else deployment.spec.options
        if given.get(name) is None:
            unset.append(adjustment)
    return unset


def _adjusted(arguments: dict[str, Any], deployment: Deployment) -> dict[str, Any]:
    for adjustment in adjustments(deployment):
        within, _, name = adjustment.option.rpartition(".")
        if within:
            arguments[within] = {**(arguments.get(within) or {}), name: adjustment.value}
        else:
            arguments[name] = adjustment.value
    return arguments


def for_pytorch(deployment: Deployment, precision: Precision) -> dict[str, Any]:
    spec, fields = deployment.spec, release.torch_fields()
    encoder_decoder = deployment.shape.encoder_decoder
    if encoder_decoder and "encoder_max_batch_size" not in fields:
        raise Unsupported(
            f"{release.name()} runs encoder-decoder models only as engines; set flow to 'engine' "
            "and pass --trtllm-convert-script, or use 1.3"
        )
    cache = spec.kv_cache_dtype not in (None, "auto", *DTYPES)
    ours = {
        **_common(spec),
        **limits(spec),
        "dtype": precision.dtype,
        "kv_cache_config": {"dtype": spec.kv_cache_dtype} if cache else None,
        "lora_config": lora_config(spec),
    }
    arguments = _adjusted(merged(ours, _options(spec)), deployment)
    model = in_dtype(deployment.weights_dir, precision.dtype, deployment.scratch_dir)
    return merged({"model": model, "tokenizer": deployment.tokenizer_dir}, arguments)


def for_build(deployment: Deployment) -> dict[str, Any]:
    """All that decides the engine but the model's path."""
    spec, options = deployment.spec, _options(deployment.spec)
    # A quantised checkpoint is converted as it is, and the library refuses a second opinion.
    stored = deployment.weights.quantization
    quantized = {
        "quant_algo": not stored and spec.quantization and algorithm(spec.quantization),
        "kv_cache_quant_algo": spec.kv_cache_dtype not in (None, "auto", *DTYPES)
        and str(spec.kv_cache_dtype).upper(),
    }
    lora = lora_config(spec)
    ours = {
        **_common(spec),
        "dtype": spec.dtype,
        "build_config": merged({"lora_config": lora}, limits(spec)),
        "quant_config": {key: value for key, value in quantized.items() if value} or None,
        "enable_lora": lora and True,
        "lora_config": lora,
    }
    arguments = merged(ours, _without(options, _RUN_TIME))
    # They cost memory, and with block reuse their rows would be missing.
    reuse = section(spec, CACHE).get(REUSE, True)
    _default(arguments, "build_config", gather_context_logits=not reuse)
    return arguments


def run_time(spec: LLMSpec) -> dict[str, Any]:
    """The options that an engine takes only when it is loaded."""
    return {key: value for key, value in _options(spec).items() if key in _RUN_TIME}


def for_engine(deployment: Deployment, engine: EngineConfig) -> dict[str, Any]:
    spec, options = deployment.spec, _options(deployment.spec)
    if not deployment.engine_dir and (fixed := sorted(options.keys() & _BUILD_TIME)):
        raise Unsupported(
            f"the option {fixed[0]} cannot change the built engine in {deployment.weights_dir}; "
            "leave it out, or give the checkpoint instead"
        )
    lora = lora_config(spec)
    ours = {
        **_common(spec),
        "model": deployment.engine_dir or deployment.weights_dir,
        "tokenizer": deployment.tokenizer_dir,
        "enable_lora": lora and True,
        "lora_config": lora,
    }
    # The library takes the other limits from the engine.
    for name in ("max_batch_size", "max_num_tokens"):
        if asked := getattr(spec, name):
            # The builder itself lowers a limit that the others put out of reach.
            ours[name] = min(asked, getattr(engine, name) or asked)
    if section(spec, CACHE).get("tokens_per_block") not in (None, engine.tokens_per_block):
        raise Unsupported(
            f"the engine has blocks of {engine.tokens_per_block} tokens whatever kv_cache_config "
            "says; set build_config.plugin_config.tokens_per_block as well"
        )
    both_times = _without(options, _BUILD_TIME | _RUN_TIME)
    return _adjusted(merged(ours, {**both_times, **run_time(spec)}), deployment)
