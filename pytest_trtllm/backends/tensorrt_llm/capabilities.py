"""What pytest knows of TensorRT-LLM without importing it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from importlib import metadata

from ...core.capabilities import UNSET, Feature, Kernels
from ...core.deployment import Deployment
from ...core.errors import ConfigError
from ...core.load_rounding import LoadRounding
from ...core.spec import LLMSpec, section
from ..llm_api_options import LlmApiOptions
from .load_rounding import weight_only_rounding

# From the support matrix in TensorRT-LLM 1.3's quantisation guide: the first architecture that
# has each recipe, and the later ones that lack it. What is not listed is left to the engine.
_WEIGHT_RECIPES: Kernels = {
    "fp8": (89, ()),
    "fp8_block_scales": (90, (120,)),
    "fp8_per_channel_per_token": (90, (100, 103, 107, 120)),
    "nvfp4": (100, ()),
    "w4a8_nvfp4_fp8": (100, ()),
    "w4a8_mxfp4_fp8": (100, ()),
    "w4a8_mxfp4_mxfp8": (100, ()),
    # Hopper runs MXFP4 weights with 16-bit activations.
    "mxfp4": (90, ()),
    "w4a16_mxfp4": (90, ()),
    "w4a8_awq": (89, (120,)),
    "w4a16_awq": (80, (120,)),
    "w4a16_gptq": (80, (120,)),
}
_CACHE_RECIPES: Kernels = {
    "fp8": (80, ()),
    "nvfp4": (100, (107, 120)),
}
# Features that are off unless their option is set.
_OPT_IN_FEATURES = {
    "enable_in_graph_sampling": "in-graph sampling",
    "prefill_cuda_graph_backend": "prefill CUDA graphs",
    "kv_cache_compression_config": "KV cache compression",
    "sparse_attention_config": "sparse attention",
}
# With these options there may be no prompt logprobs, and so no request that gets a cache salt.
_WITHOUT_CONTEXT_LOGITS = ("num_postprocess_workers", "speculative_config")


class TensorRTLLM(LlmApiOptions):
    """The capabilities of the `tensorrt-llm` backend."""

    title = "TensorRT-LLM"
    implementation = "tensorrt_llm.backend:TensorRTLLMBackend"
    pooling_implementation = "tensorrt_llm.pooling:TensorRTLLMPooling"
    package = "tensorrt_llm"
    needs_gpu = True
    has_token_budget = True
    runs_modelopt = True
    weight_kernels = _WEIGHT_RECIPES
    cache_kernels = _CACHE_RECIPES
    standalone = "llm_api"

    def check(self) -> None:
        """Raise ConfigError if the spec asks for context parallelism, which needs extra GPUs."""
        size = self.spec.options.get("context_parallel_size")
        if size not in (None, 1):
            raise ConfigError(
                f"context_parallel_size={size} needs more GPUs than the tp x pp that a test is "
                "given; leave it out, or serve the model and pass --trtllm-url"
            )

    def rounding(self, deployment: Deployment) -> LoadRounding | None:
        """Return how the engine flow rounds to INT8 or INT4 weights, or None for other recipes."""
        return weight_only_rounding(deployment)

    def without_prefix_reuse(self) -> LLMSpec:
        """Return the spec with `kv_cache_config.enable_block_reuse` set to false."""
        return self.with_cache(enable_block_reuse=False)

    def with_cold_prefill(self) -> LLMSpec:
        """Return the spec unchanged if a `cache_salt` can bypass the cache, else with reuse off.

        An unchanged spec shares the engine of the row's other suites, which saves a load.
        """
        spec = self.spec
        is_plain = spec.flow == "pytorch" and spec.pp == spec.max_beam_width == 1
        has_logits = is_plain and not any(map(spec.options.get, _WITHOUT_CONTEXT_LOGITS))
        return spec if has_logits and _installed_release_salts() else self.without_prefix_reuse()

    def with_guided_decoding(self) -> LLMSpec:
        """Return the spec with a guided decoding backend: the user's own, or else xgrammar."""
        guide = self.spec.options.get("guided_decoding_backend") or "xgrammar"
        return replace(self.spec, options={**self.spec.options, "guided_decoding_backend": guide})

    def reuses_by_default(self, deployment: Deployment) -> bool:
        """Return whether block reuse is on when no option mentions it.

        It is, except for an encoder-decoder model in the engine flow.
        """
        return self.spec.flow == "pytorch" or super().reuses_by_default(deployment)

    def named_features(self, deployment: Deployment) -> Iterator[Feature]:
        """Yield TensorRT-LLM's well-known features that are on, and how to switch each one off.

        The PyTorch flow has CUDA graphs, the overlap scheduler and the autotuner on by default.
        """
        yield from super().named_features(deployment)
        options, knobs = self.spec.options, "extended_runtime_perf_knob_config"
        if self.spec.flow == "engine":
            if section(self.spec, knobs).get("cuda_graph_mode"):
                yield Feature("CUDA graphs", options={(knobs, "cuda_graph_mode"): False})
            return
        if options.get("cuda_graph_config", {}) is not None:
            yield Feature("CUDA graphs", options={("cuda_graph_config",): None})
        if not options.get("disable_overlap_scheduler"):
            yield Feature("the overlap scheduler", options={("disable_overlap_scheduler",): True})
        if options.get("enable_autotuner", True):
            yield Feature("the autotuner", options={("enable_autotuner",): False})
        for option, name in _OPT_IN_FEATURES.items():
            if options.get(option) not in (None, False, "disabled"):
                yield Feature(name, options={(option,): UNSET})


def _installed_release_salts() -> bool:
    """Return whether this Python has a TensorRT-LLM that is known to honour `cache_salt`."""
    # A worker in a bare Python imports this module to say that TensorRT-LLM is not installed.
    from packaging.version import Version

    try:
        version = Version(metadata.version("tensorrt_llm"))
    except (metadata.PackageNotFoundError, ValueError):
        return False
    # Cache manager V2 came among the candidates for 1.3, at first without salts.
    return version >= Version("1.2.0") and not Version("1.3.0.dev0") <= version < Version("1.3.0")
