"""The capabilities that follow from taking the options of TensorRT-LLM's LLM API."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ..core.capabilities import UNSET, Capabilities, Feature
from ..core.deployment import Deployment
from ..core.spec import LLMSpec, section

CACHE = "kv_cache_config"
REUSE = "enable_block_reuse"
# Their keys are separate features. Any other mapping is switched off whole.
_SECTIONS = (CACHE, "build_config", "moe_config", "extended_runtime_perf_knob_config")
# Left out, these would switch on what the user has switched off.
_SWITCHES = (
    REUSE,
    "cuda_graph_config",
    "disable_overlap_scheduler",
    "enable_autotuner",
    "use_kv_cache_manager_v2",
)


class LlmApiOptions(Capabilities):
    takes_url = False

    def with_cache(self, **settings: Any) -> LLMSpec:
        cache = {**section(self.spec, CACHE), **settings}
        return replace(self.spec, options={**self.spec.options, CACHE: cache})

    def with_cache_tokens(self, tokens: int) -> LLMSpec:
        return self.with_cache(max_tokens=tokens)

    def reuses_prefixes(self) -> bool:
        return bool(section(self.spec, CACHE).get(REUSE, True))

    def reuses_by_default(self, deployment: Deployment) -> bool:
        """Return whether this model has block reuse when the options do not mention it."""
        return not deployment.shape.encoder_decoder

    def features(self, deployment: Deployment) -> Iterator[Feature]:
        named = list(self.named_features(deployment))
        yield from named
        taken = {place for feature in named for place in feature.options}
        for key, value in self.spec.options.items():
            inner = key in _SECTIONS and isinstance(value, Mapping)
            for place in [(key, name) for name in value] if inner else [(key,)]:
                if place not in taken and place[-1] not in _SWITCHES:
                    yield Feature(f"the option {'.'.join(place)}", options={place: UNSET})

    def named_features(self, deployment: Deployment) -> Iterator[Feature]:
        options = self.spec.options
        if options.get("enable_chunked_prefill"):
            # Without chunks, a long prompt needs a limit that is sized for it.
            off = {"max_num_tokens": None}
            yield Feature("chunked prefill", off, {("enable_chunked_prefill",): UNSET})
        asked = REUSE in section(self.spec, CACHE)
        if self.reuses_prefixes() and (asked or self.reuses_by_default(deployment)):
            yield Feature("block reuse", options={(CACHE, REUSE): False})
        if options.get("speculative_config"):
            yield Feature("speculation", options={("speculative_config",): UNSET})
        for key in ("attn_backend", "attention"):
            if options.get(key):
                yield Feature(f"{options[key]} attention", options={(key,): UNSET})
