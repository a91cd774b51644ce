"""What happens before collection in a run that asks for accuracy tests."""

from __future__ import annotations

import sys
from collections import Counter

import pytest

from ..core.capabilities import DEFAULT_BACKEND, chosen_backend
from ..core.errors import ConfigError
from ..store.bundled import bundled
from . import distribution
from .reporter import Reporter
from .state import State, as_usage_error


def configure(config: pytest.Config) -> None:
    state = State.of(config)
    with as_usage_error():
        # Here a mistake is one clear line; in an xdist worker it would be a traceback each.
        _ = state.session.models.root, state.cases
    _add_suites(config, state)
    if hasattr(config.option, "dist"):
        distribution.configure(config)
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(sys.modules[__name__])
        Reporter.of(config)


def _add_suites(config: pytest.Config, state: State) -> None:
    """A config names suites, which a project that installed us does not have among its files."""
    suites = bundled("suites")
    named = state.option("config") or state.option("model")
    default_paths = config.args_source != pytest.Config.ArgsSource.ARGS
    if config.getoption("trtllm_bundled"):
        if not default_paths:
            raise pytest.UsageError(
                f"`pytest-trtllm run` takes no test paths, but got {config.args[0]!r}; use pytest"
            )
        config.args[:] = [str(suites)]
    elif named and default_paths:
        paths = [(config.invocation_params.dir / path).resolve() for path in config.args]
        if suites not in paths:
            config.args.append(str(suites))


def pytest_report_header(config: pytest.Config) -> str:
    state = State.of(config)
    names = {case.spec.backend for case in state.cases}
    if not (state.option("config") or state.model or config.getoption("trtllm_bundled")):
        names = {state.planner.backend or DEFAULT_BACKEND}
    backends = ", ".join(sorted({_backend(state, name) for name in names}))
    references = state.settings.references[0]
    return f"trtllm: backend {backends}, on {_devices(state)}; references in {references}"


def _backend(state: State, name: str) -> str:
    if state.settings.launcher:
        return f"{name} (through the launcher)"
    try:
        return chosen_backend(name) + (" (by auto)" if name == "auto" else "")
    except ConfigError:
        return f"{name} (not installed)"


@as_usage_error()
def _devices(state: State) -> str:
    if state.option("url"):
        return "a server"
    counts = Counter(gpu.name for gpu in state.session.pool.gpus)
    return ", ".join(f"{count} x {name}" for name, count in counts.items()) or "cpu"
