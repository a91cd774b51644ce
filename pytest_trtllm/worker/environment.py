"""Which backend this interpreter will use. Asking imports no engine."""

from __future__ import annotations

from importlib.util import find_spec

from ..core.capabilities import capabilities_of
from ..core.errors import ConfigError


def chosen_backend(name: str) -> str:
    """Resolve "auto" by what is installed. An import that fails later is no reason to fall back."""
    for candidate in capabilities_of(name).stands_for or [name]:
        stated = capabilities_of(candidate)
        if not stated.package or find_spec(stated.package):
            return candidate
    raise ConfigError(
        f"{stated.title} is not installed in the worker's environment. Install it, or point "
        "--trtllm-launcher at a Python that has it. To test the embedded engine instead, "
        "pass --trtllm-backend transformers"
    )
