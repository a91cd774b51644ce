"""The comparison of an export's tensors with its original's, against reading both once."""

import os
import time

import torch
from safetensors import safe_open

from pytest_trtllm.backends.quantized.checkpoint import Checkpoint
from pytest_trtllm.backends.quantized.comparison import compare
from pytest_trtllm.core.shards import safetensors_files
from tests.support import exports

ROUNDS = 5


def _seconds(work, paths_to_evict):
    """Return the time of `work`, after dropping these files from the page cache."""
    for path in paths_to_evict:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    started = time.monotonic()
    work()
    return time.monotonic() - started


def rows(model, export):
    """Yield a row for the CPU and any GPU, from disk and from memory, with the best of five rounds.

    Reading copies each tensor to the same device. A worker's start is on neither side.
    """
    deployment = exports.deployment(model, export)
    paths = [*safetensors_files(model), *safetensors_files(export)]

    def read():
        """Copy every tensor of both checkpoints to the device."""
        for path in paths:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118
                    file.get_tensor(name).to(device, copy=True)

    def check():
        """Compare the two checkpoints as `export` does, and require that no fault is found."""
        original = Checkpoint(deployment.model_dir, deployment.original.stored)
        exported = Checkpoint(deployment.weights_dir, deployment.weights.stored)
        matrices, faults = compare(original, exported, deployment.shape, on_gpu=device == "cuda")
        assert matrices
        assert not faults, faults

    for device in ("cuda", "cpu") if torch.cuda.is_available() else ("cpu",):
        for source, evicted in (("disk", paths), ("memory", ())):
            pairs = [(_seconds(read, evicted), _seconds(check, evicted)) for _ in range(ROUNDS)]
            read_seconds, seconds = (round(min(times), 3) for times in zip(*pairs, strict=True))
            place = {"device": device, "from": source}
            yield {**place, "seconds": seconds, "read seconds": read_seconds}
