"""Imports what workers import, then forks a guard for each caller, and the guard a worker.

The guard does what the supervisor would, since the worker is no descendant of the supervisor.
"""

import ctypes
import fcntl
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

MODULES = (
    "torch",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.gpt_neox.modeling_gpt_neox",
    "transformers.models.llama.modeling_llama",
    "transformers.models.t5.modeling_t5",
    "peft",
)
_PR_SET_CHILD_SUBREAPER = 36


def next_order(listener):
    """Returns only in a guard."""
    ours = circumstances()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
        caller, _ = listener.accept()
        _, files, _, _ = socket.recv_fds(caller, 1, MOST_FILES)
        # The caller may be killed at any time.
        with suppress(OSError, ValueError), caller.makefile("rb") as lines:
            order = json.loads(lines.readline())
            if order["circumstances"] != ours:
                caller.sendall(b"refused")
            elif _warm_fork() == 0:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                listener.close()
                return caller, order, files
        caller.close()
        for file in files:
            os.close(file)
    os._exit(0)


def _warm_fork():
    if MODULES[-1] not in sys.modules:
        gc.disable()
        for module in MODULES:
            importlib.import_module(module)
        gc.freeze()
        gc.enable()
    return os.fork()


def guard(caller, worker):
    """Ends the worker and all its descendants once it or the caller has ended."""
    select.select([caller, os.pidfd_open(worker)], [], [])
    status = 0
    with suppress(ChildProcessError):
        while True:
            for child in psutil.Process().children():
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
    sys.modules["torch"].default_generator.seed()
    sys.modules["numpy"].random.seed()

    first, *rest = order["arguments"]
    if first == "-c":
        sys.argv = [first, *rest[1:]]
        handles = dict(word.split("=") for word in rest[0].split("(")[1][:-1].split(", "))
        spawn = importlib.import_module("multiprocessing.spawn")
        spawn.spawn_main(**{name: int(number) for name, number in handles.items()})
    else:
        sys.argv = [first, *rest]
        runpy.run_path(first, run_name="__main__")


def main():
    caller, order, files = next_order(socket.socket(fileno=int(sys.argv[1])))
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    if worker := os.fork():
        for file in files:
            os.close(file)
        guard(caller, worker)
    caller.close()
    become(order, files)


if __name__ == "__main__":
    main()
