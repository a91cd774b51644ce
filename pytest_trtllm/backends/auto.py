"""The `auto` backend: TensorRT-LLM if the worker has it installed, else the embedded engine."""

from __future__ import annotations

from ..core.spec import LLMSpec
from .llm_api_options import LlmApiOptions
from .tensorrt_llm.capabilities import TensorRTLLM
from .transformers.capabilities import Embedded


class Auto(LlmApiOptions):
    """The capabilities of `auto` before a worker has chosen an engine.

    A task's needs are met with options that both engines take.
    """

    stands_for = ("tensorrt-llm", "transformers")
    runs_modelopt = True

    def with_prefix_reuse(self) -> LLMSpec:
        """Return the spec with block reuse explicitly on, as the embedded engine has it off."""
        return Embedded(self.spec).with_prefix_reuse()

    def without_prefix_reuse(self) -> LLMSpec:
        """Return the spec with block reuse explicitly off, as TensorRT-LLM has it on."""
        return TensorRTLLM(self.spec).without_prefix_reuse()

    def with_cold_prefill(self) -> LLMSpec:
        """Return the spec as TensorRT-LLM needs it, since the embedded engine needs nothing."""
        return TensorRTLLM(self.spec).with_cold_prefill()
