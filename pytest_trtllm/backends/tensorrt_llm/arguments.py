"""Translates a spec into keyword arguments of TensorRT-LLM's `LLM`, as plain values.

The PyTorch flow has one set of arguments. The engine flow has one to build the engine, which is
also its cache key, and another to load it.
"""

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
from ..standalone.llm_api import model_folder_in_dtype
from . import release
from .adapters import lora_config
from .media import ENCODER_POSITIONS
from .precision import quant_algo_name

# With any other value of these options, we would test something other than the spec. Each has its
# one allowed value, and advice for the user.
_RESTRICTED_OPTIONS = {
    "load_format": ("auto", "set no_weights for random weights that the oracle shares"),
    "skip_tokenizer_init": (False, "leave it out, as text prompts need the tokenizer"),
    "generation_config": ("trtllm", "leave it out, as it changes how every request samples"),
}
# These do not change a built engine, so they stay out of its key.
_RUN_TIME_OPTIONS = {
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
_BUILD_TIME_OPTIONS = {"build_config", "calib_config", "fast_build", "quant_config"}


@dataclass(frozen=True)
class Adjustment:
    """An option that the backend sets by itself. A dot in `option` separates section and key."""

    option: str
    value: Any
    reason: str

    def __str__(self) -> str:
        return f"the backend set {self.option} to {self.value}: {self.reason}"


def merged(
    derived: Mapping[str, Any], options: Mapping[str, Any], prefix: str = ""
) -> dict[str, Any]:
    """Recursively merge the arguments `derived` from a spec with the user's `options`.

    A derived value of None counts as unset. Raise ConfigError where both set one key differently.
    `prefix` is the dotted path so far, for that message.
    """
    result = {key: value for key, value in derived.items() if value is not None}
    for key, value in options.items():
        if key not in result:
            result[key] = value
        elif isinstance(result[key], dict) and isinstance(value, dict):
            result[key] = merged(result[key], value, f"{prefix}{key}.")
        elif value is not None and value != result[key]:
            raise ConfigError(
                f"the option {prefix}{key} is {value!r}, but the configuration makes it "
                f"{result[key]!r}; leave it out of the options"
            )
    return result


def _without(options: Mapping[str, Any], names: set[str]) -> dict[str, Any]:
    """Return a copy of the options that leaves out the keys in `names`."""
    return {key: value for key, value in options.items() if key not in names}


def _checked_options(spec: LLMSpec) -> dict[str, Any]:
    """Return the spec's options as plain dicts and lists.

    Raise Unsupported for one with which we would test something other than the spec.
    """
    options = thaw(spec.options)
    for key, (allowed, advice) in _RESTRICTED_OPTIONS.items():
        if str(options.get(key, allowed)).lower() != str(allowed).lower():
            raise Unsupported(f"the option {key}={options[key]!r} cannot be tested; {advice}")
    return options


def _common_arguments(spec: LLMSpec) -> dict[str, Any]:
    """Return the arguments that every flow takes: the parallel sizes and `trust_remote_code`."""
    return {
        "trust_remote_code": spec.trust_remote_code,
        "tensor_parallel_size": spec.tp,
        "pipeline_parallel_size": spec.pp,
        "moe_expert_parallel_size": spec.ep if spec.ep > 1 else None,
    }


def _limits(spec: LLMSpec) -> dict[str, int]:
    """Return the batch, token, length and beam limits that the spec sets, by name."""
    names = (*LIMITS, "max_beam_width")
    return {name: getattr(spec, name) for name in names if getattr(spec, name)}


def _has_quantised_cache(spec: LLMSpec) -> bool:
    """Return whether the spec explicitly asks for a quantised KV cache."""
    return spec.kv_cache_dtype not in (None, "auto", *DTYPES)


def _required_options(deployment: Deployment) -> list[Adjustment]:
    """Return the options without which the LLM API cannot run the deployment or be checked."""
    spec, required = deployment.spec, []
    if spec.options.get("num_postprocess_workers"):
        reason = (
            "the postprocessing workers return no text without it, and trtllm-serve sets it too"
        )
        required.append(Adjustment("postprocess_tokenizer_dir", deployment.tokenizer_dir, reason))
    if spec.flow == "engine":
        reason = "the engine flow computes logprobs from these logits"
        required.append(Adjustment("gather_generation_logits", True, reason))
        return required
    if spec.max_beam_width > 1 and "enable_trtllm_sampler" in release.pytorch_argument_names():
        reason = "the default sampler of 1.0 has no beam search"
        required.append(Adjustment("enable_trtllm_sampler", True, reason))
    if deployment.shape.encoder_decoder:
        reason = "an encoder-decoder model does not load without it"
        required.append(Adjustment(f"{CACHE}.cross_kv_cache_fraction", 0.5, reason))
    if deployment.shape.takes_audio and not spec.max_input_len:
        reason = "by default the cross-attention cache is too small for one clip"
        required.append(Adjustment("max_input_len", ENCODER_POSITIONS, reason))
    return required


def adjustments(deployment: Deployment) -> list[Adjustment]:
    """Return the required options that the backend sets by itself, as the user left them out."""
    spec, unset = deployment.spec, []
    for adjustment in _required_options(deployment):
        section_name, _, key = adjustment.option.rpartition(".")
        options = section(spec, section_name) if section_name else spec.options
        if options.get(key) is None:
            unset.append(adjustment)
    return unset


def _with_adjustments(arguments: Mapping[str, Any], deployment: Deployment) -> dict[str, Any]:
    """Return the arguments with the required options that the user left out added to them."""
    result = dict(arguments)
    for adjustment in adjustments(deployment):
        section_name, _, key = adjustment.option.rpartition(".")
        if section_name:
            result[section_name] = {**(result.get(section_name) or {}), key: adjustment.value}
        else:
            result[key] = adjustment.value
    return result


def for_pytorch(deployment: Deployment, precision: Precision) -> dict[str, Any]:
    """Return the `LLM` arguments that load the deployment in the PyTorch flow, in this precision.

    If the checkpoint's config names another dtype, this makes a temporary folder for the model.
    """
    spec, supported = deployment.spec, release.pytorch_argument_names()
    if deployment.shape.encoder_decoder and "encoder_max_batch_size" not in supported:
        raise Unsupported(
            f"{release.name()} runs encoder-decoder models only as engines; set flow to 'engine' "
            "and pass --trtllm-convert-script, or use 1.3"
        )
    derived = {
        **_common_arguments(spec),
        **_limits(spec),
        "dtype": precision.dtype,
        "kv_cache_config": {"dtype": spec.kv_cache_dtype} if _has_quantised_cache(spec) else None,
        "lora_config": lora_config(spec),
    }
    arguments = _with_adjustments(merged(derived, _checked_options(spec)), deployment)
    model = model_folder_in_dtype(deployment.weights_dir, precision.dtype, deployment.scratch_dir)
    return merged({"model": model, "tokenizer": deployment.tokenizer_dir}, arguments)


def for_build(deployment: Deployment) -> dict[str, Any]:
    """Return the `LLM` arguments that decide how a TensorRT engine is built, without any paths."""
    spec, options = deployment.spec, _checked_options(deployment.spec)
    quant_config = {}
    # A quantised checkpoint is converted as it is, and the library refuses to be told its format.
    if spec.quantization and not deployment.weights.quantization:
        quant_config["quant_algo"] = quant_algo_name(spec.quantization)
    if _has_quantised_cache(spec):
        quant_config["kv_cache_quant_algo"] = str(spec.kv_cache_dtype).upper()
    lora = lora_config(spec)
    derived = {
        **_common_arguments(spec),
        "dtype": spec.dtype,
        "build_config": merged({"lora_config": lora}, _limits(spec)),
        "quant_config": quant_config or None,
        "enable_lora": True if lora else None,
        "lora_config": lora,
    }
    arguments = merged(derived, _without(options, _RUN_TIME_OPTIONS))
    # Context logits cost memory, and with block reuse some of their rows would be missing.
    reuses_blocks = section(spec, CACHE).get(REUSE, True)
    arguments["build_config"] = {
        "gather_context_logits": not reuses_blocks,
        **arguments["build_config"],
    }
    return arguments


def run_time_options(spec: LLMSpec) -> dict[str, Any]:
    """Return those of the spec's options that a built engine takes only when it is loaded."""
    options = _checked_options(spec)
    return {key: value for key, value in options.items() if key in _RUN_TIME_OPTIONS}


def for_engine(deployment: Deployment, engine: EngineConfig) -> dict[str, Any]:
    """Return the `LLM` arguments that load an already built TensorRT engine.

    Raise Unsupported for an option that the engine was not built with and cannot take any more.
    """
    spec, options = deployment.spec, _checked_options(deployment.spec)
    build_options = sorted(options.keys() & _BUILD_TIME_OPTIONS)
    if build_options and not deployment.engine_dir:
        raise Unsupported(
            f"the option {build_options[0]} cannot change the built engine in "
            f"{deployment.weights_dir}; leave it out, or give the checkpoint instead"
        )
    lora = lora_config(spec)
    derived = {
        **_common_arguments(spec),
        "model": deployment.engine_dir or deployment.weights_dir,
        "tokenizer": deployment.tokenizer_dir,
        "enable_lora": True if lora else None,
        "lora_config": lora,
    }
    # The library takes the other limits from the engine.
    for name in ("max_batch_size", "max_num_tokens"):
        if requested := getattr(spec, name):
            # The builder itself lowers a limit that the others put out of reach.
            derived[name] = min(requested, getattr(engine, name) or requested)
    if section(spec, CACHE).get("tokens_per_block") not in (None, engine.tokens_per_block):
        raise Unsupported(
            f"the engine has blocks of {engine.tokens_per_block} tokens whatever kv_cache_config "
            "says; set build_config.plugin_config.tokens_per_block as well"
        )
    other_options = _without(options, _BUILD_TIME_OPTIONS | _RUN_TIME_OPTIONS)
    arguments = merged(derived, {**other_options, **run_time_options(spec)})
    return _with_adjustments(arguments, deployment)
