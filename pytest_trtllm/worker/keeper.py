"""A tiny process between pytest and a worker, which leaves the node clean whatever dies.

It adopts the worker's orphans, and ends them all once the worker ends or pytest is gone. It holds
the GPU lease until the last has exited, since only then is their memory free. A thread in the
worker could not do this: native code can hold the interpreter lock for ever.
"""

from __future__ import annotations

import ctypes
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from .family import signal_descendants

_PR_SET_CHILD_SUBREAPER = 36
# For a launcher to take its remote ranks with it.
_GRACE_SECONDS = 5.0


def main(arguments: Sequence[str]) -> None:
    """`lifeline` is a pipe that only the parent writes; `controller` is xdist's, or the parent."""
    lifeline, controller, scratch, *command = arguments
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda *_: sys.exit(1))
    status = None
    try:
        worker = subprocess.Popen(command)
        while (status := worker.poll()) is None and _alive(controller):
            if select.select([int(lifeline)], [], [], 0.05)[0]:
                break
    except OSError as error:
        print(f"cannot start {command[0]}: {error.strerror}", file=sys.stderr)
    finally:
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            signal.signal(number, signal.SIG_IGN)
        _end_family()
        shutil.rmtree(scratch, ignore_errors=True)
    sys.exit(1 if status is None else 128 - status if status < 0 else status)


def _alive(pid: str) -> bool:
    try:
        return Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2].split()[0] != b"Z"
    except (OSError, IndexError):
        return False


def _end_family() -> None:
    signal_descendants(signal.SIGTERM)
    deadline = time.monotonic() + _GRACE_SECONDS
    # Every orphan becomes our child, so having no children means having no descendants.
    with suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                if time.monotonic() > deadline:
                    signal_descendants(signal.SIGKILL)
                time.sleep(0.02)
