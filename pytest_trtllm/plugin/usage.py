"""pytest's side of `pytest-trtllm references`: what is stored where, and what a run reads."""

from __future__ import annotations

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from ..commands.inventory.demand import wanted_by
from ..core.errors import ConfigError
from ..report.results import plain
from ..store.bundled import bundled
from ..store.files import write_atomically
from ..store.project import configs_in, own_tests_in
from . import options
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
_OF_ONE_RUN = ("model", "checkpoint", "suites", "dtype", "tp", "pp", "options", "prompts")


def stock(state: State, *, bind: bool) -> dict[str, Any]:
    """The folders, and all in the project that could use them."""
    config, asked = state.config, state.option("config") or state.model
    named = config.getini("trtllm_config")
    setting = [config.inipath.parent / named] if named and config.inipath else []
    return {
        "root": state.root,
        "folders": state.settings.references,
        "config": None if state.model else state.option("config"),
        "configs": [*setting, *configs_in(state.root)],
        "own_tests": own_tests_in(state.root, config.getini("python_files")),
        "wanted": wanted_by(state.session, state.cases if asked and bind else []),
    }


def check_whole(state: State) -> None:
    """Before a run that is to show what is unused."""
    config = state.config
    given = [flag for name, flag in _NARROWING.items() if config.getoption(name, None)]
    given += [options.flag(n) for n in ("only", "shard", "test_list") if state.option(n)]
    given += [options.flag(n) for n in _OF_ONE_RUN if options.on_command_line(config, n)]
    given += ["a test path"] if config.args_source == pytest.Config.ArgsSource.ARGS else []
    if given:
        raise ConfigError(
            f"only a whole run shows what is unused, and {given[0]} leaves tests out; "
            "drop it, from addopts too"
        )
    _check_reads_only(state)
    folder = state.settings.references[0].resolve()
    if folder == bundled("references").resolve():
        raise ConfigError(f"{folder} holds the bundled references, which are never pruned")
    if not folder.is_relative_to(state.root.resolve()):
        raise ConfigError(
            f"{folder} is outside the project, so others may use it; remove its files yourself"
        )


def _check_reads_only(state: State) -> None:
    for name in ("record", "accept"):
        if state.option(name):
            raise ConfigError(f"this command stores nothing; leave out {options.flag(name)}")


class Preview:
    """Accepts into a scratch folder ahead of the real ones, and leaves the results beside it."""

    def __init__(self, state: State) -> None:
        _check_reads_only(state)
        self.state, self.folders = state, state.settings.references
        self.scratch = Path(state.config.getoption("trtllm_answer"))
        state.settings = replace(
            state.settings, accept=True, references=[self.scratch, *self.folders]
        )

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self) -> None:
        if not hasattr(self.state.config, "workerinput"):
            write_atomically(
                self.scratch / "results.json", Reporter.of(self.state.config).run.to_json()
            )
            write_atomically(self.scratch / "folders.json", json.dumps(plain(self.folders)))


class Watch:
    """Each process, xdist's too, leaves a file of what it collected, passed and read."""

    def __init__(self, state: State) -> None:
        self.state = state
        self.seen: dict[str, list[str]] = {"passed": [], "skipped": []}

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [item for item in items if PLANNED in item.stash]

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.skipped:
            self.seen["skipped"].append(report.nodeid)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" and report.passed:
            self.seen["passed"].append(report.nodeid)

    def pytest_sessionfinish(self) -> None:
        ours = [item for item in self.state.collected if PLANNED in item.stash]
        results = [result for item in ours for result in item.stash[PLANNED].results]
        seen = self.seen | {
            "backends": [result.backend for result in results if result.backend],
            "tests": [item.nodeid for item in ours],
            "test_files": [str(item.path) for item in ours],
            "files": list(map(str, self.state.session.references.used)),
        }
        folder = Path(self.state.config.getoption("trtllm_answer"))
        (folder / f"{os.getpid()}.json").write_text(json.dumps(seen))
