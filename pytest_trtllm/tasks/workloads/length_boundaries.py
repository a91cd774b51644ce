"""The lengths at which an engine changes its ways, as far as the model and options tell."""

from __future__ import annotations

from dataclasses import dataclass

from ...core import validation as check
from ...core.capabilities import Capabilities
from ...core.deployment import Deployment
from ...core.llm import EngineInfo
from ...core.spec import LLMSpec, section


@dataclass(frozen=True)
class Limit:
    """Any prompt crosses a cache block. An edge that `matters` needs one that is made for it."""

    name: str
    tokens: int
    matters: bool = False

    def __str__(self) -> str:
        return f"{self.name} ({self.tokens})"


def counts(spec: LLMSpec, within: str, name: str) -> list[int]:
    """An option that is a whole number, a list of them, or unset."""
    value = section(spec, within).get(name)
    values = [] if value is None else list(value) if isinstance(value, tuple) else [value]
    for each in values:
        check.whole(f"{within}.{name}", each)
    return sorted(set(filter(None, values)))


def block_size(spec: LLMSpec) -> int:
    return max(counts(spec, "kv_cache_config", "tokens_per_block") or [EngineInfo.tokens_per_block])


def edges(deployment: Deployment) -> list[Limit]:
    """Limits that a request may cross."""
    spec = deployment.spec
    block = block_size(spec)
    found = [Limit("a cache block", block), Limit("four cache blocks", 4 * block)]
    if spec.options.get("enable_chunked_prefill") and spec.max_num_tokens:
        found.append(Limit("a prefill chunk", spec.max_num_tokens, True))
    return found + model_edges(deployment)


def model_edges(deployment: Deployment) -> list[Limit]:
    shape = deployment.shape
    named = {
        "the sliding window": shape.sliding_window,
        "the original RoPE length": shape.original_max_positions,
    }
    return [Limit(name, tokens, True) for name, tokens in named.items() if tokens]


def ceiling(deployment: Deployment) -> Limit | None:
    """The lowest limit on a prompt with its output. Re-anchoring submits both as a prompt."""
    spec, shape = deployment.spec, deployment.shape
    chunked = spec.options.get("enable_chunked_prefill")
    whole = Capabilities.of(spec).has_token_budget and not chunked
    # Past a window that is not the model's own, the engine is meant to differ from the oracle.
    windows = {*counts(spec, "kv_cache_config", "max_attention_window")} - {shape.sliding_window}
    block = block_size(spec)
    caches = [n // block * block for n in counts(spec, "kv_cache_config", "max_tokens")]
    named = {
        "the model's positions": shape.max_positions,
        "max_seq_len": spec.max_seq_len,
        "max_input_len": spec.max_input_len,
        "max_num_tokens": spec.max_num_tokens if whole else None,
        "max_attention_window": min(windows, default=None),
        "kv_cache_config.max_tokens": min(caches, default=None),
    }
    found = [Limit(name, tokens) for name, tokens in named.items() if tokens]
    return min(found, key=lambda limit: limit.tokens, default=None)


def room(deployment: Deployment, cap: int) -> int:
    """The most tokens to plan for one request. Some engines keep their last position spare."""
    top = ceiling(deployment)
    return min(cap, top.tokens - 1) if top else cap


def fits(info: EngineInfo, total: int) -> bool:
    """A server's limits are only known once it runs."""
    return all(total <= limit for limit in (info.max_seq_len, info.kv_cache_tokens) if limit)
