"""Backends by name. Other packages add theirs by entry point."""

from __future__ import annotations

from importlib import import_module
from importlib.metadata import entry_points

from ..core import validation as check
from ..core.spec import BACKEND_GROUP
from .base import Backend

_BUILT_IN = {
    "tensorrt-llm": ("tensorrt_llm.backend", "TensorRTLLMBackend"),
    "transformers": ("transformers.backend", "TransformersBackend"),
    "openai": ("openai.backend", "OpenAIBackend"),
}


def backend_class(name: str) -> type[Backend]:
    if name in _BUILT_IN:
        module, attribute = _BUILT_IN[name]
        return getattr(import_module(f"{__package__}.{module}"), attribute)
    outside = {entry.name: entry for entry in entry_points(group=BACKEND_GROUP)}
    check.one_of("backend", name, {*_BUILT_IN, *outside})
    return outside[name].load()
