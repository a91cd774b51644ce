"""pytest in a command's own process, as it alone knows the project's settings and tests."""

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
    """A run with one of these plugins leaves the report of an earlier run alone."""

    __name__ = COMMAND


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.prog = "pytest-trtllm COMMAND"


def run(arguments: Sequence[str], *commands: Command) -> int:
    """As `python -m pytest`, which looks for its config file before it knows our flags."""
    words: list[str] = []
    for word in arguments:
        if words and words[-1] in options.WITH_VALUE and not word.startswith("-"):
            word = f"{words.pop()}={word}"
        words.append(word)
    sys.path.insert(0, str(Path.cwd()))
    return pytest.main(words, plugins=[plugin, sys.modules[__name__], *commands])


def with_settings(arguments: Sequence[str], action: Callable[[State], T]) -> T:
    return _WithSettings(action).ask(arguments)


def with_tests(arguments: Sequence[str], action: Callable[[State, list[pytest.Item]], T]) -> T:
    """`action` gets the selected tests, of which none runs."""
    return _WithTests(action).ask(arguments)


class _Question(Command):
    def __init__(self, action: Callable[..., Any]) -> None:
        self.action = action
        self.answers: list[Any] = []

    def ask(self, arguments: Sequence[str]) -> Any:
        status = run(arguments, self)
        if not self.answers:
            # pytest has said why.
            sys.exit(status or pytest.ExitCode.USAGE_ERROR)
        return self.answers[0]


class _WithSettings(_Question):
    @pytest.hookimpl(tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> int:
        options.check_spelling(config)
        if config.args_source == pytest.Config.ArgsSource.ARGS:
            raise pytest.UsageError(f"this command takes only flags, but got {config.args[0]!r}")
        with as_usage_error():
            self.answers.append(self.action(State.of(config)))
        return 0


class _WithTests(_Question):
    @pytest.hookimpl(tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> None:
        # So xdist starts no workers.
        config.option.collectonly, config.option.verbose = True, -1

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        # It would list the tests and count them; it stays to show what could not be collected.
        if not session.testsfailed:
            session.config.pluginmanager.unregister(name="terminalreporter")
        self.items, session.items = session.items, []

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        if session.testsfailed:
            raise pytest.UsageError("not all tests could be collected; fix the errors above")
        with as_usage_error():
            self.answers.append(self.action(State.of(session.config), self.items))
        return True
