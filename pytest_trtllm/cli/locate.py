"""`pytest-trtllm locate`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..commands import locate
from ..plugin import driver, usage
from ..plugin.state import State
from ..report.files import RESULTS, read_run, write_report
from . import parser_of


def main(arguments: Sequence[str]) -> int:
    parser = parser_of(
        "locate",
        "Name the head or matrix that best explains the drift in a run's results, and add that to "
        "its report. After the results, give the flags of that run. Only the oracle is loaded.",
    )
    parser.add_argument("results", type=Path, metavar="PATH", help=f"a {RESULTS}, or its folder")
    parser.add_argument(
        "--output", type=Path, metavar="DIR", help="write the report here, not beside the results"
    )
    own, flags = parser.parse_known_args(arguments)
    path = own.results / RESULTS if own.results.is_dir() else own.results
    run = read_run(path)
    if not own.output and path.name != RESULTS:
        parser.error(f"the report is written as {RESULTS}, so give --output for {path.name}")

    def act(state: State, items: Sequence[Any]) -> bool:
        usage.check_reads_only(state)
        cases = {test.name: test.case for test in state.ours(items) if test.case}
        return locate.main(state.session, cases, run, sys.stdout)

    found = driver.with_tests([driver.BUNDLED, *flags], act)
    write_report(own.output or path.parent, run)
    return int(not found)
