"""The names of the backends, and where the classes of each one are registered."""

from __future__ import annotations

from functools import cache
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import Any

from . import validation as check
from .errors import ConfigError

# Other packages register a Backend in the first entry point group and, if they like, a subclass of
# Capabilities in the second.
BACKEND_GROUP = "pytest_trtllm.backends"
CAPABILITIES_GROUP = "pytest_trtllm.capabilities"

# Each built-in backend's Capabilities class, under pytest_trtllm.backends. These are not entry
# points, because a worker may run in an environment where this package is not installed.
BUILT_IN = {
    "auto": "auto:Auto",
    "tensorrt-llm": "tensorrt_llm.capabilities:TensorRTLLM",
    "transformers": "transformers.capabilities:Embedded",
    "openai": "openai.capabilities:Server",
}
DEFAULT_BACKEND = "tensorrt-llm"
EMBEDDED_BACKEND = "transformers"
SERVER_BACKEND = "openai"
# Users look for a backend under these engines' names, but all are reached by their URL.
_SERVERS = ("vllm", "sglang", "llama.cpp", "llama-cpp", "llamacpp", "trtllm-serve")


@cache
def registered_capabilities(backend: str) -> Any:
    """Import and return the Capabilities subclass of the named backend, or None if it has none."""
    if backend in BUILT_IN:
        return resolve_name(f"pytest_trtllm.backends.{BUILT_IN[backend]}")
    registered = entry_points(group=CAPABILITIES_GROUP)
    return registered[backend].load() if backend in registered.names else None


def takes_url(backend: str) -> bool:
    """Return whether a spec for the named backend may have a server's URL or command.

    A backend that registers no capabilities may.
    """
    capabilities = registered_capabilities(backend)
    return capabilities is None or capabilities.takes_url


def is_server(backend: str) -> bool:
    """Return whether the named backend is known to reach its engine over HTTP."""
    capabilities = registered_capabilities(backend)
    return capabilities is not None and capabilities.is_server


def check_backend(name: Any) -> None:
    """Raise ConfigError unless `name` is a built-in backend or one that a package registers."""
    # A list, as `name` comes from a user's file and may not be hashable.
    if name in list(BUILT_IN):
        return
    backends = {*BUILT_IN, *entry_points(group=BACKEND_GROUP).names}
    if str(name).lower() in _SERVERS and name not in backends:
        raise ConfigError(
            f"unknown backend {name!r}. That engine is tested as a server: start it, leave the "
            "backend out, and give its address as a row's `url` or as in "
            "--trtllm-url http://localhost:8000"
        )
    check.one_of("backend", name, backends)
