"""What signatures add to recording `short`, in one run: python -m benchmarks.direction.cost"""

import json
import time

from pytest_trtllm import Drift
from pytest_trtllm.core.frozen import thaw
from pytest_trtllm.store.references import Reference
from pytest_trtllm.tasks.drift import signatures
from tests.support import models
from tests.support.bench import LocalOracle

from .faults import parser_of
from .rig import Rig, folder_of


def main():
    """Time the recording of the rows and of the signatures, and store that with their size."""
    options = parser_of(__doc__).parse_args()
    # Its own recording also warms up the device.
    rig, task = Rig(options), Drift.short()
    deployment = models.deployment(folder_of(options.model), device=options.device)
    oracle, started = LocalOracle(deployment), time.monotonic()
    recording = task.record(oracle)
    reference, rows = Reference(thaw(recording.rows), thaw(recording.facts), {}), time.monotonic()
    reference = signatures.record(oracle, task, reference, deployment.shape)
    seconds = {"rows": round(rows - started, 1), "signatures": round(time.monotonic() - rows, 1)}
    size = len(json.dumps([reference.rows, reference.signatures], separators=(",", ":")))
    rig.write("cost", {"name": "short", **seconds, "bytes": size})


if __name__ == "__main__":
    main()
