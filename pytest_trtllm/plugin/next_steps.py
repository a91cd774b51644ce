"""Completing the commands that a verdict advises, so that they work when pasted.

A check knows which command would help, and ends a line of advice with its bare name. Only the
plugin knows the flags that make that command find the same test again.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable

from . import options
from .state import RERUN_FOLDER, PlannedTest, State

_ADVISED_COMMAND = re.compile(r": pytest-trtllm (bisect|locate)$")
# These flags select tests, write files or shape the exit status. All others say what a test runs.
_NOT_REPEATED = (
    "report", "record", "update", "accept", "accept_reason", "git_bisect", "only", "shard",
    "durations", "test_list",
)  # fmt: skip


def with_whole_commands(lines: Iterable[str], state: State, planned: PlannedTest) -> list[str]:
    """Return a verdict's lines with each advised command completed for the test that gave it.

    The commands take only the suites' tests, so for a user's own test such a line is left out.
    """
    completed = []
    for line in lines:
        match = _ADVISED_COMMAND.search(line)
        if not match:
            completed.append(line)
        elif "::" not in planned.name:
            completed.append(f"{line[: match.start()]}: {_command(match[1], state, planned)}")
    return completed


def _command(name: str, state: State, planned: PlannedTest) -> str:
    """Return the shell command that runs `bisect` or `locate` on one test of this run."""
    flags = [*_flags_of_run(state), f"--trtllm-only={planned.name}"]
    if name == "bisect":
        return shlex.join(["pytest-trtllm", name, *flags])
    if report := state.option("report"):
        return shlex.join(["pytest-trtllm", name, str(report), *flags])
    # `locate` reads a report, and this run writes none.
    rerun = ["pytest-trtllm", "run", *flags, f"--trtllm-report={RERUN_FOLDER}"]
    return f"{shlex.join(rerun)}; {shlex.join(['pytest-trtllm', name, RERUN_FOLDER, *flags])}"


def _flags_of_run(state: State) -> list[str]:
    """Return the flags that give another command this run's settings, with secrets masked."""
    config = state.config
    flags = []
    # Without the run's test paths, pytest might not find the same config file.
    is_elsewhere = config.inipath and config.inipath.parent != config.invocation_params.dir
    if is_elsewhere or config.option.inifilename:
        flags += ["-c", str(config.inipath)]
    for setting in config.option.override_ini or ():
        flags += ["-o", setting]
    for name, option in options.OPTIONS.items():
        if name in _NOT_REPEATED or not options.on_command_line(config, name):
            continue
        flag, value = options.flag(name), config.getoption(f"trtllm_{name}")
        flags.append(flag if option.kind == "flag" else f"{flag}={value}")
    return [state.secrets.hide(flag) for flag in flags]
