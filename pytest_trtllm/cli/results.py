"""The commands that read stored results: `report` and `compare`."""

from __future__ import annotations

from argparse import ArgumentParser
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ..commands import rejudging
from ..commands.compare.command import compare as compare_runs
from ..core.errors import ConfigError
from ..core.redaction import Secrets
from ..report import run_status, terminal
from ..report.escapes import one_line
from ..report.files import RESULTS_FILE, read_run, start_report, write_report
from ..report.history import RunComparison
from ..report.merging import merge
from ..report.results import RunResults
from ..report.wording import counted
from ..store.files import explaining_write_errors, write_atomically

_COMPARISON_RENDERERS = {"compare.md": RunComparison.markdown, "compare.html": RunComparison.page}


def _add_result_paths(parser: ArgumentParser) -> None:
    """Declare the positional arguments that name the stored results to read."""
    parser.add_argument(
        "paths",
        nargs="+",
        type=Path,
        metavar="PATH",
        help=f"a {RESULTS_FILE}, or a folder to search",
    )


def report(parser: ArgumentParser, arguments: Sequence[str]) -> int:
    """Merge the results of jobs or shards. Fails unless every planned test ran exactly once and
    none failed."""
    _add_result_paths(parser)
    add = parser.add_argument
    add(
        "--output",
        type=Path,
        metavar="DIR",
        help=f"write {RESULTS_FILE}, report.html and summary.md",
    )
    add = parser.add_argument_group("judging the results again, under other limits").add_argument
    add("--margin", type=float, metavar="X", help="drift: times the floor, for typical requests")
    add("--far-out", type=float, metavar="X", help="drift: times the floor, for any one request")
    add("--threshold", type=float, metavar="X", help="similarity: the lowest allowed, up to 1")
    add(
        "--budget",
        type=_parse_budget,
        metavar="X",
        help="scores: the drop allowed, in points or as 1%%",
    )
    options = parser.parse_args(arguments)

    output_file = (options.output / RESULTS_FILE).resolve() if options.output else None
    jobs, unreadable = _read_jobs(options.paths, output_file)
    if options.output:
        start_report(options.output)
    run = merge(jobs, unreadable)
    values = vars(options)
    limits = {name: values[name] for name in rejudging.LIMITS if values[name] is not None}
    if limits:
        run = rejudging.judge_again(run, limits)
    run = _mask_secrets(run)

    for line, _ in terminal.lines(run):
        print(line)
    if options.output:
        write_report(options.output, run)
    outcome = "FAILED" if run.failed else "passed"
    if not run.complete:
        outcome = "is incomplete, for the reasons above, and so FAILED"
    if run.limits:
        outcome += f" with {run_status.limits_text(run)}"
    totals = f"{counted(len(jobs), 'job')} for {counted(len(run.planned), 'planned test')}"
    print(one_line(f"Merged {totals}. The whole run {outcome}."))
    return int(run.failed)


def _parse_budget(text: str) -> float | str:
    """Return the value of --budget as a number if it is one, and otherwise as text, like "1%"."""
    try:
        return float(text)
    except ValueError:
        return text


def _read_jobs(
    paths: Sequence[Path], output: Path | None
) -> tuple[dict[str, RunResults], list[str]]:
    """Return each job's run by its file's name, and a message for each missing or unreadable job.

    `output` is the results.json that the merge will write. It is skipped, as it is from an earlier
    merge; if a path has no other results, ConfigError is raised.
    """
    files_by_real_path: dict[Path, Path] = {}
    unreadable = []
    for path in paths:
        files = _results_files(path)
        job_files = [file for file in files if file.resolve() != output]
        if not files:
            unreadable.append(f"Missing: {path} has no {RESULTS_FILE}; see that job's log.")
        elif not job_files:
            raise ConfigError(f"--output would overwrite {files[0]}; choose another folder")
        files_by_real_path |= {file.resolve(): file for file in job_files}
    jobs = {}
    for file in files_by_real_path.values():
        try:
            jobs[str(file)] = read_run(file)
        except ConfigError as error:
            unreadable.append(f"Missing: {error}.")
    return jobs, unreadable


def compare(parser: ArgumentParser, arguments: Sequence[str]) -> int:
    """Say what changed between runs, and fail unless the last is complete, passes, and is no worse
    than the first. Runs are taken in the order given, and those within one folder by date."""
    _add_result_paths(parser)
    add = parser.add_argument
    add("--output", type=Path, metavar="DIR", help="write compare.md and compare.html")
    options = parser.parse_args(arguments)
    if options.output:
        # Whatever goes wrong from here on, an earlier comparison must not be taken for this one.
        _remove_comparison(options.output)
    runs = _read_runs_in_order(options.paths)
    comparison = compare_runs(list(runs.values()), list(map(_run_name, runs)))
    if options.output:
        try:
            for name, render in _COMPARISON_RENDERERS.items():
                write_atomically(options.output / name, render(comparison))
        except ConfigError:
            _remove_comparison(options.output)
            raise
    print(*comparison.lines(), sep="\n")
    return int(comparison.status.tone == "bad")


def _remove_comparison(folder: Path) -> None:
    """Delete compare.md and compare.html from the folder, if they are there."""
    for name in _COMPARISON_RENDERERS:
        with explaining_write_errors(folder / name):
            (folder / name).unlink(missing_ok=True)


def _read_runs_in_order(paths: Sequence[Path]) -> dict[Path, RunResults]:
    """Read the runs to compare, by file: in the order of `paths`, and by date within a folder.

    A run that a path names by itself takes that path's place, even if another path contains it.
    Raises ConfigError if there are fewer than two runs, or if their order is not clear.
    """
    files_by_path = [(path, _results_files(path)) for path in paths]
    named_files = [files[0].resolve() for _, files in files_by_path if len(files) == 1]
    placed_files = set(named_files)
    runs: dict[Path, RunResults] = {}
    for path, files in files_by_path:
        if not files:
            raise ConfigError(f"{path} has no {RESULTS_FILE}; give the folder of a --trtllm-report")
        if len(files) > 1:
            files = [file for file in files if file.resolve() not in placed_files]
            placed_files.update(file.resolve() for file in files)
        elif named_files.count(files[0].resolve()) > 1:
            # It would be no worse than itself.
            raise ConfigError(f"{path} is given twice; give each run once, the earliest first")
        runs |= _by_date({file: _mask_secrets(read_run(file)) for file in files})
    if len(runs) < 2:
        raise ConfigError(f"{paths[0]} is one run; give an earlier one before it")
    return runs


def _by_date(runs: Mapping[Path, RunResults]) -> dict[Path, RunResults]:
    """Return one folder's runs sorted by date. Raises ConfigError if one of several has none."""
    for file, run in runs.items():
        if len(runs) > 1 and not run.started:
            raise ConfigError(
                f"{file} has no date, so it may be the last run; remove it, or name each run"
            )
    return dict(sorted(runs.items(), key=lambda item: item[1].started))


def _run_name(file: Path) -> str:
    """Return a run's name: its folder as the user wrote it, or its file if that was renamed."""
    return str(file.parent if file.name == RESULTS_FILE else file)


def _results_files(path: Path) -> list[Path]:
    """Return every results.json under a folder, or the path itself if it is not a folder."""
    return sorted(path.rglob(RESULTS_FILE)) if path.is_dir() else [path]


def _mask_secrets(run: RunResults) -> RunResults:
    """Return a copy of the run with secrets masked, as this machine may know more than its did."""
    secrets = Secrets()
    notes = [secrets.hide(note, likely=False) for note in run.notes]
    return replace(run, results=[secrets.result(result) for result in run.results], notes=notes)
