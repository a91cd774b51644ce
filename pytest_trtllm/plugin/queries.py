"""How `pytest-trtllm` asks pytest, which alone knows the settings and tests. Loaded by -p."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

import pytest

from ..commands.doctor import Doctor
from ..core.capabilities import DEFAULT_BACKEND
from ..core.errors import ConfigError, TrtllmError
from ..report.files import read_durations
from ..report.results import plain
from . import options, usage
from .state import State, as_usage_error
from .verbs import HIDDEN, VERBS, Verb
from .work import work_of


def pytest_addoption(parser: pytest.Parser) -> None:
    for name in HIDDEN:
        parser.addoption(f"--trtllm-{name}", help=argparse.SUPPRESS)


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> int | None:
    query, state = config.getoption("trtllm_query"), State.of(config)
    with as_usage_error():
        if query in VERBS:
            config.pluginmanager.register(Verb(state, VERBS[query]))
        elif query == "usage":
            config.pluginmanager.register(usage.Watch(state))
        elif query == "preview":
            config.pluginmanager.register(usage.Preview(state))
        elif query != "tests":
            return _without_tests(query, state)
    return None


def _without_tests(query: str, state: State) -> int:
    config = state.config
    if query == "whole run":
        usage.check_whole(state)
    if config.args_source == pytest.Config.ArgsSource.ARGS:
        raise pytest.UsageError("this command takes only flags, such as --trtllm-model MODEL")
    if query == "doctor":
        return _doctor(state)
    if query in ("references", "whole run"):
        _answer(config, usage.stock(state, bind=query == "references"))
    else:
        _answer(config, {"cache": state.settings.cache, "cache_size": state.settings.cache_size})
    return 0


def pytest_collection_finish(session: pytest.Session) -> None:
    if session.testsfailed or session.config.getoption("trtllm_query") != "tests":
        return
    state = State.of(session.config)
    with as_usage_error():
        for name in ("only", "shard"):
            if state.option(name):
                raise ConfigError(
                    f"a matrix divides the tests itself, so leave out {options.flag(name)}; "
                    "select with -m, -k or --trtllm-test-list"
                )
        # What is installed here says nothing of the machines that will run the jobs.
        work = work_of(state, session.items, lambda: DEFAULT_BACKEND)
        answer = {
            "tests": work,
            "others": len(session.items) - len(work),
            "durations": read_durations(state.option("durations")),
            "report": session.config.getoption("trtllm_report") or state.option("report"),
            "notes": state.notes,
        }
    _answer(session.config, answer)


def _answer(config: pytest.Config, answer: dict[str, Any]) -> None:
    Path(config.getoption("trtllm_answer")).write_text(json.dumps(plain(answer)))


def _doctor(state: State) -> int:
    with as_usage_error():
        doctor = Doctor(state.session)
    doctor.describe_machine()
    try:
        asked = state.model or options.on_command_line(state.config, "config")
        cases = [state.planner.case(row) for row in state.rows] if asked else []
    except TrtllmError as error:
        doctor.complain("configuration", error)
        return pytest.ExitCode.USAGE_ERROR
    doctor.examine(cases)
    return pytest.ExitCode.OK if doctor.healthy else pytest.ExitCode.TESTS_FAILED
