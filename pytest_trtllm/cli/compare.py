"""`pytest-trtllm compare`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from ..commands.comparing import compare
from ..core.errors import ConfigError
from ..report.files import RESULTS, read_run
from ..report.redaction import Secrets
from ..store.files import write_atomically
from . import parser_of


def main(arguments: Sequence[str]) -> int:
    parser = parser_of(
        "compare",
        "Say what changed between runs, and fail if a check of the last is surely worse than in "
        "the first. Two runs are taken in the order given, and more by their dates.",
    )
    add = parser.add_argument
    add("paths", nargs="+", type=Path, metavar="PATH", help=f"a {RESULTS}, or a folder to search")
    add("--output", type=Path, metavar="DIR", help="write compare.md and compare.html")
    given = parser.parse_args(arguments)
    runs, secrets = [], Secrets()
    for path in given.paths:
        if not (files := sorted(path.rglob(RESULTS)) if path.is_dir() else [path]):
            raise ConfigError(f"{path} has no {RESULTS}; give the folder of a --trtllm-report")
        runs += sorted(map(read_run, files), key=lambda run: run.started)
    if len(runs) < 2:
        raise ConfigError(f"{given.paths[0]} is one run; give an earlier one before it")
    for run in runs:
        run.results = [secrets.result(result) for result in run.results]
    found = compare(sorted(runs, key=lambda run: run.started) if runs[2:] else runs)
    print(*found.lines(), sep="\n")
    if given.output:
        write_atomically(given.output / "compare.md", found.markdown())
        write_atomically(given.output / "compare.html", found.page())
    return int(found.standing.tone == "bad")
