"""Time and memory at the usual size and at ten times it: python -m benchmarks.scaling

Each is our own work, with no engine: CPU time, and the peak of Python's allocations.
"""

import gc
import io
import json
import random
import tempfile
import time
import tracemalloc
from pathlib import Path

from pytest_trtllm.core.settings import Settings
from pytest_trtllm.formats.config import read_config
from pytest_trtllm.formats.prompts import read_prompts
from pytest_trtllm.gates import paired
from pytest_trtllm.report.files import read_run, write_report
from pytest_trtllm.runner.cases import Planner
from pytest_trtllm.store.models import Models
from pytest_trtllm.store.references import Key, Reference, References, read
from pytest_trtllm.tasks.drift.steps import ComparedRequest, Step
from tests.report.samples import drifted, result_of, run_of
from tests.support import drifts
from tests.support.models import ROOT

ALPHA = 0.00025


def prompts(count, folder):
    path = folder / "prompts.csv"
    path.write_text("prompt\n" + "".join(f"{'word ' * 200}{n}\n" for n in range(count)))
    return lambda: read_prompts(path)


def references(count, folder):
    row = read(next(ROOT.glob("references/pythia-14m/short.*"))).reference.rows[0]
    store, key = References([folder]), Key("model", "task", {})
    return lambda: (store.save(key, Reference([row] * count, {}, {})), store.find(key))


def drift_gate(count, _):
    draw, top = random.Random(0), {0: -0.1, 1: -3.0}

    def step(at):
        phase = "decode" if at else "prefill"
        return Step(at, phase, 0, 0, top, top, draw.uniform(0, 0.02), 0.01, 0.01)

    requests = [ComparedRequest([step(at) for at in range(36)], crossings=1) for _ in range(count)]
    return lambda: drifts.judge(requests, alpha=ALPHA)


def paired_gate(count, _):
    draw = random.Random(0)
    before = [draw.uniform(0, 60) for _ in range(count)]
    after = [score + draw.gauss(0, 3) for score in before]
    return lambda: paired.judge(paired.Look(before, after, paired.Metric("score"), 0, ALPHA))


def configurations(count, folder):
    rows = [{"model": f"m{n}", "configs": [{"tp": 1}, {"tp": 2}]} for n in range(count // 2)]
    (path := folder / "accuracy.yaml").write_text(json.dumps({"models": rows}))
    return lambda: Planner(Models(Settings(), io.StringIO())).suite_cases(read_config(path))


def reports(count, folder):
    verdict = drifted(1)
    run = run_of(*(result_of(verdict, f"m{n}") for n in range(count)))
    return lambda: (write_report(folder, run), read_run(folder / "results.json"))


WORK = {
    "Reading prompts": (prompts, 1000),
    "Writing and reading a reference's prompts": (references, 24),
    "The drift gate's prompts": (drift_gate, 24),
    "The paired gate's samples": (paired_gate, 512),
    "Planning configurations": (configurations, 1000),
    "Writing and reading a report's checks": (reports, 100),
}


def cost(prepare, count, repeats):
    with tempfile.TemporaryDirectory() as folder:
        work, times = prepare(count, Path(folder)), []
        for _ in range(3):
            started = time.process_time()
            for _ in range(repeats):
                work()
            times.append((time.process_time() - started) / repeats)
        # Empties Python's free lists, which would hide the small size's allocations.
        gc.collect()
        tracemalloc.start()
        work()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return min(times), peak


def main():
    print("| Work | Usual | Time at 10x | Memory at 10x |\n|---|---|---|---|")
    for name, (prepare, usual) in WORK.items():
        small, large = cost(prepare, usual, 10), cost(prepare, 10 * usual, 1)
        ratios = " | ".join(f"{b / a:.1f}x" for a, b in zip(small, large, strict=True))
        print(f"| {name} | {usual:,} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
