"""Commands that let pytest select the tests, and then do something else than run them."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import pytest

from ..commands.bisect.command import main as bisect
from ..commands.selfcheck import main as selfcheck
from ..core.errors import ConfigError
from ..runner.cases import Case
from ..runner.checker import Checker
from . import options
from .state import PLANNED, State, as_usage_error

# Flags that only the command passes, each with a value.
HIDDEN = ("query", "answer", "faults", "script")
Action = Callable[[pytest.Config, Checker, Sequence[Case]], int]


def _selfcheck(config: pytest.Config, checker: Checker, cases: Sequence[Case]) -> int:
    named = (config.getoption("trtllm_faults") or "").split(",")
    faults = [name.strip() for name in named if name.strip()]
    return selfcheck(checker, cases, sys.stdout, faults)


def _bisect(config: pytest.Config, checker: Checker, cases: Sequence[Case]) -> int:
    script = config.getoption("trtllm_script")
    return bisect(checker, cases, sys.stdout, script and Path(script))


VERBS: dict[str, Action] = {"selfcheck": _selfcheck, "bisect": _bisect}


class Verb:
    def __init__(self, state: State, action: Action) -> None:
        self.state = state
        self.action = action
        self.status: int | None = None
        self._cases: list[Case] = []
        # So xdist starts no workers, and the report of the run under study is left alone.
        state.config.option.collectonly = True
        state.config.option.verbose = -1

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        # It would list the tests and count them; it stays to show what could not be collected.
        if not session.testsfailed:
            self.state.config.pluginmanager.unregister(name="terminalreporter")
            self._cases = [
                case
                for item in session.items
                if PLANNED in item.stash and (case := item.stash[PLANNED].case) and case.task
            ]
            session.items.clear()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        if session.testsfailed:
            return None
        with as_usage_error():
            if self.state.option("accept"):
                raise ConfigError("this command changes no baseline; leave out --trtllm-accept")
            if not self._cases:
                raise ConfigError(
                    "no test is selected; `pytest-trtllm run --collect-only` lists them"
                )
            checker = replace(self.state.checker, record_command=record_command(self.state))
            self.status = self.action(self.state.config, checker, self._cases)
        return True

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self.status is not None:
            session.exitstatus = self.status


def record_command(state: State) -> str:
    """Without what the command added to the user's words."""
    words = shlex.split(state.command("--trtllm-record"))
    hidden, kept = [options.flag(name) for name in HIDDEN], list[str]()
    for before, word in zip(["", *words], words, strict=False):
        if before == "-p" and word.startswith("pytest_trtllm."):
            kept.pop()
        elif before not in hidden and word.partition("=")[0] not in hidden:
            kept.append(word)
    return shlex.join(kept)
