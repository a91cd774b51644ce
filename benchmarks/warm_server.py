"""`drift` on a running server, timed as a whole process: python -m benchmarks.warm_server URL

The server runs SmolLM2-135M-Instruct in bfloat16. Each line is one way to start the check, with the
medians of its rounds. The CPU time includes the worker's.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from tests.support.models import REVISIONS, SMOLLM

COMMANDS = {"pytest": ["pytest"], "pytest-trtllm run": ["pytest_trtllm.cli", "run"]}


def cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def timed(command, folder):
    """Return the wall and CPU seconds of one passing run, and the seconds of its check alone."""
    flags = ["--trtllm-config=row.yaml", "--trtllm-report=report"]
    started, cpu_before = time.monotonic(), cpu_seconds()
    done = subprocess.run([sys.executable, "-m", *command, *flags], cwd=folder, capture_output=True)
    wall, cpu = time.monotonic() - started, cpu_seconds() - cpu_before
    if done.returncode:
        sys.exit((done.stdout + done.stderr).decode())
    [result] = json.loads((folder / "report" / "results.json").read_text())["results"]
    return wall, cpu, result["seconds"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--folder", type=Path, help="the model's files (default: the hub's)")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    row = {"url": given.url, "dtype": "bfloat16", "suites": ["drift"]}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if given.folder:
            # The bundled reference is found by the model's name.
            link = folder / SMOLLM.partition("/")[2]
            link.symlink_to(given.folder.resolve())
            row["model"] = str(link)
        else:
            row |= {"model": SMOLLM, "revision": REVISIONS[SMOLLM]}
        (folder / "row.yaml").write_text(json.dumps({"models": [row]}))
        # The first run also compiles bytecode and hashes the weights.
        print(f"first run: {timed(COMMANDS['pytest'], folder)[0]:.2f} s")
        for name, command in COMMANDS.items():
            rounds = [timed(command, folder) for _ in range(given.rounds)]
            wall, cpu, check = map(median, zip(*rounds, strict=True))
            print(f"{name}: {wall:.2f} s, {cpu:.2f} s of CPU; measuring and judging {check:.2f} s")


if __name__ == "__main__":
    main()
