"""Backends by name. Other packages add theirs to the entry-point group below."""

from __future__ import annotations

from importlib import import_module
from importlib.metadata import entry_points
from importlib.util import find_spec

from ..core import validation as check
from ..core.errors import ConfigError
from .base import Backend

GROUP = "pytest_trtllm.backends"
_BUILT_IN = {
    "tensorrt-llm": ("tensorrt_llm.backend", "TensorRTLLMBackend"),
    "transformers": ("transformers.backend", "TransformersBackend"),
    "openai": ("openai.backend", "OpenAIBackend"),
}


def chosen(name: str) -> str:
    """Resolve "auto" by what is installed here. An import that fails later is no fallback."""
    installed = find_spec("tensorrt_llm") is not None
    if name == "auto":
        return "tensorrt-llm" if installed else "transformers"
    if name == "tensorrt-llm" and not installed:
        raise ConfigError(
            "TensorRT-LLM is not installed in the worker's environment. Install it, or point "
            "--trtllm-launcher at a Python that has it. To test the embedded engine instead, "
            "pass --trtllm-backend transformers"
        )
    return name


def backend_class(name: str) -> type[Backend]:
    if name in _BUILT_IN:
        module, attribute = _BUILT_IN[name]
        return getattr(import_module(f"{__package__}.{module}"), attribute)
    outside = {entry.name: entry for entry in entry_points(group=GROUP)}
    check.one_of("backend", name, {*_BUILT_IN, *outside})
    return outside[name].load()
