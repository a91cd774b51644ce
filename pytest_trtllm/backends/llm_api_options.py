"""The capabilities shared by the backends that take the options of TensorRT-LLM's LLM API."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ..core.capabilities import UNSET, Capabilities, Feature, OptionPath
from ..core.deployment import Deployment
from ..core.spec import LLMSpec, section

CACHE = "kv_cache_config"
REUSE = "enable_block_reuse"
# Each key in these options is a feature of its own. Any other mapping is switched off whole.
_SECTIONS = (CACHE, "build_config", "moe_config", "extended_runtime_perf_knob_config")
# Removing one of these options would switch on what the user has switched off.
_SWITCHES = (
    REUSE,
    "cuda_graph_config",
    "disable_overlap_scheduler",
    "enable_autotuner",
    "use_kv_cache_manager_v2",
)


class LlmApiOptions(Capabilities):
    """The capabilities of an engine that runs in our worker and takes the LLM API's options."""

    takes_url = False

    def with_cache(self, **settings: Any) -> LLMSpec:
        """Return the spec with these settings merged into its `kv_cache_config` option."""
        cache = {**section(self.spec, CACHE), **settings}
        return replace(self.spec, options={**self.spec.options, CACHE: cache})

    def with_cache_tokens(self, tokens: int) -> LLMSpec:
        """Return the spec with `kv_cache_config.max_tokens` set to `tokens`."""
        return self.with_cache(max_tokens=tokens)

    def reuses_prefixes(self) -> bool:
        """Return True unless the spec's options switch KV cache block reuse off."""
        return bool(section(self.spec, CACHE).get(REUSE, True))

    def reuses_by_default(self, deployment: Deployment) -> bool:
        """Return whether block reuse is on when no option mentions it, as for any decoder-only."""
        return not deployment.shape.encoder_decoder

    def features(self, deployment: Deployment) -> Iterator[Feature]:
        """Yield the features for `bisect` to try: the well-known ones, then each other option."""
        named = list(self.named_features(deployment))
        yield from named
        covered = {path for feature in named for path in feature.options}
        for path in self._option_paths():
            if path not in covered and path[-1] not in _SWITCHES:
                yield Feature(f"the option {'.'.join(path)}", options={path: UNSET})

    def _option_paths(self) -> Iterator[OptionPath]:
        """Yield the path of each option that is set, key by key for `kv_cache_config` and such."""
        for key, value in self.spec.options.items():
            if key in _SECTIONS and isinstance(value, Mapping):
                yield from ((key, name) for name in value)
            else:
                yield (key,)

    def named_features(self, deployment: Deployment) -> Iterator[Feature]:
        """Yield the well-known features that are on, each with the settings that switch it off.

        Those are chunked prefill, block reuse, speculation and a chosen attention backend.
        """
        options = self.spec.options
        if options.get("enable_chunked_prefill"):
            # Without chunks, a long prompt needs a token limit that is sized for it.
            fields = {"max_num_tokens": None}
            yield Feature("chunked prefill", fields, {("enable_chunked_prefill",): UNSET})
        reuse_is_explicit = REUSE in section(self.spec, CACHE)
        if self.reuses_prefixes() and (reuse_is_explicit or self.reuses_by_default(deployment)):
            yield Feature("block reuse", options={(CACHE, REUSE): False})
        if options.get("speculative_config"):
            yield Feature("speculation", options={("speculative_config",): UNSET})
        for key in ("attn_backend", "attention"):
            if options.get(key):
                yield Feature(f"{options[key]} attention", options={(key,): UNSET})
