"""What happens before collection in a run that asks for accuracy tests."""

from __future__ import annotations

import atexit
import gc
import sys
from collections import Counter

import pytest

from ..core.capabilities import DEFAULT_BACKEND, chosen_backend
from ..core.errors import ConfigError
from ..store.bundled import bundled
from . import distribution
from .reporter import Reporter
from .state import State, as_usage_error

# The manual gives a project's config this name.
_USUAL_CONFIG = "accuracy.yaml"


def configure(config: pytest.Config) -> None:
    """Read the config, add the bundled suites to the test paths, and set up xdist and reports."""
    state = State.of(config)
    with as_usage_error():
        # Here a mistake is one clear line; in an xdist worker it would be a traceback each.
        _ = state.session.models.root, state.cases
    _add_suites(config, state)
    # Python would otherwise search all that we imported for garbage, several times as it exits.
    atexit.register(gc.freeze)
    if hasattr(config.option, "dist"):
        distribution.configure(config)
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(sys.modules[__name__])
        Reporter.of(config)


def _add_suites(config: pytest.Config, state: State) -> None:
    """Add the bundled suites' folder to pytest's test paths, if the run asks for suites.

    A config names suites, which a project that installed us does not have among its own files.
    """
    suites = bundled("suites")
    names_models = state.option("config") or state.option("model")
    has_default_paths = config.args_source != pytest.Config.ArgsSource.ARGS
    if config.getoption("trtllm_bundled"):
        if not has_default_paths:
            raise pytest.UsageError(
                f"`pytest-trtllm run` takes no test paths, but got {config.args[0]!r}; use pytest"
            )
        if not names_models and (config.invocation_params.dir / _USUAL_CONFIG).is_file():
            # The bundled config would pass, and be taken for a pass of the project's models.
            raise pytest.UsageError(
                f"no config was named, but this folder has {_USUAL_CONFIG}; to test its models, "
                f"add --trtllm-config {_USUAL_CONFIG}"
            )
        config.args[:] = [str(suites)]
    elif names_models and has_default_paths:
        paths = [(config.invocation_params.dir / path).resolve() for path in config.args]
        if suites not in paths:
            config.args.append(str(suites))


def pytest_report_header(config: pytest.Config) -> str:
    """Return our lines of pytest's header, which name the backends, devices and references."""
    state = State.of(config)
    names = {case.spec.backend for case in state.cases if not case.task or case.task.needs_engine}
    names_models = state.option("config") or state.model
    if not (names_models or config.getoption("trtllm_bundled")):
        names = {state.planner.backend or DEFAULT_BACKEND}
    backends = ", ".join(sorted({_describe_backend(state, name) for name in names}))
    references = state.settings.references[0]
    devices = _describe_devices(state)
    engines = f"backend {backends}" if backends else "checking files with no engine"
    header = f"trtllm: {engines}, on {devices}; references in {references}"
    if config.getoption("trtllm_bundled") and not names_models:
        header += (
            "\ntrtllm: testing the small public models of the bundled quick.yaml, which takes "
            "minutes; name your own with --trtllm-config or --trtllm-model"
        )
    return header


def _describe_backend(state: State, name: str) -> str:
    """Return a backend's name for the header, with how it was chosen or that it is missing."""
    if state.settings.launcher:
        return f"{name} (through the launcher)"
    try:
        chosen = chosen_backend(name)
    except ConfigError:
        return f"{name} (not installed)"
    return f"{chosen} (by auto)" if name == "auto" else chosen


@as_usage_error()
def _describe_devices(state: State) -> str:
    """Return what the engines run on, for the header: "2 x NVIDIA H100", "cpu" or "a server"."""
    if state.option("url"):
        return "a server"
    counts = Counter(gpu.name for gpu in state.session.pool.gpus)
    return ", ".join(f"{count} x {name}" for name, count in counts.items()) or "cpu"
