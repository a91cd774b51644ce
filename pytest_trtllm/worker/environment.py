"""Which backend this interpreter will use. Asking imports no engine."""

from __future__ import annotations

from importlib.util import find_spec

from ..core.errors import ConfigError


def chosen_backend(name: str) -> str:
    """Resolve "auto" by what is installed. An import that fails later is no reason to fall back."""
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
