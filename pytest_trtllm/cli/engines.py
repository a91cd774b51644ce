"""The commands that examine an engine: `doctor`, `selfcheck`, `bisect` and `locate`."""

from __future__ import annotations

from argparse import ArgumentParser
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ..commands.bisect.command import bisect_first_regression
from ..commands.doctor import Doctor
from ..commands.locate import locate_in_run
from ..commands.selfcheck import run_selfcheck
from ..core.errors import ConfigError, TrtllmError
from ..plugin import driver, options
from ..plugin.state import State
from ..report.files import RESULTS_FILE, read_run, write_report
from . import USAGE_ERROR


def doctor(parser: ArgumentParser, arguments: Sequence[str]) -> int:
    """Print versions, GPUs and folders for a bug report. With --trtllm-model or --trtllm-config,
    and any other flag of `run`, also load the engine and try its features."""
    _, pytest_flags = parser.parse_known_args(arguments)
    # Its requests are tiny, so an engine that takes longer than this hangs.
    return driver.with_settings(["--trtllm-generate-timeout=120", *pytest_flags], _run_doctor)


def _run_doctor(state: State) -> int:
    """Describe the machine, try the engines named on the command line, and return the exit status.

    That is 0 if all is well, 1 if something failed, and 4 for a wrong configuration.
    """
    doctor = Doctor(state.session)
    doctor.describe_machine()
    try:
        wants_engines = state.model or options.on_command_line(state.config, "config")
        cases = [state.planner.case(row) for row in state.rows] if wants_engines else []
    except TrtllmError as error:
        doctor.report_failure("configuration", error)
        return USAGE_ERROR
    doctor.try_engines(cases)
    return 0 if doctor.healthy else 1


def selfcheck(parser: ArgumentParser, arguments: Sequence[str]) -> int:
    """Plant faults in your model, and show which of them the selected suites would catch. Takes
    the flags of `run`."""
    add = parser.add_argument
    add("--faults", metavar="A,B", help="plant only these, and fail unless each is caught")
    parsed, pytest_flags = parser.parse_known_args(arguments)
    faults = (parsed.faults or "").replace(",", " ").split()
    if parsed.faults is not None and not faults:
        parser.error("--faults is empty; name some, or leave it out")
    return _run_on_selected_cases(pytest_flags, run_selfcheck, faults)


def bisect(parser: ArgumentParser, arguments: Sequence[str]) -> int:
    """Switch a failing configuration's features off to find those that matter, and write a script
    that shows the failure with the engine alone. Takes the flags of `run`, and bisects the first
    selected test that is a regression."""
    add = parser.add_argument
    add("--script", type=Path, metavar="FILE", help="where to write it (default: a new file here)")
    parsed, pytest_flags = parser.parse_known_args(arguments)
    if parsed.script and parsed.script.is_dir():
        raise ConfigError(f"--script is the folder {parsed.script}; give a file's name")
    return _run_on_selected_cases(pytest_flags, bisect_first_regression, parsed.script)


def _run_on_selected_cases(
    pytest_flags: Sequence[str], command: Callable[..., int], option: object
) -> int:
    """Collect the bundled tests that use an engine; return `command(checker, cases, option)`."""

    def run_command(state: State, items: Sequence[Any]) -> int:
        """Call the command on the collected tests' cases, or raise ConfigError if there is none."""
        state.refuse_writing_flags(["accept"])
        all_cases = (test.case for test in state.ours(items))
        cases = [case for case in all_cases if case and case.task and case.task.needs_engine]
        if not cases:
            raise ConfigError("no test is selected; `pytest-trtllm run --collect-only` lists them")
        return command(state.checker, cases, option)

    return driver.with_tests([driver.BUNDLED, *pytest_flags], run_command)


def locate(parser: ArgumentParser, arguments: Sequence[str]) -> int:
    """Name the head or matrix that best explains the drift in a run's results, and add that to its
    report. After the results, give the flags of that run. Only the float32 model is loaded."""
    add = parser.add_argument
    add("results", type=Path, metavar="PATH", help=f"a {RESULTS_FILE}, or its folder")
    add("--output", type=Path, metavar="DIR", help="write the report here, not beside the results")
    parsed, pytest_flags = parser.parse_known_args(arguments)
    path = parsed.results / RESULTS_FILE if parsed.results.is_dir() else parsed.results
    run = read_run(path)
    if not parsed.output and path.name != RESULTS_FILE:
        parser.error(f"the report is written as {RESULTS_FILE}, so give --output for {path.name}")

    def locate_in_tests(state: State, items: Sequence[Any]) -> bool:
        """Search the collected tests' results in `run`, and return whether a fault was located."""
        state.refuse_writing_flags()
        cases = {test.name: test.case for test in state.ours(items) if test.case}
        return locate_in_run(state.session, cases, run)

    is_located = driver.with_tests([driver.BUNDLED, *pytest_flags], locate_in_tests)
    write_report(parsed.output or path.parent, run)
    return 0 if is_located else 1
