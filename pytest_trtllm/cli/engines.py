"""The commands that load engines: `run`, `doctor`, `selfcheck` and `bisect`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ..commands import selfcheck as fault_planting
from ..commands.bisect import command as bisection
from ..commands.doctor import Doctor
from ..core.errors import ConfigError, TrtllmError
from ..plugin import driver, options
from ..plugin.state import State
from . import parser_of


def run(arguments: Sequence[str]) -> int:
    return driver.run([driver.BUNDLED, *arguments])


def doctor(arguments: Sequence[str]) -> int:
    _, flags = parser_of(
        "doctor",
        "Print versions, GPUs and folders for a bug report. With --trtllm-model or "
        "--trtllm-config, and any other flag of `run`, also load the engine and try its features.",
    ).parse_known_args(arguments)
    # Its requests are tiny, so an engine that takes longer than this hangs.
    return driver.with_settings(["--trtllm-generate-timeout=120", *flags], _examine)


def _examine(state: State) -> int:
    doctor = Doctor(state.session)
    doctor.describe_machine()
    try:
        asked = state.model or options.on_command_line(state.config, "config")
        cases = [state.planner.case(row) for row in state.rows] if asked else []
    except TrtllmError as error:
        doctor.complain("configuration", error)
        return 4
    doctor.examine(cases)
    return int(not doctor.healthy)


def selfcheck(arguments: Sequence[str]) -> int:
    parser = parser_of(
        "selfcheck",
        "Plant faults in your model, and show which of them the selected suites would catch. "
        "Takes the flags of `run`.",
    )
    parser.add_argument(
        "--faults", metavar="A,B", help="plant only these, and fail unless each is caught"
    )
    own, flags = parser.parse_known_args(arguments)
    faults = (own.faults or "").replace(",", " ").split()
    if own.faults is not None and not faults:
        parser.error("--faults is empty; name some, or leave it out")
    return _on_cases(flags, fault_planting.main, faults)


def bisect(arguments: Sequence[str]) -> int:
    parser = parser_of(
        "bisect",
        "Switch a failing configuration's features off to find those that matter, and write a "
        "script that shows the failure with the engine alone. Takes the flags of `run`, and "
        "bisects the first selected test that is a regression.",
    )
    parser.add_argument(
        "--script", type=Path, metavar="FILE", help="where to write it (default: a new file here)"
    )
    own, flags = parser.parse_known_args(arguments)
    if own.script and own.script.is_dir():
        raise ConfigError(f"--script is the folder {own.script}; give a file's name")
    return _on_cases(flags, bisection.main, own.script)


def _on_cases(flags: Sequence[str], command: Callable[..., int], choice: object) -> int:
    def act(state: State, items: Sequence[Any]) -> int:
        if state.option("accept"):
            raise ConfigError("this command changes no baseline; leave out --trtllm-accept")
        every = (test.case for test in state.ours(items))
        cases = [case for case in every if case and case.task and case.task.needs_engine]
        if not cases:
            raise ConfigError("no test is selected; `pytest-trtllm run --collect-only` lists them")
        return command(state.checker, cases, sys.stdout, choice)

    return driver.with_tests([driver.BUNDLED, *flags], act)
