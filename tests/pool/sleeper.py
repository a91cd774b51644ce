"""A backend that computes nothing. Workers find it by an entry point, as they would anyone's.

Its options say how it behaves when it builds, loads and generates: a number of seconds to sleep,
or one of the misdeeds below. A prompt of text is read in the same way. It writes what it does, and
on which GPUs, to the file in SLEEPER_DIARY.
"""

import ctypes
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from pytest_trtllm.backends.base import Backend
from pytest_trtllm.core.generation import Beam, GenerationOutput
from pytest_trtllm.core.llm import EngineInfo
from pytest_trtllm.core.precision import Precision


def crash():
    os.kill(os.getpid(), signal.SIGSEGV)


def hang():
    # Native code that keeps the interpreter lock, so that no thread of the worker can help.
    while True:
        ctypes.PyDLL(None).sleep(600)


def exhaust():
    raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")


def shout():
    print("!" * 10_000)


def scatter():
    """Start ranks in a group of their own, in a session of their own, and with no parent."""
    rank = [sys.executable, "-S", "-c", "import time; time.sleep(600)"]
    subprocess.Popen(rank, preexec_fn=os.setpgrp)
    subprocess.Popen(rank, start_new_session=True)
    subprocess.run(["sh", "-c", '"$@" &', "sh", *rank], preexec_fn=os.setpgrp)


def resist():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


MISDEEDS = {deed.__name__: deed for deed in (crash, hang, exhaust, shout, scatter, resist)}


def note(event, spec):
    entry = {
        "event": event,
        "name": spec.options.get("name"),
        "time": time.monotonic(),
        "pid": os.getpid(),
        "gpus": [gpu for gpu in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if gpu],
        "xdist": os.environ.get("PYTEST_XDIST_WORKER"),
    }
    with Path(os.environ["SLEEPER_DIARY"]).open("a") as diary:
        diary.write(json.dumps(entry) + "\n")


def act(event, spec, script=None):
    print(f"the sleeper's last words were {event}")
    note(event, spec)
    for step in str(script or spec.options.get(event, 0)).split():
        if step in MISDEEDS:
            MISDEEDS[step]()
        else:
            time.sleep(float(step))


class Sleeper(Backend):
    def __init__(self, deployment):
        super().__init__(deployment)
        act("load", self.spec)
        self.info = EngineInfo(
            backend="sleeper",
            device="none",
            precision=Precision("float32"),
            features=(),
            settings={"python": sys.executable, "environment": dict(os.environ)},
        )

    @classmethod
    def recipe(cls, deployment):
        options = deployment.spec.options
        # "config" is also what the model's own part of the key is called.
        return {"config": options} if "build" in options else None

    @classmethod
    def build(cls, deployment, folder):
        Path(folder, "first.engine").write_text("first")
        act("build", deployment.spec)
        Path(folder, "second.engine").write_text("second")

    def prompt_ids(self, request):
        return (1,)

    def run(self, requests):
        for request in requests:
            act("generate", self.spec, request.prompt)
        beam = Beam(text="zzz", token_ids=(1,), finish_reason="length")
        return [GenerationOutput(prompt_token_ids=(1,), beams=[beam]) for _ in requests]

    def close(self):
        note("close", self.spec)
