"""`pytest-trtllm report`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

from ..commands import rejudging
from ..core.errors import ConfigError
from ..report import run_status, terminal
from ..report.escapes import one_line
from ..report.files import RESULTS, read_run, start_report, write_report
from ..report.merging import merge
from ..report.redaction import Secrets
from ..report.results import Run


def main(arguments: Sequence[str]) -> int:
    given = _parser().parse_args(arguments)
    jobs, lost = _read(given.paths, given.output and (given.output / RESULTS).resolve())
    if given.output:
        start_report(given.output)
    run = merge(jobs, lost)
    if limits := {n: value for n in rejudging.LIMITS if (value := getattr(given, n)) is not None}:
        run = rejudging.judge_again(run, limits)
    # This machine may know secrets that the jobs did not.
    secrets = Secrets()
    run.results = [secrets.result(result) for result in run.results]
    run.notes = [secrets.hide(note, likely=False) for note in run.notes]
    for line, _ in terminal.lines(run):
        print(line)
    if given.output:
        write_report(given.output, run)
    outcome = "FAILED" if run.failed else "passed"
    outcome += f" with {run_status.limits_text(run)}" * bool(run.limits)
    print(one_line(f"{outcome}: {len(jobs)} jobs, {len(run.planned)} planned tests"))
    return int(run.failed)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="pytest-trtllm report",
        description="Merge the results of jobs or shards. Fails unless every planned test ran "
        "exactly once and none failed.",
    )
    add = parser.add_argument
    add("paths", nargs="+", type=Path, metavar="PATH", help=f"a {RESULTS}, or a folder to search")
    add("--output", type=Path, metavar="DIR", help=f"write {RESULTS}, report.html and summary.md")
    add = parser.add_argument_group("judging the results again, under other limits").add_argument
    add("--margin", type=float, metavar="X", help="drift: times the floor, for typical requests")
    add("--far-out", type=float, metavar="X", help="drift: times the floor, for any one request")
    add("--threshold", type=float, metavar="X", help="similarity: the least, up to 1")
    add("--budget", type=_budget, metavar="X", help="scores: the drop allowed, in points or as 1%%")
    return parser


def _budget(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def _read(paths: Sequence[Path], output: Path | None) -> tuple[dict[str, Run], list[str]]:
    """Each job's run by its file, and what is wrong with those that cannot be had."""
    files: dict[Path, Path] = {}
    lost = []
    for path in paths:
        found = sorted(path.rglob(RESULTS)) if path.is_dir() else [path]
        if found and all(file.resolve() == output for file in found):
            raise ConfigError(f"--output would overwrite {found[0]}; choose another folder")
        if not found:
            lost.append(f"Missing: {path} has no {RESULTS}; see that job's log.")
        # What an earlier merge wrote is no job.
        files |= {file.resolve(): file for file in found if file.resolve() != output}
    jobs = {}
    for file in files.values():
        try:
            jobs[str(file)] = read_run(file)
        except ConfigError as error:
            lost.append(f"Missing: {error}.")
    return jobs, lost
