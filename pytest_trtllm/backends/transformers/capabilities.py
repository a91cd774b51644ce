"""What pytest must know about the embedded engine without importing it, or torch."""

from __future__ import annotations

from dataclasses import replace

from ...core.deployment import Deployment
from ...core.load_rounding import DENSE_FAMILIES, LoadRounding, quantises_at_load
from ...core.quantization import Scheme
from ...core.spec import LLMSpec
from ..llm_api_options import CACHE, REUSE, LlmApiOptions

# For each value of `quantization`, the weights' format and the code of the largest magnitude.
_FORMATS = {
    "int8": (Scheme("int", 8, (1, 0)), 127.0),
    "int4": (Scheme("int", 4, (1, 32)), 7.0),
    "fp8": (Scheme("float", 8), 448.0),
}


class Embedded(LlmApiOptions):
    """The embedded engine's capabilities. It has a paged cache only with `kv_cache_config`."""

    implementation = "transformers.backend:TransformersBackend"
    pooling_implementation = "transformers.pooling:EmbeddedPooling"
    standalone = "plain_transformers"

    def rounding(self, deployment: Deployment) -> LoadRounding | None:
        """Return how the engine rounds a dense model under the spec's `quantization`.

        What it rounds in a mixture of experts depends on the release of transformers.
        """
        is_known = self.spec.quantization in _FORMATS and quantises_at_load(deployment)
        if not is_known or deployment.shape.model_type not in DENSE_FAMILIES:
            return None
        weights, top_code = _FORMATS[str(self.spec.quantization)]
        return LoadRounding(weights=weights, top_code=top_code, dtype=deployment.dtype)

    def shares_worker(self) -> bool:
        """Return whether another engine may load in the same worker process after this one.

        It may if this one has a single rank and no quantisation, and leaves the number of threads
        alone, which is the whole process's.
        """
        spec = self.spec
        return spec.world_size == 1 and not spec.quantization and "threads" not in spec.options

    def reuses_prefixes(self) -> bool:
        """Return whether the spec has a `kv_cache_config` that leaves block reuse on."""
        return CACHE in self.spec.options and super().reuses_prefixes()

    def with_prefix_reuse(self) -> LLMSpec:
        """Return the spec with block reuse on, or unchanged if it has its own `kv_cache_config`."""
        return self.spec if CACHE in self.spec.options else self.with_cache(**{REUSE: True})

    def simplified(self) -> LLMSpec:
        """Return the spec without its `kv_cache_config`, if all that does is switch off block
        reuse.
        """
        options = dict(self.spec.options)
        if options.get(CACHE) == {REUSE: False}:
            del options[CACHE]
        return replace(self.spec, options=options)
