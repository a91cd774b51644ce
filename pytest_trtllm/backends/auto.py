"""`auto`, until a worker's environment settles it: needs are met with options that both take."""

from __future__ import annotations

from ..core.spec import LLMSpec
from .llm_api_options import LlmApiOptions
from .tensorrt_llm.capabilities import TensorRTLLM
from .transformers.capabilities import Embedded


class Auto(LlmApiOptions):
    stands_for = ("tensorrt-llm", "transformers")
    runs_modelopt = True

    def with_prefix_reuse(self) -> LLMSpec:
        return Embedded(self.spec).with_prefix_reuse()

    def without_prefix_reuse(self) -> LLMSpec:
        return TensorRTLLM(self.spec).without_prefix_reuse()
