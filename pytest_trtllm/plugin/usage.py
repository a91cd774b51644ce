"""The side of `pytest-trtllm references` that needs pytest.

For pruning, this module is also a plugin that notes which references the tests read. It is imported
before pytest starts, hence PYTEST_DONT_REWRITE.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import pytest

from ..commands.inventory import ProjectFiles
from ..commands.inventory.pruning import ObservedRun
from ..core.errors import ConfigError
from ..store.project import configs_in, tests_using_references
from . import driver, options
from .reporter import Reporter
from .state import PLANNED, State

# pytest's flags that leave tests out, by the names under which it stores their values.
_NARROWING = {
    "keyword": "-k",
    "markexpr": "-m",
    "deselect": "--deselect",
    "ignore": "--ignore",
    "ignore_glob": "--ignore-glob",
    "lf": "--last-failed",
    "stepwise": "--stepwise",
    "collectonly": "--collect-only",
    "setuponly": "--setup-only",
    "setupplan": "--setup-plan",
}


def stock(state: State) -> ProjectFiles:
    """Return where the project keeps its references, its configs and its own tests."""
    config = state.config
    configs = list(configs_in(state.root))
    configured = config.getini("trtllm_config")
    if configured and config.inipath:
        configs.insert(0, config.inipath.parent / configured)
    return ProjectFiles(
        root=state.root,
        folders=state.settings.references,
        config=None if state.model else state.option("config"),
        configs=configs,
        own_tests=tests_using_references(state.root, config.getini("python_files")),
    )


def stock_of_whole_run(state: State) -> ProjectFiles:
    """Return where the project keeps its references, configs and tests, for pruning.

    Raise ConfigError if a flag leaves tests out or writes references, as only a whole run that
    changes nothing shows what is unused.
    """
    config = state.config
    narrowing = [flag for name, flag in _NARROWING.items() if config.getoption(name, None)]
    for name in ("only", "shard", "test_list"):
        if state.option(name):
            narrowing.append(options.flag(name))
    for name in ("model", *options.OF_THE_MODEL):
        if options.on_command_line(config, name):
            narrowing.append(options.flag(name))
    if narrowing:
        raise ConfigError(
            f"only a whole run shows what is unused, and {narrowing[0]} leaves tests out; "
            "drop it, from addopts too"
        )
    state.refuse_writing_flags()
    return stock(state)


def watch(arguments: Sequence[str]) -> ObservedRun:
    """Run only our tests under pytest, and return their outcome and the references they read.

    This module is passed with -p, so that its hooks reach xdist's workers too.
    """
    watcher = _Watcher()
    watcher.watched.status = driver.run(["-p", __name__, *arguments], watcher)
    return watcher.watched


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Drop every test that does not use our fixtures."""
    items[:] = [item for item in items if PLANNED in item.stash]


@pytest.hookimpl(tryfirst=True)
def pytest_sessionfinish(session: pytest.Session) -> None:
    """Leave this process's collected tests, and the references that it read, for the watcher."""
    state = State.of(session.config)
    paths_by_test = {
        item.nodeid: str(item.path) for item in state.collected if PLANNED in item.stash
    }
    files_read = list(map(str, state.session.references.used))
    vars(session.config).setdefault("workeroutput", {})["trtllm"] = paths_by_test, files_read


class _Watcher(driver.Command):
    """The plugin that gathers, from every process of a run, which references were read."""

    def __init__(self) -> None:
        self.watched = ObservedRun()

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        """Note a module that was skipped at collection, whose tests may use references."""
        if report.skipped:
            self.watched.skipped.append(report.nodeid)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        """Add the tests that a finished process collected, and the references that it read."""
        tests, read = getattr(node, "workeroutput", {}).get("trtllm", ({}, []))
        self.watched.tests |= tests
        self.watched.read += read

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        """Add what this process itself collected and read, and the run's results."""
        self.pytest_testnodedown(session.config)
        self.watched.run = Reporter.of(session.config).run
