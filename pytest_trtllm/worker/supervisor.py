"""A tiny process between pytest and a worker, which leaves the node clean whatever dies.

It adopts the worker's orphans, and ends them all once the worker ends or pytest is gone. It holds
the GPU lease until the last has exited, since only then is their memory free. A thread in the
worker could not do this: native code can hold the interpreter lock for ever.
"""

from __future__ import annotations

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from . import process_tree

TICKET = "ticket"
# A link in the scratch folder to another folder, which is to go too if the parent dies.
UNFINISHED = "unfinished"
# For a launcher to take its remote ranks with it.
GRACE_SECONDS = 5.0
_PR_SET_CHILD_SUBREAPER = 36
_SIGNALS = {signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP, signal.SIGINT}


def main(arguments: Sequence[str]) -> None:
    """`controller` is xdist's, or the parent again. The ticket comes on standard input."""
    parent, controller, folder, *command = arguments
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # Waited for, not handled, so that none can interrupt the cleaning.
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    scratch, status = Path(folder), 1

    def orphaned() -> bool:
        return os.getppid() != int(parent)

    try:
        # Made here, so that the folder never exists without someone to remove it.
        scratch.mkdir(0o700)
        (scratch / TICKET).write_bytes(sys.stdin.buffer.read())
        worker = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            close_fds=False,  # the lease
            preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS),
        )
        status = _watch(worker.pid, lambda: not orphaned() and process_tree.alive(int(controller)))
    except OSError as error:
        print(f"cannot start {command[0]}: {error}", file=sys.stderr, flush=True)
    finally:
        _end_family()
        if orphaned():
            with suppress(OSError):
                shutil.rmtree((scratch / UNFINISHED).readlink())
        shutil.rmtree(scratch, ignore_errors=True)
    sys.exit(status)


def _watch(worker: int, wanted: Callable[[], bool]) -> int:
    """The worker's exit status as a shell gives it, or 1 if it is to be stopped."""
    while wanted():
        received = signal.sigtimedwait(_SIGNALS, 0.1)
        if received and received.si_signo != signal.SIGCHLD:
            break
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == worker:
                status = os.waitstatus_to_exitcode(ended[1])
                return status if status >= 0 else 128 - status
    return 1


def _end_family() -> None:
    process_tree.send(signal.SIGTERM, process_tree.of(os.getpid()))
    deadline = time.monotonic() + GRACE_SECONDS
    # Every orphan becomes our child, so having no children means having no descendants.
    with suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                if time.monotonic() > deadline:
                    process_tree.send(signal.SIGKILL, process_tree.of(os.getpid()))
                signal.sigtimedwait({signal.SIGCHLD}, 0.1)
