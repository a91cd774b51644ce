"""Imports what its callers import, then forks a guard for each caller, and the guard a worker.

The guard does what the supervisor would, since the worker is no descendant of the supervisor.
"""

import ctypes
import fcntl
import functools
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
import tempfile
from contextlib import suppress

import psutil
from sitecustomize import MOST_FILES, circumstances

_HEAVY_MODULES = (
    "torch",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.gpt_neox.modeling_gpt_neox",
    "transformers.models.llama.modeling_llama",
    "transformers.models.t5.modeling_t5",
    "peft",
)
# The plugin is left out, as pytest imports its plugins in a way of its own.
_LIGHT_MODULES = (
    "pytest",
    "scipy.special",
    "pytest_trtllm.report.files",
    "pytest_trtllm.runner.cases",
    "pytest_trtllm.runner.checker",
    "pytest_trtllm.worker.server",
)
MODULES = {"heavy": _HEAVY_MODULES, "light": _LIGHT_MODULES}
_PR_SET_CHILD_SUBREAPER = 36


def next_order(kind, listener):
    """Returns only in a guard."""
    ours = circumstances(kind)
    signal.signal(signal.SIGCHLD, _reap)
    while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
        caller, _ = listener.accept()
        _, files, _, _ = socket.recv_fds(caller, 1, MOST_FILES)
        # The caller may be killed at any time.
        with suppress(OSError, ValueError), caller.makefile("rb") as lines:
            order = json.loads(lines.readline())
            if order["circumstances"] != ours:
                caller.sendall(b"refused")
            elif _warm_fork(kind) == 0:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                listener.close()
                return caller, order, files
        caller.close()
        for file in files:
            os.close(file)
    os._exit(0)


def _reap(*_):
    """Wait for the guards that have ended, so that `time` counts what their workers used."""
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


@functools.cache
def _warm_up(kind):
    gc.disable()
    for module in MODULES[kind]:
        importlib.import_module(module)
    gc.freeze()
    gc.enable()


def _warm_fork(kind):
    _warm_up(kind)
    return os.fork()


def guard(caller, worker):
    """Ends the worker and all its descendants once it or the caller has ended."""
    select.select([caller, os.pidfd_open(worker)], [], [])
    status = 0
    with suppress(ChildProcessError):
        while True:
            for child in psutil.Process().children():
                with suppress(psutil.NoSuchProcess):
                    child.kill()
            pid, ending = os.wait()
            status = os.waitstatus_to_exitcode(ending) if pid == worker else status
    with suppress(OSError):
        caller.sendall(b"%d" % (status if status >= 0 else 128 - status))
    os._exit(0)


def become(order, files):
    lifted = [fcntl.fcntl(file, fcntl.F_DUPFD, max(*order["files"], *files) + 1) for file in files]
    for file in files:
        os.close(file)
    for file, number in zip(lifted, order["files"], strict=True):
        os.dup2(file, number)
        os.close(file)
    os.chdir(order["folder"])
    os.environ.clear()
    os.environ.update(order["environment"])
    sys.path[:] = order["path"]
    importlib.invalidate_caches()
    tempfile.tempdir = None
    # Or every worker would draw the same numbers, and look seeded when it is not.
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()

    first, *rest = order["arguments"]
    if first == "-c":
        sys.argv = [first, *rest[1:]]
        handles = dict(word.split("=") for word in rest[0].split("(")[1][:-1].split(", "))
        spawn = importlib.import_module("multiprocessing.spawn")
        spawn.spawn_main(**{name: int(number) for name, number in handles.items()})
    elif first == "-m":
        sys.argv = rest
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = [first, *rest]
        runpy.run_path(first, run_name="__main__")


def main():
    caller, order, files = next_order(sys.argv[1], socket.socket(fileno=int(sys.argv[2])))
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    if worker := os.fork():
        for file in files:
            os.close(file)
        guard(caller, worker)
    caller.close()
    become(order, files)


if __name__ == "__main__":
    main()
