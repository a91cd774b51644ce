"""`pytest-trtllm matrix`."""

from __future__ import annotations

import json
import re
import shlex
import sys
from argparse import ArgumentParser
from collections import Counter
from collections.abc import Sequence
from contextlib import redirect_stdout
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
from ..runner import sharding as jobs

_GITHUB_JOBS = 256
_Described = dict[str, Any]


def matrix(parser: ArgumentParser, arguments: Sequence[str]) -> int:
    """Print CI jobs that together run each selected test once. Other arguments are pytest's: they
    select the tests, and every job gets them."""
    add, formats = parser.add_argument, {"github": _github, "lines": _lines}
    add("--format", choices=formats, default="github", help="JSON (the default), or shell commands")
    add("--max-jobs", type=int, metavar="N", help="pack into at most N jobs")
    add("--bundled", action="store_true", help="the bundled suites alone, as `pytest-trtllm run`")
    own, selection = parser.parse_known_args(arguments)
    check.whole("--max-jobs", own.max_jobs, 1, optional=True)
    with redirect_stdout(sys.stderr):
        divide = partial(_jobs, selection, own.max_jobs)
        described = driver.with_tests([driver.BUNDLED] * own.bundled + selection, divide)
    print(formats[own.format](described))
    return 0


def _jobs(words: list[str], most: int | None, state: State, items: list[Any]) -> list[_Described]:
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
    divided = jobs.matrix(tests, read_durations(state.option("durations")), most)
    quoted = [*state.program, *(_quoted(state, *pair) for pair in pairwise(["", *words]))]
    if idle := sum(not test.runs for test in tests):
        state.notes.append(
            f"{idle} of {len(tests)} tests are waived, skipped or for another backend; "
            "their jobs will report them without running them."
        )
    if others := len(items) - len(tests):
        state.notes.append(f"{others} selected tests use no engine, and are in no job.")
    for note in state.notes:
        print(f"pytest-trtllm: {state.secrets.hide(note, likely=False)}")
    sizes = Counter(test.group for test in tests)
    folder = state.config.getoption("trtllm_report") or state.option("report") or "trtllm-reports"
    return [
        _described(job, Path(folder, _name(job, number)), quoted, sizes)
        for number, job in enumerate(divided, 1)
    ]


def _quoted(state: State, before: str, word: str) -> str:
    """A value with a secret comes from the job's environment: a blanked one could not run."""
    if (hidden := state.secrets.hide(word)) == word:
        return shlex.quote(word)
    flag = word.partition("=")[0] if re.match(r"--[\w-]+=", word) else ""
    named = flag or (before if re.fullmatch(r"-[\w-]+", before) else "argument")
    variable = "TRTLLM_JOB_" + named.removeprefix("--trtllm").strip("-").upper().replace("-", "_")
    if taken := sum(variable in note for note in state.notes):
        variable += f"_{taken + 1}"
    shown = hidden.removeprefix(f"{flag}=")
    state.notes.append(f"Each job needs {variable} set to {shown!r}, with its secrets filled in.")
    return f"{flag}=" * bool(flag) + f'"${{{variable}:?}}"'


def _name(job: jobs.Job, number: int) -> str:
    """Safe as a folder, an artifact's name and a word in any shell."""
    others = len({test.group for test in job.tests}) - 1
    first = re.sub(r"[^A-Za-z0-9_.-]+", "_", job.tests[0].group)[:80]
    return f"{number:02}-{first}" + (f"-and-{others}-more" if others else "")


def _described(job: jobs.Job, report: Path, words: list[str], sizes: Counter[str]) -> _Described:
    here = Counter(test.group for test in job.tests)
    only = [
        test.group if here[test.group] == sizes[test.group] else test.name for test in job.tests
    ]
    added = [
        f"--trtllm-backend={job.backend}",
        # The job was given its GPUs, so a test that finds too few must not pass as a skip.
        "--trtllm-strict",
        f"--trtllm-report={report}",
        f"--trtllm-only={','.join(dict.fromkeys(only))}",
    ]
    return {
        "name": report.name,
        "gpus": job.gpus,
        "backend": job.backend,
        "report": str(report),
        "command": " ".join(options.with_flags(words, shlex.join(added))),
    }


def _github(described: Sequence[_Described]) -> str:
    if len(described) > _GITHUB_JOBS:
        raise ConfigError(
            f"there are {len(described)} jobs, and GitHub takes {_GITHUB_JOBS}; give --max-jobs"
        )
    return json.dumps({"include": described})


def _lines(described: Sequence[_Described]) -> str:
    for job in described:
        if len(job["command"].splitlines()) > 1:
            raise ConfigError(
                f"the command of job {job['name']} has a line break in an argument or a test's "
                "name; remove it, or use --format github"
            )
    return "\n".join(f"{job['command']}  # gpus={job['gpus']}" for job in described)
