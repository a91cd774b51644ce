"""Running pytest inside a command, as only pytest knows the project's settings and tests."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import pytest

from .. import plugin
from . import options
from .early import COMMAND
from .state import State, as_usage_error

T = TypeVar("T")
BUNDLED = "--trtllm-bundled"


class Command:
    """The base of the plugins by which a command hooks into its own run of pytest.

    A run with such a plugin leaves the report of an earlier run alone.
    """

    __name__ = COMMAND


def pytest_addoption(parser: pytest.Parser) -> None:
    """Make pytest's usage messages name our command in place of pytest."""
    parser.prog = "pytest-trtllm COMMAND"


def run(arguments: Sequence[str], *commands: Command) -> int:
    """Run pytest in this process, as `python -m pytest` would, and return its exit status.

    Each of our flags is joined to its value with "=". pytest looks for its config file before it
    knows our flags, and would take a separate value for a test path.
    """
    words: list[str] = []
    for word in arguments:
        if words and words[-1] in options.WITH_VALUE and not word.startswith("-"):
            word = f"{words.pop()}={word}"
        words.append(word)
    sys.path.insert(0, str(Path.cwd()))
    return pytest.main(words, plugins=[plugin, sys.modules[__name__], *commands])


def with_settings(arguments: Sequence[str], action: Callable[[State], T]) -> T:
    """Have pytest parse the arguments and its config file, and return `action(state)`.

    No tests are collected.
    """
    return _WithSettings(action).ask(arguments)


def with_tests(arguments: Sequence[str], action: Callable[[State, list[pytest.Item]], T]) -> T:
    """Have pytest collect and select the tests, and return `action(state, tests)`. None runs."""
    return _WithTests(action).ask(arguments)


class _Question(Command):
    """A plugin that calls `action` at some point of a pytest run, and keeps what it returns."""

    def __init__(self, action: Callable[..., Any]) -> None:
        self.action = action
        self.answers: list[Any] = []

    def ask(self, arguments: Sequence[str]) -> Any:
        """Run pytest and return the action's result, or exit if pytest stopped before it."""
        status = run(arguments, self)
        if not self.answers:
            # pytest has printed why.
            sys.exit(status or pytest.ExitCode.USAGE_ERROR)
        return self.answers[0]


class _WithSettings(_Question):
    """A plugin that calls its action once pytest has parsed the options, and then ends the run."""

    @pytest.hookimpl(tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> int:
        """Call the action in place of pytest's session, and return exit status 0."""
        options.check_spelling(config)
        if config.args_source == pytest.Config.ArgsSource.ARGS:
            raise pytest.UsageError(f"this command takes only flags, but got {config.args[0]!r}")
        with as_usage_error():
            self.answers.append(self.action(State.of(config)))
        return 0


class _WithTests(_Question):
    """A plugin that calls its action with the selected tests, in place of running them."""

    @pytest.hookimpl(tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> None:
        """Switch pytest to collecting only, so that xdist starts no workers."""
        config.option.collectonly, config.option.verbose = True, -1

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """Take the selected tests from the session, and silence pytest unless collection failed."""
        # The terminal reporter would list and count the tests.
        if not session.testsfailed:
            session.config.pluginmanager.unregister(name="terminalreporter")
        self.items, session.items = session.items, []

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        """Call the action in place of running the tests, or fail if any could not be collected."""
        if session.testsfailed:
            raise pytest.UsageError("not all tests could be collected; fix the errors above")
        with as_usage_error():
            self.answers.append(self.action(State.of(session.config), self.items))
        return True
