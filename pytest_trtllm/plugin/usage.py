"""pytest's side of `pytest-trtllm references`. As a plugin, for pruning. PYTEST_DONT_REWRITE"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import pytest

from ..commands.inventory import Stock
from ..commands.inventory.pruning import Watched
from ..core.errors import ConfigError
from ..store.project import configs_in, own_tests_in
from . import driver, options
from .reporter import Reporter
from .state import PLANNED, State

# By pytest's name for each flag's value.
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


def stock(state: State) -> Stock:
    config, named = state.config, state.config.getini("trtllm_config")
    setting = [config.inipath.parent / named] if named and config.inipath else []
    return Stock(
        root=state.root,
        folders=state.settings.references,
        config=None if state.model else state.option("config"),
        configs=[*setting, *configs_in(state.root)],
        own_tests=own_tests_in(state.root, config.getini("python_files")),
    )


def stock_of_whole_run(state: State) -> Stock:
    config, of_one_run = state.config, ("model", *options.OF_THE_MODEL)
    given = [flag for name, flag in _NARROWING.items() if config.getoption(name, None)]
    given += [options.flag(n) for n in ("only", "shard", "test_list") if state.option(n)]
    given += [options.flag(n) for n in of_one_run if options.on_command_line(config, n)]
    if given:
        raise ConfigError(
            f"only a whole run shows what is unused, and {given[0]} leaves tests out; "
            "drop it, from addopts too"
        )
    state.check_reads_only()
    return stock(state)


def watch(arguments: Sequence[str]) -> Watched:
    """Run our tests alone. By -p, the hooks of this module reach xdist's workers too."""
    watcher = _Watcher()
    watcher.watched.status = driver.run(["-p", __name__, *arguments], watcher)
    return watcher.watched


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    items[:] = [item for item in items if PLANNED in item.stash]


@pytest.hookimpl(tryfirst=True)
def pytest_sessionfinish(session: pytest.Session) -> None:
    state = State.of(session.config)
    ours = {item.nodeid: str(item.path) for item in state.collected if PLANNED in item.stash}
    read = list(map(str, state.session.references.used))
    vars(session.config).setdefault("workeroutput", {})["trtllm"] = ours, read


class _Watcher(driver.Command):
    def __init__(self) -> None:
        self.watched = Watched()

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self.watched.skipped += [report.nodeid] * report.skipped

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        tests, read = getattr(node, "workeroutput", {}).get("trtllm", ({}, []))
        self.watched.tests |= tests
        self.watched.read += read

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self.pytest_testnodedown(session.config)
        self.watched.run = Reporter.of(session.config).run
