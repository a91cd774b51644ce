"""The embedded engine before it is imported. It has a paged cache only with `kv_cache_config`."""

from __future__ import annotations

from dataclasses import replace

from ...core.spec import LLMSpec
from ..llm_api_options import CACHE, REUSE, LlmApiOptions


class Embedded(LlmApiOptions):
    implementation = "transformers.backend:TransformersBackend"
    standalone = "plain_transformers"

    def shares_worker(self) -> bool:
        return self.spec.world_size == 1 and not self.spec.quantization

    def reuses_prefixes(self) -> bool:
        return CACHE in self.spec.options and super().reuses_prefixes()

    def with_prefix_reuse(self) -> LLMSpec:
        return self.spec if CACHE in self.spec.options else self.with_cache(**{REUSE: True})

    def simplified(self) -> LLMSpec:
        options = dict(self.spec.options)
        if options.get(CACHE) == {REUSE: False}:
            del options[CACHE]
        return replace(self.spec, options=options)
