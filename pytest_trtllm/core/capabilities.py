"""What pytest can know of a backend without importing its engine.

That is what the backend needs in order to run, which options give a task the engine feature that
it tests, and how `bisect` switches each feature off.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.metadata import entry_points
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, ClassVar

from .backend_registry import BACKEND_GROUP, registered_capabilities
from .backend_registry import BUILT_IN as BUILT_IN
from .backend_registry import DEFAULT_BACKEND as DEFAULT_BACKEND
from .backend_registry import EMBEDDED_BACKEND as EMBEDDED_BACKEND
from .backend_registry import SERVER_BACKEND as SERVER_BACKEND
from .backend_registry import check_backend as check_backend
from .errors import ConfigError

if TYPE_CHECKING:
    from .deployment import Deployment
    from .load_rounding import LoadRounding
    from .spec import LLMSpec

# As an option's value in a Feature, this means that the option is removed.
UNSET: Any = object()
# The path of an option in `LLMSpec.options`: its key, or its section and its key.
OptionPath = tuple[str, ...]
# For each quantisation recipe: the first GPU architecture (SM) that has kernels for it, and the
# later architectures that lack them.
Kernels = Mapping[str, tuple[int, tuple[int, ...]]]


@dataclass(frozen=True)
class Feature:
    """An engine feature that a configuration has switched on, and how to switch it off.

    Attributes:
        name: What reports call the feature, such as "CUDA graphs".
        fields: The values of the spec's fields that switch it off.
        options: The values of the spec's options that switch it off. UNSET removes an option.
    """

    name: str
    fields: Mapping[str, Any] = field(default_factory=dict)
    options: Mapping[OptionPath, Any] = field(default_factory=dict)


class Capabilities:
    """What a backend needs and offers for one spec. This base class has the defaults.

    pytest's own process imports a backend's subclass, so that subclass must import no engine.

    Attributes:
        title: The engine's name in messages.
        implementation: For a built-in backend, its Backend class as "module:Class" under
            pytest_trtllm.backends.
        pooling_implementation: The same for embedding models and rerankers, if it runs them.
        package: The importable module without which it cannot run, if there is one.
        stands_for: For an alias such as "auto", the backends that it may mean. The first that is
            installed is used.
        takes_url: Whether a spec may have a `url` or a `server` command.
        is_server: Whether the engine is a server. A spec then only declares what the engine does,
            on a machine that we know nothing of.
        needs_gpu: Whether it cannot run on a CPU.
        has_token_budget: Whether `max_num_tokens` bounds each forward pass, so that a prompt must
            fit in it or be chunked.
        runs_modelopt: Whether it runs ModelOpt's checkpoints in their own precision.
        weight_kernels: The GPU architectures that can run each recipe of weight quantisation.
        cache_kernels: The same for each format of the KV cache.
        standalone: The module of backends/standalone that runs this engine in a script written by
            `bisect`, if there is one.
    """

    title: ClassVar[str] = "The engine"
    implementation: ClassVar[str | None] = None
    pooling_implementation: ClassVar[str | None] = None
    package: ClassVar[str | None] = None
    stands_for: ClassVar[Sequence[str]] = ()
    takes_url: ClassVar[bool] = True
    is_server: ClassVar[bool] = False
    needs_gpu: ClassVar[bool] = False
    has_token_budget: ClassVar[bool] = False
    runs_modelopt: ClassVar[bool] = False
    weight_kernels: ClassVar[Kernels] = {}
    cache_kernels: ClassVar[Kernels] = {}
    standalone: ClassVar[str | None] = None

    def __init__(self, spec: LLMSpec) -> None:
        self.spec = spec

    @staticmethod
    def of(spec: LLMSpec) -> Capabilities:
        """Return the capabilities of the backend that the spec names, bound to that spec."""
        return capabilities_of(spec.backend)(spec)

    def check(self) -> None:
        """Raise ConfigError if this backend cannot run the spec. By default, accept every spec.

        This is called before any weights are fetched.
        """

    def rounding(self, deployment: Deployment) -> LoadRounding | None:
        """Return how the engine quantises plain weights at load, if it does and we know how.

        For a server this is only what to expect, until `EngineInfo.rounding` confirms it.
        """
        return None

    def shares_worker(self) -> bool:
        """Return whether another engine can load in the same worker process after this one.

        That needs an engine that frees its memory without the process exiting. The default is no.
        """
        return False

    def reuses_prefixes(self) -> bool:
        """Return whether prefix caching may be on for this spec. By default, assume that it is."""
        return True

    def with_prefix_reuse(self) -> LLMSpec:
        """Return the spec with prefix caching on, or unchanged if no option is needed or known."""
        return self.spec

    def without_prefix_reuse(self) -> LLMSpec:
        """Return the spec with prefix caching off, or unchanged if no option is needed or known."""
        return self.spec

    def with_cold_prefill(self) -> LLMSpec:
        """Return the spec on which a request for prompt logprobs reads nothing from the cache.

        By default, that takes switching prefix caching off.
        """
        return self.without_prefix_reuse()

    def with_cache_tokens(self, tokens: int) -> LLMSpec:
        """Return the spec with its KV cache limited to `tokens`, or unchanged if no option can."""
        return self.spec

    def with_guided_decoding(self) -> LLMSpec:
        """Return the spec with guided decoding on, or unchanged if no option is needed or known."""
        return self.spec

    def features(self, deployment: Deployment) -> Iterator[Feature]:
        """Yield the engine features that are on, by an option or by default, for `bisect` to try.

        This default treats each of the spec's options as a feature, switched off by removing it.
        """
        for key in self.spec.options:
            yield Feature(f"the option {key}", options={(key,): UNSET})

    def simplified(self) -> LLMSpec:
        """Return the spec without options that are pointless now that `bisect` has features off.

        By default, nothing is removed.
        """
        return self.spec


def capabilities_of(backend: str) -> type[Capabilities]:
    """Return the named backend's Capabilities class, or the base class if it registers none."""
    return registered_capabilities(backend) or Capabilities


def with_rounding(deployment: Deployment) -> Deployment:
    """Return the deployment with the rounding that its backend applies to the weights at load."""
    return replace(deployment, rounding=Capabilities.of(deployment.spec).rounding(deployment))


def chosen_backend(name: str) -> str:
    """Return the backend that `name` means here, which for "auto" is the first installed one.

    Raise ConfigError if the engine's package is not installed. The package is only looked for,
    because an import that fails later is no reason to fall back to another engine.
    """
    for candidate in capabilities_of(name).stands_for or [name]:
        capabilities = capabilities_of(candidate)
        if not capabilities.package or find_spec(capabilities.package):
            return candidate
    raise ConfigError(
        f"{capabilities.title} is not installed in the worker's environment. Install it, or point "
        "--trtllm-launcher at a Python that has it. To test the embedded engine instead, "
        "pass --trtllm-backend transformers"
    )


def engine_class(deployment: Deployment) -> Any:
    """Import and return the Backend subclass that runs the deployment's kind of model."""
    name = deployment.spec.backend
    if deployment.pooling:
        target = capabilities_of(name).pooling_implementation
        return resolve_name(f"pytest_trtllm.backends.{target}")
    return backend_class(name)


def backend_class(name: str) -> Any:
    """Import and return the Backend subclass of the named backend.

    This imports the engine, so only a worker calls it.
    """
    if name in BUILT_IN:
        return resolve_name(f"pytest_trtllm.backends.{capabilities_of(name).implementation}")
    check_backend(name)
    return entry_points(group=BACKEND_GROUP)[name].load()
