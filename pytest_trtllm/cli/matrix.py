"""The `matrix` command, which divides the selected tests into CI jobs."""

from __future__ import annotations

import json
import re
import shlex
import sys
from argparse import ArgumentParser
from collections import Counter
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from ..core import validation as check
from ..core.capabilities import DEFAULT_BACKEND
from ..core.errors import ConfigError
from ..plugin import driver, options
from ..plugin.selection import work_of
from ..plugin.state import State
from ..report.files import read_durations
from ..runner import sharding

_MAX_GITHUB_JOBS = 256


@dataclass(frozen=True)
class _MatrixEntry:
    """One CI job as it is printed. `report` is its report's folder, and `command` a shell line."""

    name: str
    gpus: int
    backend: str
    report: str
    command: str


def matrix(parser: ArgumentParser, arguments: Sequence[str]) -> int:
    """Print CI jobs that together run each selected test once. Other arguments are pytest's: they
    select the tests, and every job gets them."""
    formats = {"github": _as_github_matrix, "lines": _as_shell_lines}
    add = parser.add_argument
    add("--format", choices=formats, default="github", help="JSON (the default), or shell commands")
    add("--max-jobs", type=int, metavar="N", help="pack into at most N jobs")
    add("--bundled", action="store_true", help="the bundled suites alone, as `pytest-trtllm run`")
    parsed, selection = parser.parse_known_args(arguments)
    check.whole("--max-jobs", parsed.max_jobs, 1, optional=True)
    pytest_flags = [driver.BUNDLED, *selection] if parsed.bundled else list(selection)
    # Only the matrix may go to stdout.
    with redirect_stdout(sys.stderr):
        entries = driver.with_tests(pytest_flags, partial(_plan_jobs, selection, parsed.max_jobs))
    print(formats[parsed.format](entries))
    return 0


def _plan_jobs(
    selection: list[str], max_jobs: int | None, state: State, items: list[Any]
) -> list[_MatrixEntry]:
    """Divide the collected tests into jobs, print notes about them, and return each job's entry.

    `selection` is the user's pytest arguments, which every job's command repeats.
    """
    for name in ("only", "shard"):
        if state.option(name):
            raise ConfigError(
                f"a matrix divides the tests itself, so leave out {options.flag(name)}; "
                "select with -m, -k or --trtllm-test-list"
            )
    # What is installed here says nothing of the machines that will run the jobs.
    tests = work_of(state, items, lambda: DEFAULT_BACKEND)
    if not tests:
        raise ConfigError(
            "no selected test uses an engine; check -m and -k, or give --trtllm-config or --bundled"
        )
    jobs = sharding.matrix(tests, read_durations(state.option("durations")), max_jobs)
    command = list(state.program)
    for previous, argument in pairwise(["", *selection]):
        command.append(_shell_argument(state, previous, argument))

    idle_count = sum(not test.runs for test in tests)
    if idle_count:
        state.notes.append(
            f"{idle_count} of {len(tests)} tests are waived, skipped or for another backend; "
            "their jobs will report them without running them."
        )
    engineless_count = len(items) - len(tests)
    if engineless_count:
        state.notes.append(f"{engineless_count} selected tests use no engine, and are in no job.")
    for note in state.notes:
        print(f"pytest-trtllm: {state.secrets.hide(note, likely=False)}")

    group_sizes = Counter(test.group for test in tests)
    folder = state.config.getoption("trtllm_report") or state.option("report") or "trtllm-reports"
    return [
        _matrix_entry(job, Path(folder, _job_name(job, number)), command, group_sizes)
        for number, job in enumerate(jobs, 1)
    ]


def _shell_argument(state: State, previous: str, argument: str) -> str:
    """Return an argument quoted for a shell, or an environment variable if it contains a secret.

    A masked value could not run, so a note tells the user to set that variable in each job. The
    variable is named after the argument's flag, which may be the `previous` argument.
    """
    masked = state.secrets.hide(argument)
    if masked == argument:
        return shlex.quote(argument)
    if re.match(r"--[\w-]+=", argument):
        flag = argument.partition("=")[0]
        prefix = f"{flag}="
    else:
        flag = previous if re.fullmatch(r"-[\w-]+", previous) else "argument"
        prefix = ""
    variable = "TRTLLM_JOB_" + flag.removeprefix("--trtllm").strip("-").upper().replace("-", "_")
    earlier_uses = sum(variable in note for note in state.notes)
    if earlier_uses:
        variable += f"_{earlier_uses + 1}"
    value = masked.removeprefix(prefix)
    state.notes.append(f"Each job needs {variable} set to {value!r}, with its secrets filled in.")
    return f'{prefix}"${{{variable}:?}}"'


def _job_name(job: sharding.Job, number: int) -> str:
    """Return a name for a job that is safe as a folder, an artifact's name and a shell word."""
    first_group = re.sub(r"[^A-Za-z0-9_.-]+", "_", job.tests[0].group)[:80]
    name = f"{number:02}-{first_group}"
    other_groups = len({test.group for test in job.tests}) - 1
    return f"{name}-and-{other_groups}-more" if other_groups else name


def _matrix_entry(
    job: sharding.Job, report: Path, command: list[str], group_sizes: Counter[str]
) -> _MatrixEntry:
    """Return a job's entry, with flags added to the shared `command` that select just its tests.

    `group_sizes` counts the tests of each group in all jobs. A job that has a whole group selects
    it by the group's name, and otherwise selects single tests.
    """
    sizes_in_job = Counter(test.group for test in job.tests)
    selectors = [
        test.group if sizes_in_job[test.group] == group_sizes[test.group] else test.name
        for test in job.tests
    ]
    job_flags = [
        f"--trtllm-backend={job.backend}",
        # The job was given its GPUs, so a test that finds too few must not pass as a skip.
        "--trtllm-strict",
        f"--trtllm-report={report}",
        f"--trtllm-only={','.join(dict.fromkeys(selectors))}",
    ]
    return _MatrixEntry(
        name=report.name,
        gpus=job.gpus,
        backend=job.backend,
        report=str(report),
        command=" ".join(options.with_flags(command, shlex.join(job_flags))),
    )


def _as_github_matrix(entries: Sequence[_MatrixEntry]) -> str:
    """Return the jobs as the JSON of a GitHub Actions matrix, or raise an error if too many."""
    if len(entries) > _MAX_GITHUB_JOBS:
        raise ConfigError(
            f"there are {len(entries)} jobs, and GitHub takes {_MAX_GITHUB_JOBS}; give --max-jobs"
        )
    return json.dumps({"include": [asdict(entry) for entry in entries]})


def _as_shell_lines(entries: Sequence[_MatrixEntry]) -> str:
    """Return one line for each job, with its command and a comment that gives its GPU count."""
    for entry in entries:
        if len(entry.command.splitlines()) > 1:
            raise ConfigError(
                f"the command of job {entry.name} has a line break in an argument or a test's "
                "name; remove it, or use --format github"
            )
    return "\n".join(f"{entry.command}  # gpus={entry.gpus}" for entry in entries)
