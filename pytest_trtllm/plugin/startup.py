"""What happens before collection in a run that asks for accuracy tests."""

from __future__ import annotations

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
        _ = state.session.models.root, state.cases, state.own_checks
    _add_suites(config, state)
    if hasattr(config.option, "dist"):
        distribution.configure(config)
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(_Header(state))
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


class _Header:
    def __init__(self, state: State) -> None:
        self.state = state

    def pytest_report_header(self) -> list[str]:
        state = self.state
        names = {case.spec.backend for case in state.cases}
        if not (state.option("config") or state.model or state.config.getoption("trtllm_bundled")):
            names = {state.planner.backend or DEFAULT_BACKEND}
        backends = ", ".join(sorted({self._backend(name) for name in names}))
        references = state.settings.references[0]
        return [f"trtllm: backend {backends}, on {self._devices()}; references in {references}"]

    def _backend(self, name: str) -> str:
        if self.state.settings.launcher:
            return f"{name} (through the launcher)"
        try:
            return chosen_backend(name) + (" (by auto)" if name == "auto" else "")
        except ConfigError:
            return f"{name} (not installed)"

    def _devices(self) -> str:
        if self.state.option("url"):
            return "a server"
        with as_usage_error():
            names = [gpu.name for gpu in self.state.session.pool.gpus]
        return ", ".join(f"{names.count(n)} x {n}" for n in dict.fromkeys(names)) or "cpu"
