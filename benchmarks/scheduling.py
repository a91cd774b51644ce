"""How well `pytest -n auto` fills a node: `python -m benchmarks.scheduling`.

Forty jobs of 1, 2, 4 and 8 GPUs run through the real ordering, xdist scheduler, leases and worker
processes. The GPUs are pretend ones, and each job's engine only sleeps. The lower bound is the
jobs' GPU-seconds over eight, or the longest job; the run's time is all of pytest's, start to exit.
Each seed runs twice: without stored durations, and with those that the first run stored.
"""

import argparse
import os
import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pytest_trtllm.store.durations import read
from tests.pool.node import Node

GPUS = 8
JOBS = 40
TARGET = 1.2


def measure(seed, mean_seconds):
    """Returns whether both runs met the targets."""
    rng = random.Random(seed)
    jobs = [
        (rng.choice((1, 2, 4, 8)), round(mean_seconds * rng.uniform(0.25, 1.75), 2))
        for _ in range(JOBS)
    ]
    bound = max(sum(width * length for width, length in jobs) / GPUS, *(job[1] for job in jobs))
    met = True
    with tempfile.TemporaryDirectory() as folder:
        node = Node(Path(folder), GPUS)
        for number, (width, length) in enumerate(jobs):
            node.job(f"job{number}", length, tp=width)
        for durations in ("none", "stored"):
            if len(read(node.cache)) != (JOBS if durations == "stored" else 0):
                sys.exit("the first run did not store every job's duration")
            (node.folder / "diary").unlink(missing_ok=True)
            started = time.monotonic()
            run = node.start("-n", "auto").finish(None)
            seconds = time.monotonic() - started
            given = {name: len(gpus) for name, gpus, *_ in node.tenures()}
            if run.code or given != {f"job{at}": job[0] for at, job in enumerate(jobs)}:
                sys.exit(f"a job failed, or did not get its GPUs:\n{run.text}")
            twice = len(node.double_leases())
            print(
                f"seed {seed}, durations {durations:6}: {seconds:6.1f} s for a bound of "
                f"{bound:6.1f} s = {seconds / bound:.3f} (target {TARGET}); {twice} leased twice; "
                f"{len(node.tenures())} loads; load average {os.getloadavg()[1]:.1f}",
                flush=True,
            )
            met &= seconds <= TARGET * bound and not twice
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3], help="run side by side")
    parser.add_argument("--seconds", type=float, default=20, help="the mean length of a job")
    given = parser.parse_args()
    with ThreadPoolExecutor(len(given.seeds)) as threads:
        met = list(threads.map(lambda seed: measure(seed, given.seconds), given.seeds))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
