"""The commands that read stored results: `report` and `compare`."""

from __future__ import annotations

from argparse import ArgumentParser
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..commands import rejudging
from ..commands.compare import command as comparing
from ..core.errors import ConfigError
from ..report import run_status, terminal
from ..report.escapes import one_line
from ..report.files import RESULTS, read_run, start_report, write_report
from ..report.history import Comparison
from ..report.merging import merge
from ..report.redaction import Secrets
from ..report.results import Run
from ..store.files import write_atomically, writing

_COMPARISON_FILES = {"compare.md": Comparison.markdown, "compare.html": Comparison.page}


def report(parser: ArgumentParser, arguments: Sequence[str]) -> int:
    """Merge the results of jobs or shards. Fails unless every planned test ran exactly once and
    none failed."""
    add = parser.add_argument
    add("paths", nargs="+", type=Path, metavar="PATH", help=f"a {RESULTS}, or a folder to search")
    add("--output", type=Path, metavar="DIR", help=f"write {RESULTS}, report.html and summary.md")
    add = parser.add_argument_group("judging the results again, under other limits").add_argument
    add("--margin", type=float, metavar="X", help="drift: times the floor, for typical requests")
    add("--far-out", type=float, metavar="X", help="drift: times the floor, for any one request")
    add("--threshold", type=float, metavar="X", help="similarity: the least, up to 1")
    add("--budget", type=_budget, metavar="X", help="scores: the drop allowed, in points or as 1%%")
    given = parser.parse_args(arguments)
    jobs, lost = _read(given.paths, given.output and (given.output / RESULTS).resolve())
    if given.output:
        start_report(given.output)
    run = merge(jobs, lost)
    if limits := {n: value for n in rejudging.LIMITS if (value := getattr(given, n)) is not None}:
        run = rejudging.judge_again(run, limits)
    run = _without_secrets(run)
    for line, _ in terminal.lines(run):
        print(line)
    if given.output:
        write_report(given.output, run)
    outcome = "FAILED" if run.failed else "passed"
    outcome += f" with {run_status.limits_text(run)}" * bool(run.limits)
    print(one_line(f"{outcome}: {len(jobs)} jobs, {len(run.planned)} planned tests"))
    return int(run.failed)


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
        found = _files(path)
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


def compare(parser: ArgumentParser, arguments: Sequence[str]) -> int:
    """Say what changed between runs, and fail unless the last is complete, passes, and is no worse
    than the first. Two runs are taken in the order given, and more by their dates."""
    add = parser.add_argument
    add("paths", nargs="+", type=Path, metavar="PATH", help=f"a {RESULTS}, or a folder to search")
    add("--output", type=Path, metavar="DIR", help="write compare.md and compare.html")
    given = parser.parse_args(arguments)
    if given.output:
        # Whatever goes wrong from here on, an earlier comparison must not stand for this one.
        _remove_comparison(given.output)
    comparison = comparing.compare(_runs_in_order(given.paths))
    if given.output:
        try:
            for name, render in _COMPARISON_FILES.items():
                write_atomically(given.output / name, render(comparison))
        except ConfigError:
            _remove_comparison(given.output)
            raise
    print(*comparison.lines(), sep="\n")
    return int(comparison.standing.tone == "bad")


def _remove_comparison(folder: Path) -> None:
    for name in _COMPARISON_FILES:
        with writing(folder / name):
            (folder / name).unlink(missing_ok=True)


def _runs_in_order(paths: Sequence[Path]) -> list[Run]:
    """Read the runs: two paths of one run each in the order given, and any others by date."""
    files: dict[Path, Path] = {}
    for path in paths:
        if not (below := _files(path)):
            raise ConfigError(f"{path} has no {RESULTS}; give the folder of a --trtllm-report")
        # A run that is named twice would be no worse than itself.
        files |= {file.resolve(): file for file in below}
    runs = {file: _without_secrets(read_run(file)) for file in files.values()}
    if len(runs) < 2:
        raise ConfigError(f"{paths[0]} is one run; give an earlier one before it")
    if len(runs) == len(paths) == 2:
        return list(runs.values())
    for file, run in runs.items():
        if not run.started:
            raise ConfigError(
                f"{file} has no date, so it may be the last run; remove it, or give two runs"
            )
    return sorted(runs.values(), key=lambda run: run.started)


def _files(path: Path) -> list[Path]:
    return sorted(path.rglob(RESULTS)) if path.is_dir() else [path]


def _without_secrets(run: Run) -> Run:
    """This machine may know secrets that the run's did not."""
    secrets = Secrets()
    notes = [secrets.hide(note, likely=False) for note in run.notes]
    return replace(run, results=list(map(secrets.result, run.results)), notes=notes)
