"""Upstream bugs and lossy options that are known to change TensorRT-LLM's output.

The backend does not work around them, because a deployment with the same options has them too. A
check that they break fails, and its verdict names them.
"""

from __future__ import annotations

from collections.abc import Iterator

from ...core.frozen import thaw
from ...core.spec import LLMSpec, section
from ..standalone.llm_api import lora_config_class
from . import release
from .adapters import lora_config
from .arguments import merged

_PULL_REQUEST = "https://github.com/NVIDIA/TensorRT-LLM/pull/"
_SWAP_OPTION = "swap_gate_up_proj_lora_b_weight"
_LOSSY_OPTIONS = ("sparse_attention_config", "kv_cache_compression_config")


def known_issues(spec: LLMSpec) -> list[str]:
    """Describe each known bug or lossy option that affects this spec, with its workaround."""
    issues = list(_lossy_options(spec))
    if spec.flow == "pytorch":
        issues += [*_lora_bugs(spec), *_beam_bugs(spec)]
    return issues


def _has_cuda_graphs(spec: LLMSpec) -> bool:
    """Return whether the PyTorch flow uses CUDA graphs, as it does unless their option is null."""
    return spec.options.get("cuda_graph_config", {}) is not None


def _lora_bugs(spec: LLMSpec) -> Iterator[str]:
    """Yield a description of each known LoRA bug that this spec meets in the installed release."""
    config = merged(lora_config(spec) or {}, thaw(section(spec, "lora_config")))
    if config and _has_cuda_graphs(spec) and release.before("1.3.0"):
        yield (
            f"{release.name()} may leave LoRA adapters out of the decode steps that run in a CUDA "
            f"graph. 1.3.0 has the fix ({_PULL_REQUEST}8279). Upgrade, or set the option "
            "`cuda_graph_config: null` here and in your deployment"
        )
    if "mlp_gate_up" in config.get("lora_target_modules", ()) and config.get(_SWAP_OPTION, True):
        workaround = "Use `flow: engine` or a later release"
        if _SWAP_OPTION in release.field_names(lora_config_class()):
            workaround = (
                f"Set the option `lora_config: {{{_SWAP_OPTION}: false}}` here and in your "
                "deployment"
            )
        yield (
            f"{release.name()} swaps the two halves of an adapter for gate_up_proj as it loads it, "
            f"which suits built engines but not the PyTorch flow. {workaround}"
        )


def _beam_bugs(spec: LLMSpec) -> Iterator[str]:
    """Yield a description of the beam search bug of early 1.0 candidates, if this spec meets it."""
    both_off = spec.options.get("disable_overlap_scheduler") and not _has_cuda_graphs(spec)
    if spec.max_beam_width > 1 and not both_off and release.before("1.0.0rc5"):
        yield (
            f"{release.name()} does not support beam search with CUDA graphs or the overlap "
            f"scheduler. 1.0.0rc5 has the fixes ({_PULL_REQUEST}6217 and 6223). Upgrade, or set "
            "the options `cuda_graph_config: null` and `disable_overlap_scheduler: true` here and "
            "in your deployment"
        )


def _lossy_options(spec: LLMSpec) -> Iterator[str]:
    """Yield a warning for each of the spec's options that changes the output by design."""
    names = [name for name in _LOSSY_OPTIONS if spec.options.get(name)]
    if section(spec, "speculative_config").get("use_relaxed_acceptance_for_thinking"):
        names.append("speculative_config.use_relaxed_acceptance_for_thinking")
    for name in names:
        yield (
            f"the option {name} changes the model's output on purpose. Leave it out to check the "
            "rest of the engine, and measure what it costs with a scored suite such as gsm8k"
        )
