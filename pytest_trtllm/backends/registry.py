"""Backends by name. Other packages add theirs by entry point."""

from __future__ import annotations

from importlib.metadata import entry_points
from pkgutil import resolve_name

from ..core.capabilities import BACKEND_GROUP, check_backend
from .base import Backend

_BUILT_IN = {
    "tensorrt-llm": "tensorrt_llm.backend:TensorRTLLMBackend",
    "transformers": "transformers.backend:TransformersBackend",
    "openai": "openai.backend:OpenAIBackend",
}


def backend_class(name: str) -> type[Backend]:
    if name in _BUILT_IN:
        return resolve_name(f"{__package__}.{_BUILT_IN[name]}")
    check_backend(name)
    return entry_points(group=BACKEND_GROUP)[name].load()
