"""Starting, calling and stopping one worker process, from the parent's side."""

from __future__ import annotations

import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from typing import IO, Any, NoReturn

from ..core import input_limits
from ..core.errors import EngineError
from ..core.settings import Settings
from ..store.files import explaining_write_errors
from ..worker import messages, process_tree, supervisor
from . import launcher
from .leases import Lease
from .listener import Listener

_LOG_LINES = 40
_LOG_BYTES = 16384
_CLOSE_SECONDS = 30.0
_EXIT_SECONDS = 60.0
_POLL_SECONDS = 0.1
# A shell reports a death by signal N as the exit status 128 + N.
_SHELL_SIGNAL_BASE = 128


class WorkerProcess:
    """Starts a worker under a supervisor (worker/supervisor.py), and calls it with deadlines.

    With no `lease`, the launcher decides which GPUs the worker sees. `controller` is a process
    whose death must end the worker, besides this one's.
    """

    def __init__(
        self, settings: Settings, lease: Lease | None, ranks: int = 1, controller: int | None = None
    ) -> None:
        self.settings, self._lease, self._ranks = settings, lease, ranks
        self._controller = controller or os.getpid()
        self.gpus = lease.gpus if lease else ()
        self.has_gpus = lease is None or bool(lease.gpus)
        # Under the cache, which a worker on another host can reach too.
        self.scratch = settings.cache / "workers" / secrets.token_hex(8)
        self._timeouts = {
            "load": settings.load_timeout,
            "generate": settings.generate_timeout,
            "close": _CLOSE_SECONDS,
        }
        self._connection: socket.socket | None = None
        self._supervisor: subprocess.Popen[bytes] | None = None
        self.start()

    def start(self) -> None:
        """Start the worker and wait until it has connected, for at most the load timeout."""
        with explaining_write_errors(self.settings.cache):
            self._log = self._new_file()
        deadline = time.monotonic() + self.settings.load_timeout
        try:
            with closing(Listener(self.settings)) as listener:
                self._spawn(listener.ticket())
                try:
                    self._connection = listener.admit(
                        partial(self._next_caller, listener, deadline)
                    )
                except ConnectionError:
                    self._died("starting")
        except BaseException:
            self.stop()
            raise

    @property
    def alive(self) -> bool:
        """Whether the worker was started and not stopped since. A death shows at the next call."""
        return self._supervisor is not None

    def _new_file(self) -> IO[bytes]:
        """Return a new temporary file without a name, on the cache's disk."""
        self.scratch.parent.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryFile(dir=self.scratch.parent)

    def _spawn(self, ticket: bytes) -> None:
        """Start the supervisor, which starts the worker, and pass it the ticket and GPU locks."""
        supervisor_arguments = [
            launcher.BOOT,
            "keep",
            str(os.getpid()),
            str(self._controller),
            str(self.scratch),
        ]
        lease = self._lease
        ticket_path = self.scratch / supervisor.TICKET
        worker_command = launcher.command(self.settings.launcher, self._ranks, ticket_path)
        read_end, write_end = os.pipe()
        with os.fdopen(read_end, "rb") as ticket_pipe:
            with os.fdopen(write_end, "wb") as pipe:
                pipe.write(ticket)
            self._supervisor = subprocess.Popen(
                [sys.executable, "-I", "-S", *supervisor_arguments, *worker_command],
                stdin=ticket_pipe,
                stdout=self._log,
                stderr=subprocess.STDOUT,
                env=launcher.environment(self.gpus, lease is not None),
                pass_fds=[lock.descriptor for lock in (lease.locks if lease else ())],
                start_new_session=True,
            )

    def remove_if_orphaned(self, folder: Path) -> None:
        """Have the supervisor remove `folder` if this process is killed before it can do so."""
        # With no scratch folder the worker is dead, which the next call reports.
        with suppress(OSError):
            (self.scratch / supervisor.UNFINISHED).symlink_to(folder.absolute())

    def _next_caller(
        self, listener: Listener, deadline: float, sockets: Sequence[socket.socket]
    ) -> socket.socket | None:
        """Wait a moment for the worker to connect, and return a socket with data or None.

        The listener is opened to the network if the worker has signalled that it is on another
        host.
        """
        # NFS may cache a file's absence for a minute, but revalidates a folder that is listed.
        with suppress(OSError):
            if self.scratch / messages.ON_ANOTHER_HOST in self.scratch.iterdir():
                listener.open_to_other_hosts()
        return self._readable(sockets, deadline, "starting", "load")

    def _readable(
        self, sockets: Sequence[socket.socket], deadline: float, doing: str, phase: str
    ) -> socket.socket | None:
        """Wait a moment, and return the first of `sockets` that has something to read, or None.

        Raise EngineError if the deadline has passed or the worker has died.
        """
        if time.monotonic() >= deadline:
            self._overdue(doing, phase)
        if ready := wait(sockets, _POLL_SECONDS):
            return next(candidate for candidate in sockets if candidate in ready)
        if self._supervisor and self._supervisor.poll() is not None:
            self._died(doing)
        return None

    def call(
        self,
        name: str,
        *arguments: Any,
        doing: str,
        phase: str = "generate",
        progress: Any = None,
        meanwhile: Callable[[], object] | None = None,
    ) -> Any:
        """Call the worker's method `name` with the arguments, and return its answer.

        `doing` names the work in error messages, and `phase` chooses the timeout: "load",
        "generate" or "close". `progress(done, total)` is called as the worker reports progress, and
        `meanwhile()` once while it works. An EngineError leaves the worker stopped, as its state is
        then unknown.
        """
        connection = self._connection
        if connection is None:
            raise EngineError("the engine's process has ended; see the error before this one")
        message = messages.framed((name, arguments))
        seconds = self._timeouts[phase]
        deadline = time.monotonic() + seconds
        try:
            connection.settimeout(seconds)
            connection.sendall(message)
            if meanwhile:
                meanwhile()
            while True:
                if not self._readable([connection], deadline, doing, phase):
                    continue
                kind, answer = messages.receive(connection)
                if kind != "progress":
                    break
                progress(*answer)
        except TimeoutError:
            self._overdue(doing, phase)
        except (OSError, EOFError):
            self._died(doing)
        except BaseException:
            # An answer that came later would be taken for the next call's.
            self.stop()
            raise
        if kind == "EngineError":
            is_oom = any(sign in answer.lower() for sign in ("out of memory", "memoryerror"))
            outcome = "ran out of memory" if is_oom else "failed"
            self._fail(f"the engine {outcome} while {doing}: {answer}")
        if kind != "ok":
            raise messages.ERRORS[kind](answer)
        return answer

    def _overdue(self, doing: str, phase: str) -> NoReturn:
        """Stop the worker, and raise an EngineError that names the timeout which it exceeded."""
        self._fail(
            f"the engine was still {doing} after {self._timeouts[phase]:g} s and was stopped; "
            f"if it is only slow, raise --trtllm-{phase}-timeout"
        )

    def _died(self, doing: str) -> NoReturn:
        """Raise an EngineError that gives the signal or exit status with which the worker died."""
        cause = ""
        with suppress(subprocess.TimeoutExpired, ValueError):
            if self._supervisor:
                status = self._supervisor.wait(supervisor.GRACE_SECONDS + 2)
                cause = f" with status {status}"
                # A status that stands for no signal raises ValueError, and so is given as it is.
                number = -status if status < 0 else status - _SHELL_SIGNAL_BASE
                cause = f" of {signal.Signals(number).name}"
        hint = "; if nobody killed it, the host ran out of memory" if "KILL" in cause else ""
        self._fail(f"the engine died{cause} while {doing}{hint}")

    def _fail(self, reason: str) -> NoReturn:
        """Stop the worker, and raise an EngineError with `reason` and the end of its log.

        If the cache's disk is full, the error says that instead.
        """
        with self._log as log:
            try:
                # A worker that cannot write its ticket or its log dies without saying why.
                with explaining_write_errors(self.settings.cache), self._new_file() as test_file:
                    test_file.write(bytes(input_limits.MIB))
            finally:
                self._end()
            start = max(0, os.fstat(log.fileno()).st_size - _LOG_BYTES)
            tail = os.pread(log.fileno(), _LOG_BYTES, start).decode(errors="replace")
        lines = [line for line in tail.splitlines() if line.strip()][-_LOG_LINES:]
        heading = "The last output of our process that runs or calls the engine:"
        ending = [heading, *(f"  | {line}" for line in lines)] if lines else []
        raise EngineError("\n".join((reason, *ending))) from None

    def stop(self) -> None:
        """Stop the worker, close its log, and return once its processes and GPU memory are gone."""
        self._end()
        self._log.close()

    def _end(self) -> None:
        """End the worker and its children, and remove its scratch folder, but keep its log."""
        connection, self._connection = self._connection, None
        process, self._supervisor = self._supervisor, None
        if connection:
            connection.close()
        if process is None:
            return
        # A process that is stuck in the driver keeps its lease, but need not keep us.
        deadline = time.monotonic() + _EXIT_SECONDS
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            was_killed = process.wait(_EXIT_SECONDS) < 0
            if was_killed:
                _kill_orphans(process.pid, deadline)
        shutil.rmtree(self.scratch, ignore_errors=True)


def _kill_orphans(session: int, deadline: float) -> None:
    """Kill the processes left in the session of a supervisor that was itself killed.

    It stops trying at `deadline`. The session's id cannot be reused while it has members.
    """
    while (orphans := process_tree.descendants(session)) and time.monotonic() < deadline:
        process_tree.send_signal(signal.SIGKILL, orphans)
        time.sleep(_POLL_SECONDS)
