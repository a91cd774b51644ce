"""Run the broken and the fixed release of each real bug, and store how each method judges them.

    python -m benchmarks.real_bugs [BUG ...] [--device cuda] [--datasets DIR]

The oracle runs on the installed transformers. Earlier releases of it are installed under .tox. A
release of another engine that is missing is left out, with a line that says how to get it.
"""

import argparse
import json
import os
import sys
from contextlib import closing
from pathlib import Path

from pytest_trtllm.core.atomic import temporary_path_for
from pytest_trtllm.core.settings import Settings, default_cache
from pytest_trtllm.runner.session import Session
from tests import warm

from ..detection.tables import read_rows
from ..provenance import made_with
from .catalogue import BUGS, RELEASES
from .engines import NotInstalled, release_of
from .methods import Judge
from .tables import DEFAULT, OTHERWISE, RESULTS, ROUGE, TOP_FIVE, key_of

METHODS = {
    DEFAULT: Judge.default_suites,
    OTHERWISE: Judge.otherwise,
    TOP_FIVE: Judge.top_five,
    ROUGE: Judge.rouge,
}


def runs_by_release(options):
    """Return the chosen bugs and their roles, grouped by engine and version, as starts are slow."""
    runs = {}
    for bug in (BUGS[name] for name in options.bugs or BUGS):
        for role in options.releases:
            runs.setdefault((bug.engine, getattr(bug, role)), []).append((bug, role))
    return runs


def methods_for(bug, role, options):
    """Return the chosen methods that apply to one release of a bug."""
    # A model with random weights has no ROUGE to lose.
    applies = {OTHERWISE: bug.otherwise, ROUGE: role == "broken" and bug.weights}
    return [method for method in options.methods if applies.get(method, True)]


def store(path, row):
    """Add a row to the results, in place of an earlier one for the same run and method."""
    rows = {key_of(stored): stored for stored in (*read_rows(path), row)}
    with temporary_path_for(path) as draft:
        draft.write_text("".join(json.dumps(rows[key]) + "\n" for key in sorted(rows)))
        draft.replace(path)
    print(json.dumps(row), flush=True)


def run_release(judge, engine, release, runs, options):
    """Judge one release on each bug's model by each method, and store a row for each."""
    with release_of(engine, release, options.work) as running:
        for bug, role in runs:
            methods = methods_for(bug, role, options)
            if not methods:
                continue
            if ROUGE in methods:
                # Afterwards the sound engine would have to share a GPU's memory with a server.
                judge.sound_rouge(bug)
            with running(judge.folder(bug), bug.dtype) as fields:
                for method in methods:
                    outcome = METHODS[method](judge, bug, fields)
                    names = {"bug": bug.name, "release": role, "method": method}
                    store(options.results, names | outcome | made_with())
                judge.session.release()


def parse_options():
    """Return the command line's options."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bugs", nargs="*", help="names from bugs.yaml (default: all)")
    parser.add_argument("--releases", nargs="+", choices=RELEASES, default=RELEASES)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--datasets", type=Path, help="as --trtllm-datasets (default: the hub)")
    parser.add_argument("--work", type=Path, default=default_cache() / "benchmarks" / "real-bugs")
    parser.add_argument("--results", type=Path, default=RESULTS)
    options = parser.parse_args()
    if unknown := set(options.bugs) - set(BUGS):
        parser.error(f"no such bug: {', '.join(sorted(unknown))}; choose from {', '.join(BUGS)}")
    options.work = options.work.absolute()
    return options


def main():
    """Run every chosen release that is on this machine."""
    options = parse_options()
    # From 5.26 on, transformers would otherwise replace its own code with kernels from the hub.
    os.environ["USE_HUB_KERNELS"] = "0"
    references = [options.work / "references"]
    settings = Settings(references=references, datasets=options.datasets, record=True)
    with warm.serving(), closing(Session(settings, sys.stderr)) as session:
        judge = Judge(session, options.work, options.device)
        for (engine, release), runs in runs_by_release(options).items():
            try:
                run_release(judge, engine, release, runs, options)
            except NotInstalled as error:
                print(f"{engine} {release} was left out; {error}", file=sys.stderr)


if __name__ == "__main__":
    main()
