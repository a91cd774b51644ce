"""Accuracy regression tests for TensorRT-LLM.

Every pytest run in the environment imports this module, so the public names load on first use.
The commands import it before they start pytest, which would warn of that: PYTEST_DONT_REWRITE.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .core.generation import Adapter as Adapter
    from .core.generation import GenerationOutput as GenerationOutput
    from .core.generation import Request as Request
    from .core.sampling import OutputConfig as OutputConfig
    from .core.sampling import SamplingConfig as SamplingConfig
    from .core.spec import LLMSpec as LLMSpec
    from .core.verdict import Verdict as Verdict
    from .llmapi.futures import RequestOutput as RequestOutput
    from .llmapi.llm import LLM as LLM
    from .llmapi.settings import CudaGraphConfig as CudaGraphConfig
    from .llmapi.settings import GuidedDecodingParams as GuidedDecodingParams
    from .llmapi.settings import KvCacheConfig as KvCacheConfig
    from .llmapi.settings import LoraConfig as LoraConfig
    from .llmapi.settings import LoRARequest as LoRARequest
    from .llmapi.settings import SamplingParams as SamplingParams
    from .llmapi.texts import similar as similar
    from .llmapi.texts import similarity_score as similarity_score
    from .store.adapters import make_adapter as make_adapter
    from .tasks.audit.task import Audit as Audit
    from .tasks.benchmarks.custom import Benchmark as Benchmark
    from .tasks.benchmarks.summarization import Summarization as Summarization
    from .tasks.drift.prompts import Drift as Drift
    from .tasks.similarity.task import Similarity as Similarity

_HOMES = {
    "Adapter": "core.generation",
    "Audit": "tasks.audit.task",
    "Benchmark": "tasks.benchmarks.custom",
    "CudaGraphConfig": "llmapi.settings",
    "Drift": "tasks.drift.prompts",
    "GenerationOutput": "core.generation",
    "GuidedDecodingParams": "llmapi.settings",
    "KvCacheConfig": "llmapi.settings",
    "LLM": "llmapi.llm",
    "LLMSpec": "core.spec",
    "LoRARequest": "llmapi.settings",
    "LoraConfig": "llmapi.settings",
    "OutputConfig": "core.sampling",
    "Request": "core.generation",
    "RequestOutput": "llmapi.futures",
    "SamplingConfig": "core.sampling",
    "SamplingParams": "llmapi.settings",
    "Similarity": "tasks.similarity.task",
    "Summarization": "tasks.benchmarks.summarization",
    "Verdict": "core.verdict",
    "make_adapter": "store.adapters",
    "similar": "llmapi.texts",
    "similarity_score": "llmapi.texts",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
