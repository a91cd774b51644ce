"""The commands that load models: `run`, `doctor`, `selfcheck`, `bisect` and `locate`."""

from __future__ import annotations

from argparse import ArgumentParser
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ..commands import locate as locating
from ..commands import selfcheck as fault_planting
from ..commands.bisect import command as bisection
from ..commands.doctor import Doctor
from ..core.errors import ConfigError, TrtllmError
from ..plugin import driver, options
from ..plugin.state import State
from ..report.files import RESULTS, read_run, write_report


def run(_: ArgumentParser, arguments: Sequence[str]) -> int:
    return driver.run([driver.BUNDLED, *arguments])


def doctor(parser: ArgumentParser, arguments: Sequence[str]) -> int:
    """Print versions, GPUs and folders for a bug report. With --trtllm-model or --trtllm-config,
    and any other flag of `run`, also load the engine and try its features."""
    _, flags = parser.parse_known_args(arguments)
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


def selfcheck(parser: ArgumentParser, arguments: Sequence[str]) -> int:
    """Plant faults in your model, and show which of them the selected suites would catch. Takes
    the flags of `run`."""
    add = parser.add_argument
    add("--faults", metavar="A,B", help="plant only these, and fail unless each is caught")
    own, flags = parser.parse_known_args(arguments)
    faults = (own.faults or "").replace(",", " ").split()
    if own.faults is not None and not faults:
        parser.error("--faults is empty; name some, or leave it out")
    return _on_cases(flags, fault_planting.main, faults)


def bisect(parser: ArgumentParser, arguments: Sequence[str]) -> int:
    """Switch a failing configuration's features off to find those that matter, and write a script
    that shows the failure with the engine alone. Takes the flags of `run`, and bisects the first
    selected test that is a regression."""
    add = parser.add_argument
    add("--script", type=Path, metavar="FILE", help="where to write it (default: a new file here)")
    own, flags = parser.parse_known_args(arguments)
    if own.script and own.script.is_dir():
        raise ConfigError(f"--script is the folder {own.script}; give a file's name")
    return _on_cases(flags, bisection.main, own.script)


def _on_cases(flags: Sequence[str], command: Callable[..., int], choice: object) -> int:
    def act(state: State, items: Sequence[Any]) -> int:
        state.check_reads_only(["accept"])
        every = (test.case for test in state.ours(items))
        cases = [case for case in every if case and case.task and case.task.needs_engine]
        if not cases:
            raise ConfigError("no test is selected; `pytest-trtllm run --collect-only` lists them")
        return command(state.checker, cases, choice)

    return driver.with_tests([driver.BUNDLED, *flags], act)


def locate(parser: ArgumentParser, arguments: Sequence[str]) -> int:
    """Name the head or matrix that best explains the drift in a run's results, and add that to its
    report. After the results, give the flags of that run. Only the float32 model is loaded."""
    add = parser.add_argument
    add("results", type=Path, metavar="PATH", help=f"a {RESULTS}, or its folder")
    add("--output", type=Path, metavar="DIR", help="write the report here, not beside the results")
    own, flags = parser.parse_known_args(arguments)
    path = own.results / RESULTS if own.results.is_dir() else own.results
    run = read_run(path)
    if not own.output and path.name != RESULTS:
        parser.error(f"the report is written as {RESULTS}, so give --output for {path.name}")

    def act(state: State, items: Sequence[Any]) -> bool:
        state.check_reads_only()
        cases = {test.name: test.case for test in state.ours(items) if test.case}
        return locating.main(state.session, cases, run)

    found = driver.with_tests([driver.BUNDLED, *flags], act)
    write_report(own.output or path.parent, run)
    return int(not found)
