"""A tiny process between pytest and a worker, which leaves the node clean whatever dies.

It adopts the worker's orphaned processes, and kills them all once the worker ends or pytest is
gone. It keeps the GPU lease until the last has exited, since only then is their memory free. A
thread in the worker could not do this, as native code can keep the interpreter lock for ever.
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

# The file in the scratch folder from which the worker learns how to connect to pytest.
TICKET = "ticket"
# A link in the scratch folder to an unfinished build, which is removed too if the parent dies.
UNFINISHED = "unfinished"
# The time between SIGTERM and SIGKILL, in which a launcher can end its ranks on other hosts.
GRACE_SECONDS = 5.0
_POLL_SECONDS = 0.1
_PR_SET_CHILD_SUBREAPER = 36
_SIGNALS = {signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP, signal.SIGINT}


def main(arguments: Sequence[str]) -> None:
    """Start a worker, wait for it, remove all that it leaves, and exit with its status.

    The arguments are the parent's process id, that of xdist's controller (or the parent's again),
    the scratch folder to make, and the worker's command. The ticket comes on standard input. The
    worker is stopped if the parent or the controller dies, or if this process is told to end.
    """
    parent, controller, folder, *command = arguments
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # Signals are waited for and not handled, so that none can interrupt the clean-up.
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    scratch = Path(folder)
    status = 1

    def parent_is_gone() -> bool:
        """Return whether the pytest process that started this supervisor has died."""
        return os.getppid() != int(parent)

    def pytest_is_running() -> bool:
        """Return whether both the parent process and xdist's controller are still alive."""
        return not parent_is_gone() and process_tree.is_alive(int(controller))

    try:
        # The folder is made here, so that it never exists without a process to remove it.
        scratch.mkdir(0o700)
        (scratch / TICKET).write_bytes(sys.stdin.buffer.read())
        worker = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            close_fds=False,  # The worker inherits the descriptors of the GPU lease.
            preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS),
        )
        status = _wait_for_worker(worker.pid, pytest_is_running)
    except OSError as error:
        print(f"cannot start {command[0]}: {error}", file=sys.stderr, flush=True)
    finally:
        _end_descendants()
        if parent_is_gone():
            with suppress(OSError):
                shutil.rmtree((scratch / UNFINISHED).readlink())
        shutil.rmtree(scratch, ignore_errors=True)
    sys.exit(status)


def _wait_for_worker(worker_pid: int, is_needed: Callable[[], bool]) -> int:
    """Wait for the worker to exit, and return its status as a shell gives it.

    Return 1 without waiting further once `is_needed` is false, or a signal asks us to end. Other
    children that exit meanwhile are reaped.
    """
    while is_needed():
        received = signal.sigtimedwait(_SIGNALS, _POLL_SECONDS)
        if received and received.si_signo != signal.SIGCHLD:
            break
        while True:
            pid, wait_status = os.waitpid(-1, os.WNOHANG)
            if pid == 0:
                break
            if pid == worker_pid:
                # A negative code is the number of the signal that killed it.
                code = os.waitstatus_to_exitcode(wait_status)
                return code if code >= 0 else 128 - code
    return 1


def _end_descendants() -> None:
    """Terminate every descendant of this process, and return once all of them have exited.

    They get SIGTERM first, and SIGKILL after `GRACE_SECONDS`.
    """
    process_tree.send_signal(signal.SIGTERM, process_tree.descendants(os.getpid()))
    deadline = time.monotonic() + GRACE_SECONDS
    # Every orphan becomes our child, so having no children means having no descendants.
    with suppress(ChildProcessError):
        while True:
            reaped_pid, _ = os.waitpid(-1, os.WNOHANG)
            if reaped_pid == 0:
                if time.monotonic() > deadline:
                    process_tree.send_signal(signal.SIGKILL, process_tree.descendants(os.getpid()))
                signal.sigtimedwait({signal.SIGCHLD}, _POLL_SECONDS)
