"""Timing a command as a process of its own, and storing the figures."""

import json
import os
import resource
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import httpx

from ..provenance import append_row

RESULTS = Path(__file__).parents[1] / "results"
# The two ways to start a run, as the arguments of Python.
ENTRIES = {"pytest": ["-m", "pytest"], "pytest-trtllm": ["-m", "pytest_trtllm.cli", "run"]}
# With any other status, a check has left out some of its work.
_VERDICTS = ("passed", "recorded", "regression", "inconclusive")
# What other jobs used while a row was measured.
SHARING = ("nothing", "cores", "cores and GPU")


@dataclass(frozen=True)
class Timing:
    """A process's wall-clock and CPU seconds, with its descendants', its exit status and output."""

    seconds: float
    cpu_seconds: float
    status: int
    output: str


def add_storing_arguments(parser, file_name):
    """Add the flags that `store` reads, for rows that go into this file by default."""
    parser.add_argument("--results", type=Path, default=RESULTS / file_name)
    parser.add_argument(
        "--shared", choices=SHARING, required=True, help="what other jobs are using"
    )


def store(options, row):
    """Store and print a row, with how busy the machine was and the version of any server."""
    threads = int(os.environ.get("OMP_NUM_THREADS", os.cpu_count()))
    load = {"shared": options.shared, "load average": round(os.getloadavg()[0], 1)}
    row = {**row, "threads": threads, **load}
    append_row(options.results, row, **_server_version(options.url))
    print(json.dumps(row), flush=True)


def _server_version(url):
    """Return the version of the vLLM server at `url` for a stored row, or nothing with no URL."""
    return {"vllm": httpx.get(f"{url}/version", trust_env=False).json()["version"]} if url else {}


def _cpu_seconds():
    """Return the CPU time of all the descendants of this process that have ended."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def timed(arguments, folder, statuses=(0,)):
    """Run Python with the arguments in `folder`, and return its timing.

    The time of a run that broke off would mean nothing, so any exit status but `statuses` is fatal.
    """
    started, cpu_before = time.monotonic(), _cpu_seconds()
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    seconds, cpu_seconds = time.monotonic() - started, _cpu_seconds() - cpu_before
    output = done.stdout + done.stderr
    if done.returncode not in statuses:
        sys.exit(f"{output}\n{' '.join(command)} ended with status {done.returncode}")
    return Timing(round(seconds, 2), round(cpu_seconds, 2), done.returncode, output)


def timed_run(folder, row, *flags, entry="pytest-trtllm"):
    """Run one row of a config in `folder`, and return a result row with its times and verdicts.

    Only what was stored in that folder before is there to use: it has its own cache and references.
    """
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "row.yaml").write_text(json.dumps({"models": [row]}, default=str))
    places = [f"--trtllm-{name}={name}" for name in ("report", "cache", "references")]
    # A check that reaches no pass has still done its work, and its status is stored with its time.
    timing = timed([*ENTRIES[entry], "--trtllm-config=row.yaml", *places, *flags], folder, (0, 1))
    report = folder / "report" / "results.json"
    results = json.loads(report.read_text())["results"] if report.exists() else []
    if not results or any(result["status"] not in _VERDICTS for result in results):
        sys.exit(timing.output)
    checks = {result["task"]: [result["status"], result["seconds"]] for result in results}
    return {"seconds": timing.seconds, "cpu seconds": timing.cpu_seconds, "checks": checks}
