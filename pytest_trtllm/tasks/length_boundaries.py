"""The sequence lengths at which an engine changes its behaviour, by the model and its options."""

from __future__ import annotations

from dataclasses import dataclass

from ..core import validation as check
from ..core.capabilities import Capabilities
from ..core.deployment import Deployment
from ..core.llm import EngineInfo
from ..core.spec import LLMSpec, section


@dataclass(frozen=True)
class Limit:
    """A named length in tokens at which an engine changes its behaviour, or stops.

    `must_cross` marks an edge that needs a prompt made for it. Any prompt crosses a cache block.
    """

    name: str
    tokens: int
    must_cross: bool = False

    def __str__(self) -> str:
        return f"{self.name} ({self.tokens})"


def option_values(spec: LLMSpec, section_name: str, name: str) -> list[int]:
    """Return the distinct non-zero values of an engine option in a section, in ascending order.

    The option may be a whole number, a list of them, or unset. Raise ConfigError for anything else.
    """
    option = section(spec, section_name).get(name)
    if option is None:
        return []
    values = option if isinstance(option, tuple) else (option,)
    for value in values:
        check.whole(f"{section_name}.{name}", value)
    return sorted({value for value in values if value})


def block_size(spec: LLMSpec) -> int:
    """Return the KV cache block size in tokens that the options state, or else the usual one."""
    stated = option_values(spec, "kv_cache_config", "tokens_per_block")
    return max(stated, default=EngineInfo.tokens_per_block)


def edges(deployment: Deployment) -> list[Limit]:
    """Return the lengths that a request may cross: cache blocks, a prefill chunk, model limits."""
    spec = deployment.spec
    block = block_size(spec)
    limits = [Limit("a cache block", block), Limit("four cache blocks", 4 * block)]
    if spec.options.get("enable_chunked_prefill") and spec.max_num_tokens:
        limits.append(Limit("a prefill chunk", spec.max_num_tokens, must_cross=True))
    return limits + model_edges(deployment)


def model_edges(deployment: Deployment) -> list[Limit]:
    """Return the model's sliding window and its original RoPE length, where it has them."""
    shape = deployment.shape
    lengths = {
        "the sliding window": shape.sliding_window,
        "the original RoPE length": shape.original_max_positions,
    }
    return [Limit(name, tokens, must_cross=True) for name, tokens in lengths.items() if tokens]


def ceiling(deployment: Deployment) -> Limit | None:
    """Return the lowest limit on the length of a prompt with its output, or None if none is known.

    Limits on the prompt alone count too, as re-anchoring submits the output as part of a prompt.
    """
    spec, shape = deployment.spec, deployment.shape
    is_chunked = spec.options.get("enable_chunked_prefill")
    prefills_in_one_pass = Capabilities.of(spec).has_token_budget and not is_chunked
    # Past a window that is not the model's own, the engine is meant to differ from the oracle.
    windows = set(option_values(spec, "kv_cache_config", "max_attention_window"))
    windows -= {shape.sliding_window}
    block = block_size(spec)
    cache_sizes = [
        tokens // block * block for tokens in option_values(spec, "kv_cache_config", "max_tokens")
    ]
    lengths = {
        "the model's positions": shape.max_positions,
        "max_seq_len": spec.max_seq_len,
        "max_input_len": spec.max_input_len,
        "max_num_tokens": spec.max_num_tokens if prefills_in_one_pass else None,
        "max_attention_window": min(windows, default=None),
        "kv_cache_config.max_tokens": min(cache_sizes, default=None),
    }
    limits = [Limit(name, tokens) for name, tokens in lengths.items() if tokens]
    return min(limits, key=lambda limit: limit.tokens, default=None)


def room(deployment: Deployment, cap: int) -> int:
    """Return the most tokens, up to `cap`, to plan for one prompt together with its output.

    That is one less than the lowest limit, as some engines keep their last position spare.
    """
    lowest_limit = ceiling(deployment)
    return min(cap, lowest_limit.tokens - 1) if lowest_limit else cap
