"""The size of drift references, and recording's peak memory: python -m benchmarks.recording

The memory is a process's peak resident size on a CPU, with and without the checkpoint's mapped
pages, less that of the same recording of a tiny model, which is the libraries' own.
"""

import argparse
import multiprocessing
import re
import resource
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tests.support.models import ROOT

MIB = 1 << 20


def make(source, layers, folder):
    from pytest_trtllm.backends.transformers.synthetic import synthesize

    synthesize(str(source), layers, False, folder)


def peak(folder):
    from pytest_trtllm import Drift
    from tests.support import bench, models

    own = 0

    def watch():
        nonlocal own
        while True:
            status = Path("/proc/self/status").read_text()
            own = max(own, 1024 * int(re.search(r"RssAnon:\s*(\d+)", status)[1]))
            time.sleep(0.02)

    threading.Thread(target=watch, daemon=True).start()
    # Short, so that activations do not count.
    Drift(["One", "Two"], max_new_tokens=2).record(bench.LocalOracle(models.deployment(folder)))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, own


def allowance(folder):
    """The checkpoint, and in float32 the embeddings and two layers."""
    from safetensors import safe_open

    sizes = {}
    for path in Path(folder).glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            sizes |= {name: file.get_tensor(name).numel() for name in file.keys()}  # noqa: SIM118
    outside = sum(size for name, size in sizes.items() if ".layers." not in name)
    layer = sum(size for name, size in sizes.items() if ".layers.0." in name)
    return 2 * sum(sizes.values()), 4 * (outside + 2 * layer)


def alone(call, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(call, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=16)
    layers = parser.parse_args().layers
    largest = max(ROOT.glob("references/*/short.*.json"), key=lambda path: path.stat().st_size)
    print(f"largest reference of short: {largest.stat().st_size / 1000:.0f} kB")
    with tempfile.TemporaryDirectory() as tiny, tempfile.TemporaryDirectory() as large:
        alone(make, ROOT / "suites/models/llama", 1, tiny)
        alone(make, ROOT / "benchmarks/models/llama-1b", layers, large)
        used, own = (a - b for a, b in zip(alone(peak, large), alone(peak, tiny), strict=True))
        checkpoint, more = alone(allowance, large)
    print(
        f"checkpoint {checkpoint / MIB:.0f} MiB, allowed {(checkpoint + more) / MIB:.0f} MiB, "
        f"peak {used / MIB:.0f} MiB: {used / (checkpoint + more):.2f} of the allowance; "
        f"without mapped files {own / MIB:.0f} MiB: {own / (checkpoint + more):.2f}"
    )


if __name__ == "__main__":
    main()
