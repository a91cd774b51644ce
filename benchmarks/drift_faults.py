"""The drift gate's verdicts on pythia-14m, healthy and broken: `python -m benchmarks.drift_faults`.

Each is judged against the bundled reference, on a GPU if there is one.
"""

import argparse
from pathlib import Path

from pytest_trtllm import Drift
from pytest_trtllm.core.precision import DTYPES
from tests import models
from tests.bench import Bench

FAULTS = ("int8-weights", "int4-weights", "lost-head", "decode-position", "bad-row", "wrong-token")
RUNS = {
    "healthy": {},
    "batches of 5": {"max_batch_size": 5},
    "eager attention": {"options": {"attention": "eager"}},
    **{f"`{fault}`": {"fault": fault} for fault in (*FAULTS, "nan")},
}


def cell(verdict):
    status = "**regression**" if verdict.status == "regression" else verdict.status
    return status if verdict.measured is None else f"{status}, {verdict.measured:.3g}x"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="pythia-14m's folder (default: from the hub)")
    folder = parser.parse_args().model or models.folder(models.PYTHIA)
    bench = Bench(folder.absolute(), Drift.short(), name="pythia-14m", device="auto")
    print(f"On {bench.engine().info.device}:\n\n| Run | {' | '.join(DTYPES)} |\n|---|---|---|---|")
    for name, change in RUNS.items():
        cells = [cell(bench.verdict(dtype=dtype, **change)) for dtype in DTYPES]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
