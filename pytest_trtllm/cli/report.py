"""`pytest-trtllm report`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

from ..checks.runs import read_run
from ..core.errors import ConfigError
from ..report import terminal
from ..report.merging import merge
from ..report.results import HARMLESS, Run
from ..store.files import write_atomically

_FILE = "results.json"


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="pytest-trtllm report",
        description="Merge the results of jobs or shards. Fails unless every planned test ran "
        "exactly once and none failed.",
    )
    parser.add_argument(
        "paths", nargs="+", type=Path, metavar="PATH", help=f"a {_FILE}, or a folder to search"
    )
    parser.add_argument("--output", type=Path, metavar="DIR", help=f"write the merged {_FILE} here")
    given = parser.parse_args(arguments)
    output = given.output and (given.output / _FILE).resolve()
    jobs, lost = _read(given.paths, output)
    run = merge(jobs, lost)
    for line, _ in terminal.lines(run):
        print(line)
    if output and jobs:
        write_atomically(output, run.to_json())
    sound = run.complete and all(result.status in HARMLESS for result in run.results)
    passed = sound and run.compared_something
    print(f"{'passed' if passed else 'FAILED'}: {len(jobs)} jobs, {len(run.planned)} planned tests")
    return 0 if passed else 1


def _read(paths: Sequence[Path], output: Path | None) -> tuple[dict[str, Run], list[str]]:
    """Each job's run by its file, and what is wrong with those that cannot be had."""
    files: dict[Path, Path] = {}
    lost = []
    for path in paths:
        found = sorted(path.rglob(_FILE)) if path.is_dir() else [path]
        if found and all(file.resolve() == output for file in found):
            raise ConfigError(f"--output would overwrite {found[0]}; choose another folder")
        if not found:
            lost.append(f"Missing: {path} has no {_FILE}; see that job's log.")
        # What an earlier merge wrote is no job.
        files |= {file.resolve(): file for file in found if file.resolve() != output}
    jobs = {}
    for file in files.values():
        try:
            jobs[str(file)] = read_run(file)
        except ConfigError as error:
            lost.append(f"Missing: {error}.")
    return jobs, lost
