"""A node with pretend GPUs and the sleeping backend, and what may be left on it."""

import itertools
import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from pytest_trtllm.store.files import try_lock
from tests.support import gpus as pretend

ROOT = Path(__file__).resolve().parents[2]
_IMPORTS = "import os, sys, time, pytest\nfrom nap import Nap\n"
_NO_TENSORS = (56).to_bytes(8, "little") + b"{}".ljust(56)
_SHAPE = {
    "model_type": "llama",
    "num_hidden_layers": 8,
    "hidden_size": 64,
    "num_attention_heads": 8,
    "vocab_size": 100,
}


def until(condition, seconds=120):
    """The first true value of `condition`, or its last one when the time is up."""
    deadline = time.monotonic() + seconds
    while not (found := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return found


class Node:
    """`gpus` is a number of pretend GPUs, or None for the machine's own."""

    def __init__(self, folder, gpus=0):
        self.folder = folder
        self.cache = folder / "cache"
        self.model = folder / "model"
        self.model.mkdir(parents=True)
        (self.model / "config.json").write_text(json.dumps(_SHAPE))
        (self.model / "model.safetensors").write_bytes(_NO_TENSORS)
        (folder / "pytest.ini").write_text("[pytest]\n")
        self.install(folder / "site")
        self.environment = {n: v for n, v in os.environ.items() if not n.startswith("PYTEST_")}
        paths = [ROOT, folder / "site", *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
        self.environment |= {
            "COLUMNS": "200",
            "PYTEST_ADDOPTS": "-p xdist -p pytest_trtllm.plugin",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "PYTHONPATH": os.pathsep.join(str(Path(path).absolute()) for path in paths if path),
            "SLEEPER_DIARY": str(folder / "diary"),
            "STARTED_ON_NODE": secrets.token_hex(8),
            "TRTLLM_TEST_CACHE": str(self.cache),
            "TRTLLM_TEST_LEASES": str(folder / "leases"),
            # How real processes start and end is what is tested here.
            "TRTLLM_WARM": "0",
        }
        if gpus is not None:
            paths = self.environment["PYTHONPATH"]
            self.environment |= pretend.environment([pretend.H100] * gpus, paths)
            self.environment.pop("CUDA_VISIBLE_DEVICES", None)

    @staticmethod
    def install(site):
        about = site / "sleeper-1.dist-info"
        about.mkdir(parents=True)
        (about / "METADATA").write_text("Metadata-Version: 2.1\nName: sleeper\nVersion: 1\n")
        (about / "entry_points.txt").write_text(
            "[pytest_trtllm.backends]\nsleeper = sleeper:Sleeper"
        )
        for module in ("sleeper.py", "nap.py"):
            shutil.copy(Path(__file__).with_name(module), site)

    def job(self, name, script=0, body=None, engine=None, fixtures="llm, llm_reference", **fields):
        """Add a test that has the sleeper act `script`. Tests that name one `engine` share it."""
        body = body or f"llm_reference.check(llm, Nap({script!r}))"
        options = {"name": engine or name, **fields.pop("options", {})}
        marked = {"backend": "sleeper", "options": options, **fields}
        with (self.folder / "test_jobs.py").open("a") as tests:
            tests.write("" if tests.tell() else _IMPORTS)
            tests.write(f"@pytest.mark.llm({str(self.model)!r}, **{marked!r})\n")
            tests.write(f"def test_{name}({fixtures}):\n    {body}\n")

    def start(self, *arguments, name="run", prefix=(), **environment):
        """Start pytest as a shell would, in a process group of its own."""
        return Run(self, name, prefix, arguments, self.environment | environment)

    def pytest(self, *arguments, **keywords):
        return self.start(*arguments, **keywords).finish()

    def diary(self, event=None):
        path = self.folder / "diary"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [entry for entry in map(json.loads, lines) if event in (None, entry["event"])]

    def tenures(self):
        """For each engine that loaded and closed: its name, its GPUs, and from when to when."""
        closed = {entry["pid"]: entry["time"] for entry in self.diary("close")}
        loads = self.diary("load")
        return [(at["name"], set(at["gpus"]), at["time"], closed[at["pid"]]) for at in loads]

    def double_leases(self):
        return [
            (one, other)
            for one, other in itertools.combinations(self.tenures(), 2)
            if one[1] & other[1] and one[2] < other[3] and other[2] < one[3]
        ]

    def processes(self):
        """All that was started from here, whoever its parent is by now."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                mark = process.environ().get("STARTED_ON_NODE")
                if mark == self.environment["STARTED_ON_NODE"] and process.pid != os.getpid():
                    found.append(process)
        return found

    def held_leases(self):
        held = []
        for path in (self.folder / "leases").glob("gpu-*"):
            if free := try_lock(path):
                free.release()
            else:
                held.append(path.name)
        return held

    def leftovers(self):
        folders = [*self.cache.glob("workers/*"), *self.cache.glob("engines/.drafts/*")]
        return [*self.processes(), *self.held_leases(), *folders]

    def settle(self, seconds=60):
        """What is still left after a while to clean up."""
        until(lambda: not self.leftovers(), seconds)
        return self.leftovers()

    def clear(self):
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()


class Run:
    def __init__(self, node, name, prefix, arguments, environment):
        self._log = node.folder / f"{name}.log"
        self._report = node.folder / name / "results.json"
        command = [sys.executable, "-m", "pytest", "-rA", f"--trtllm-report={name}", *arguments]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*prefix, *command],
                cwd=node.folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def finish(self, seconds=900):
        self.code = self.process.wait(seconds)
        return self

    @property
    def text(self):
        return self._log.read_text(errors="replace")

    @property
    def report(self):
        return json.loads(self._report.read_text())

    @property
    def results(self):
        """By the names that the tests were given."""
        return {one["test"].rpartition("::test_")[2]: one for one in self.report["results"]}

    @property
    def statuses(self):
        return {name: result["status"] for name, result in self.results.items()}

    def __repr__(self):
        return self.text
