"""`pytest-trtllm matrix`."""

from __future__ import annotations

import argparse
import json
import re
import shlex
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..core import validation as check
from ..core.errors import ConfigError
from ..runner import jobs
from .queries import ask

_GITHUB_JOBS = 256


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="pytest-trtllm matrix",
        description="Print CI jobs that together run each selected test once. Other arguments "
        "are pytest's: they select the tests, and every job gets them.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--format",
        choices=("github", "lines"),
        default="github",
        help="JSON for a GitHub Actions matrix (the default), or one shell command a line",
    )
    parser.add_argument("--max-jobs", type=int, metavar="N", help="pack into at most N jobs")
    parser.add_argument(
        "--bundled", action="store_true", help="the bundled suites alone, as `pytest-trtllm run`"
    )
    own, selection = parser.parse_known_args(arguments)
    check.whole("--max-jobs", own.max_jobs, 1, optional=True)
    found = ask("tests", ["--collect-only", "-qq", *["--trtllm-bundled"] * own.bundled, *selection])
    tests = [jobs.Work(**test) for test in found["tests"]]
    if not tests:
        raise ConfigError(
            "no selected test uses an engine; check -m and -k, or give --trtllm-config or --bundled"
        )
    divided = jobs.matrix(tests, found["durations"], own.max_jobs)
    program = ["pytest-trtllm", "run"] if own.bundled else ["pytest"]
    sizes = Counter(test.group for test in tests)
    folder = Path(found["report"] or "trtllm-reports")
    described = [
        _described(job, _name(job, number), [*program, *selection], sizes, folder)
        for number, job in enumerate(divided, 1)
    ]
    print(_github(described) if own.format == "github" else _lines(described))
    for remark in _remarks(found, tests):
        print(f"pytest-trtllm: {remark}", file=sys.stderr)
    return 0


def _name(job: jobs.Job, number: int) -> str:
    """Safe as a folder, an artifact's name and a word in any shell."""
    others = len({test.group for test in job.tests}) - 1
    first = re.sub(r"[^A-Za-z0-9_.-]+", "_", job.tests[0].group)[:80]
    return f"{number:02}-{first}" + (f"-and-{others}-more" if others else "")


def _described(
    job: jobs.Job, name: str, words: list[str], sizes: Mapping[str, int], folder: Path
) -> dict[str, Any]:
    here = Counter(test.group for test in job.tests)
    only = [
        test.group if here[test.group] == sizes[test.group] else test.name for test in job.tests
    ]
    added = [
        f"--trtllm-backend={job.backend}",
        # The job was given its GPUs, so a test that finds too few must not pass as a skip.
        "--trtllm-strict",
        f"--trtllm-report={folder / name}",
        f"--trtllm-only={','.join(dict.fromkeys(only))}",
    ]
    end = words.index("--") if "--" in words else len(words)
    return {
        "name": name,
        "gpus": job.gpus,
        "backend": job.backend,
        "report": str(folder / name),
        "command": shlex.join([*words[:end], *added, *words[end:]]),
    }


def _github(described: Sequence[Mapping[str, Any]]) -> str:
    if len(described) > _GITHUB_JOBS:
        raise ConfigError(
            f"there are {len(described)} jobs, and GitHub takes {_GITHUB_JOBS}; give --max-jobs"
        )
    return json.dumps({"include": described})


def _lines(described: Sequence[Mapping[str, Any]]) -> str:
    for job in described:
        if len(job["command"].splitlines()) > 1:
            raise ConfigError(
                f"the command of job {job['name']} has a line break in an argument or a test's "
                "name; remove it, or use --format github"
            )
    return "\n".join(f"{job['command']}  # gpus={job['gpus']}" for job in described)


def _remarks(found: Mapping[str, Any], tests: Sequence[jobs.Work]) -> list[str]:
    remarks = list(found["notes"])
    if idle := sum(not test.runs for test in tests):
        remarks.append(
            f"{idle} of {len(tests)} tests are waived, skipped or for another backend; "
            "their jobs will report them without running them."
        )
    if found["others"]:
        remarks.append(f"{found['others']} selected tests use no engine, and are in no job.")
    return remarks
