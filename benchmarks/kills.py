"""What a SIGKILL at a random moment leaves behind: `python -m benchmarks.kills`.

Real pytest runs use the transformers backend on pythia-14m. In each, one process is killed while
the run records, builds or generates. An undisturbed run of each phase gives its length, and the
right content of what it writes. With no real GPU a pretend one is leased, and the work is done on
the CPU. The two ranks always run on the CPU, so that one GPU is enough.
"""

import argparse
import hashlib
import itertools
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from pytest_trtllm.pool.devices import visible_gpus
from pytest_trtllm.store.engines import MANIFEST
from tests.pool.node import Node, until
from tests.support import models

TESTS = """
from pathlib import Path

import pytest

from pytest_trtllm import Drift, SamplingConfig

pytestmark = pytest.mark.llm(MODEL, backend="transformers", dtype="float32")
PROMPTS = ["The capital of France is", "def add(a, b):", "One, two, three,", "It was a dark"]


def test_recording(llm, llm_reference):
    llm_reference.check(llm, Drift(PROMPTS))


@pytest.mark.llm(dtype="float16", quantization="int8")
def test_building(llm_engine_dir):
    pass


def test_generating(llm):
    while True:
        llm.generate(PROMPTS, SamplingConfig(max_new_tokens=64, ignore_eos=True))
        Path("generating").touch()


@pytest.mark.llm(device="cpu")
@pytest.mark.parallel(tp=2)
def test_generating_tp2(llm):
    test_generating(llm)
"""
# Kills go through these in turn.
PLAN = [
    ("pytest", "building"),
    ("rank", "generating_tp2"),
    ("xdist worker", "recording"),
    ("engine", "generating"),
    ("pytest", "recording"),
    ("engine", "building"),
    ("pytest", "generating_tp2"),
    ("xdist controller", "generating"),
    ("engine", "recording"),
    ("xdist worker", "building"),
    ("engine", "generating_tp2"),
    ("xdist controller", "building"),
    ("xdist worker", "generating_tp2"),
    ("xdist controller", "recording"),
    ("pytest", "generating"),
    ("xdist worker", "generating"),
]
GENERATING_SECONDS = 2.0


class Trial:
    """One run of one phase, in a project and a cache of its own."""

    def __init__(self, folder, model, phase, *arguments):
        self.phase = phase
        self.node = Node(Path(tempfile.mkdtemp(dir=folder)), None if visible_gpus() else 1)
        self.references = self.node.folder / "references"
        (self.node.folder / "test_it.py").write_text(f"MODEL = {str(model)!r}\n{TESTS}")
        test, references = f"test_it.py::test_{phase}", f"--trtllm-references={self.references}"
        record = ["--trtllm-record"] if phase == "recording" else []
        self.run = self.node.start(test, references, *record, *arguments)

    def begun(self):
        if self.phase.startswith("generating"):
            return (self.node.folder / "generating").exists()
        return f"\n{self.phase} " in self.run.text

    def await_phase(self):
        until(lambda: self.begun() or self.run.process.poll() is not None, 900)
        if not self.begun():
            self.node.clear()
            sys.exit(f"the run never reached {self.phase}:\n{self.run.text}")

    def written(self):
        """The content of each reference and cache entry that a later run would see."""
        found = {}
        for path in self.references.glob("*/*.json"):
            found[path.name] = "unreadable"
            with suppress(ValueError):
                stored = json.loads(path.read_text())
                found[path.name] = (stored["checksum"], stored["facts"], stored["rows"])
        for entry in self.node.cache.glob("engines/[!.]*"):
            files = {
                path.name: hashlib.sha256(path.read_bytes()).digest() for path in entry.iterdir()
            }
            found[entry.name] = (MANIFEST in files, files)
        return found

    def victim(self, kind):
        """Found by descent from the pytest that we started."""
        pytest = psutil.Process(self.run.process.pid)
        if kind in ("pytest", "xdist controller"):
            return pytest
        if kind == "xdist worker":
            return pytest.children()[0]
        family = pytest.children(recursive=True)
        engine = next(one for one in family if one.cmdline()[2:3] == ["serve"])
        if kind == "engine":
            return engine
        return next(one for one in engine.children() if "spawn_main" in " ".join(one.cmdline()))


def undisturbed(folder, model, phase):
    """How long the phase lasts, and what it writes."""
    if phase.startswith("generating"):
        return GENERATING_SECONDS, {}
    trial = Trial(folder, model, phase)
    trial.await_phase()
    started = time.monotonic()
    until(lambda: trial.written() or trial.run.process.poll() is not None, 900)
    seconds, written = time.monotonic() - started, trial.written()
    if trial.run.finish().code or not written:
        sys.exit(f"{phase} fails undisturbed:\n{trial.run.text}")
    # A little more, so that some kills fall just after the writing.
    return 1.1 * seconds, written


def kill(folder, model, victim, phase, delay, right):
    """What is wrong afterwards, or None if the victim had already finished."""
    trial = Trial(folder, model, phase, *(["-n", "1"] if "xdist" in victim else []))
    try:
        trial.await_phase()
        time.sleep(delay)
        try:
            leased = trial.node.held_leases()
            trial.victim(victim).kill()
        except (psutil.NoSuchProcess, StopIteration, IndexError):
            return None
        killed = time.monotonic()
        faults = [f"left: {left}" for left in trial.node.settle(120)]
        seconds = time.monotonic() - killed
        if trial.run.process.poll() == 0:
            return None if trial.written() else ["the run passed, and did nothing"]
        written = trial.written()
        faults += [f"damaged: {name}" for name in written if written[name] != right.get(name)]
        statuses = list(trial.run.statuses.values())
        if victim not in ("pytest", "xdist controller") and statuses[-1:] != ["engine error"]:
            faults.append(f"reported as {statuses}")
        print(
            f"{victim:16} {phase:14} +{delay:4.1f} s: {len(leased)} leased, "
            f"{len(written)} written, over in {seconds:4.1f} s; {'; '.join(faults) or 'clean'}",
            flush=True,
        )
        return faults
    finally:
        trial.node.clear()
        trial.run.finish()
        shutil.rmtree(trial.node.folder, ignore_errors=True)


def gpu_memory():
    """MiB in use on each real GPU."""
    if not visible_gpus():
        return []
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return subprocess.run(query, capture_output=True, text=True, check=True).stdout.split()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="pythia-14m's folder (default: from the hub)")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=1)
    given = parser.parse_args()
    model = (given.model or models.folder(models.PYTHIA)).absolute()
    rng, phases, bad, before = random.Random(given.seed), {}, 0, gpu_memory()
    with tempfile.TemporaryDirectory() as folder:
        for victim, phase in itertools.islice(itertools.cycle(PLAN), given.kills):
            if phase not in phases:
                phases[phase] = undisturbed(folder, model, phase)
            seconds, right = phases[phase]
            delay = rng.uniform(0, seconds)
            while (faults := kill(folder, model, victim, phase, delay, right)) is None:
                if delay < 0.01:
                    sys.exit(f"found no {victim} to kill while {phase}")
                delay /= 2
            bad += bool(faults)
    print(f"{given.kills} kills, {bad} of which left something behind (target 0)")
    until(lambda: gpu_memory() == before, 10)
    after = gpu_memory()
    if before:
        print(f"GPU memory in use, MiB: {', '.join(before)} before, {', '.join(after)} after")
    return 1 if bad or after != before else 0


if __name__ == "__main__":
    sys.exit(main())
