"""What can be known of a backend before its engine is imported, and how it meets a need."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import entry_points
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, ClassVar

from . import validation as check
from .errors import ConfigError

if TYPE_CHECKING:
    from .deployment import Deployment
    from .spec import LLMSpec

# Other packages register a Backend in the first group and, if they like, Capabilities in the other.
BACKEND_GROUP = "pytest_trtllm.backends"
CAPABILITIES_GROUP = "pytest_trtllm.capabilities"
# Ours are not entry points, as workers run where we are not installed.
BUILT_IN = {
    "auto": "auto:Auto",
    "tensorrt-llm": "tensorrt_llm.capabilities:TensorRTLLM",
    "transformers": "transformers.capabilities:Embedded",
    "openai": "openai.capabilities:Server",
}
DEFAULT_BACKEND, EMBEDDED_BACKEND, SERVER_BACKEND = "tensorrt-llm", "transformers", "openai"

UNSET: Any = object()
Place = tuple[str, ...]
# By recipe: the first GPU architecture that has it, and the later ones that lack it.
Kernels = Mapping[str, tuple[int, tuple[int, ...]]]


@dataclass(frozen=True)
class Feature:
    """`fields` of the spec and `options` hold the values that switch it off."""

    name: str
    fields: Mapping[str, Any] = field(default_factory=dict)
    options: Mapping[Place, Any] = field(default_factory=dict)


class Capabilities:
    """The defaults. A backend's subclass is imported by pytest itself, so it imports no engine."""

    title: ClassVar[str] = "The engine"
    # Its Backend under pytest_trtllm.backends, if it is one of ours.
    implementation: ClassVar[str | None] = None
    # The module without which it cannot run.
    package: ClassVar[str | None] = None
    # The backends of which the first that is installed is meant.
    stands_for: ClassVar[Sequence[str]] = ()
    takes_url: ClassVar[bool] = True
    # Then a spec only declares what the engine does, on a machine that we do not know.
    is_server: ClassVar[bool] = False
    needs_gpu: ClassVar[bool] = False
    # max_num_tokens bounds each step, so a prompt must fit in it or be chunked.
    has_token_budget: ClassVar[bool] = False
    # It runs ModelOpt's checkpoints in their own precision.
    runs_modelopt: ClassVar[bool] = False
    weight_kernels: ClassVar[Kernels] = {}
    cache_kernels: ClassVar[Kernels] = {}
    # The module of backends/standalone that runs it in a reproducing script.
    standalone: ClassVar[str | None] = None

    def __init__(self, spec: LLMSpec) -> None:
        self.spec = spec

    @staticmethod
    def of(spec: LLMSpec) -> Capabilities:
        return capabilities_of(spec.backend)(spec)

    def check(self) -> None:
        """Refuse what cannot work, before any weights are fetched."""

    def shares_worker(self) -> bool:
        """Whether it gives back its memory without an exit, so that another can load after it."""
        return False

    def reuses_prefixes(self) -> bool:
        return True

    # Each need gives the spec that meets it, or the same spec where no option would.

    def with_prefix_reuse(self) -> LLMSpec:
        return self.spec

    def without_prefix_reuse(self) -> LLMSpec:
        return self.spec

    def with_cache_tokens(self, tokens: int) -> LLMSpec:
        return self.spec

    def with_guided_decoding(self) -> LLMSpec:
        return self.spec

    def features(self, deployment: Deployment) -> Iterator[Feature]:
        """What its options and its defaults have switched on."""
        for key in self.spec.options:
            yield Feature(f"the option {key}", options={(key,): UNSET})

    def simplified(self) -> LLMSpec:
        """Without the options that serve no purpose once features are off."""
        return self.spec


@cache
def capabilities_of(backend: str) -> type[Capabilities]:
    if backend in BUILT_IN:
        return resolve_name(f"pytest_trtllm.backends.{BUILT_IN[backend]}")
    stated = entry_points(group=CAPABILITIES_GROUP)
    return stated[backend].load() if backend in stated.names else Capabilities


def check_backend(name: Any) -> None:
    if name not in list(BUILT_IN):
        check.one_of("backend", name, {*BUILT_IN, *entry_points(group=BACKEND_GROUP).names})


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


def backend_class(name: str) -> Any:
    """This imports the engine, so only a worker calls it."""
    if name in BUILT_IN:
        return resolve_name(f"pytest_trtllm.backends.{capabilities_of(name).implementation}")
    check_backend(name)
    return entry_points(group=BACKEND_GROUP)[name].load()
