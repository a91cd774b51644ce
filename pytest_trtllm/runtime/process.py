"""One worker process, from the parent's side."""

from __future__ import annotations

import hmac
import json
import os
import secrets
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NoReturn

from ..core.errors import EngineError
from ..core.settings import Settings
from ..store.files import writing
from ..worker import messages
from . import launcher
from .leases import Lease

_LOG_LINES = 40
_CLOSE_SECONDS = 30.0
_POLL_SECONDS = 0.1


class WorkerProcess:
    """Starts a worker under a keeper (worker/keeper.py), and calls it with deadlines.

    With no `lease`, the launcher decides which GPUs the worker sees. `controller` is a process
    whose death must end the worker, besides this one's.
    """

    def __init__(
        self, settings: Settings, lease: Lease | None, ranks: int = 1, controller: int | None = None
    ) -> None:
        self.settings = settings
        self._timeouts = {
            "load": settings.load_timeout,
            "generate": settings.generate_timeout,
            "close": _CLOSE_SECONDS,
        }
        self._connection: socket.socket | None = None
        self._keeper: subprocess.Popen[bytes] | None = None
        # Under the cache, which a worker on another host can reach too.
        with writing(settings.cache):
            (settings.cache / "workers").mkdir(parents=True, exist_ok=True)
            self.scratch = Path(tempfile.mkdtemp(dir=settings.cache / "workers"))
            self._log = tempfile.TemporaryFile(dir=self.scratch)  # noqa: SIM115
        try:
            with self._listener() as listener:
                ticket = self._write_ticket(listener)
                self._start(lease, ranks, controller or os.getpid())
                self._accept(listener, ticket)
        except BaseException:
            self.stop()
            raise

    @property
    def alive(self) -> bool:
        return self._keeper is not None

    def _listener(self) -> socket.socket:
        remote = launcher.may_leave_host(self.settings.launcher)
        host = self.settings.address or ("" if remote else "127.0.0.1")
        try:
            return socket.create_server((host, 0))
        except OSError as error:
            raise EngineError(
                f"cannot listen on {host!r}: {error}; check --trtllm-address"
            ) from None

    def _write_ticket(self, listener: socket.socket) -> dict[str, Any]:
        """A file, as a command line is public and launchers do not all pass on the environment."""
        ticket = {
            "host": self.settings.address or socket.gethostname(),
            "port": listener.getsockname()[1],
            "worker": secrets.token_hex(32),
            "parent": secrets.token_hex(32),
            "environment": {n: os.environ[n] for n in ("TLLM_LOG_LEVEL",) if n in os.environ},
        }
        with writing(self.scratch):
            (self.scratch / "ticket").write_text(json.dumps(ticket))
        return ticket

    def _start(self, lease: Lease | None, ranks: int, controller: int) -> None:
        theirs, self._lifeline = os.pipe()
        keeper = [sys.executable, "-I", "-S", launcher.BOOT, "keep", str(theirs), str(controller)]
        worker = launcher.command(self.settings.launcher, ranks, self.scratch / "ticket")
        try:
            self._keeper = subprocess.Popen(
                [*keeper, str(self.scratch), *worker],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=subprocess.STDOUT,
                env=launcher.environment(lease.gpus if lease else (), lease is not None),
                pass_fds=[theirs, *(held.descriptor for held in (lease.locks if lease else ()))],
                start_new_session=True,
            )
        finally:
            os.close(theirs)

    def _accept(self, listener: socket.socket, ticket: dict[str, Any]) -> None:
        """Strangers get no answer, and cannot hold up our worker by staying silent."""
        deadline = time.monotonic() + self.settings.load_timeout
        secret = ticket["worker"].encode()
        heard: dict[socket.socket, bytes] = {}
        with ExitStack() as callers:
            while self._connection is None:
                ready = self._wait([listener, *heard], deadline, "starting", "load")
                if ready is listener:
                    heard[callers.enter_context(listener.accept()[0])] = b""
                    if len(heard) > 64:
                        heard.pop(oldest := next(iter(heard)))
                        oldest.close()
                    continue
                piece = b""
                with suppress(OSError):
                    piece = ready.recv(len(secret) - len(heard[ready]))
                heard[ready] += piece
                if hmac.compare_digest(heard[ready], secret):
                    self._connection = ready.dup()
                elif not piece or len(heard[ready]) == len(secret):
                    del heard[ready]
                    ready.close()
        self._connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connection.sendall(ticket["parent"].encode())

    def _wait(
        self, sockets: list[socket.socket], deadline: float, doing: str, phase: str
    ) -> socket.socket:
        while not (ready := select.select(sockets, [], [], _POLL_SECONDS)[0]):
            if self._keeper and self._keeper.poll() is not None:
                self._died(doing)
            if time.monotonic() > deadline:
                seconds = self._timeouts[phase]
                self.fail(
                    f"the engine was still {doing} after {seconds:g} s and was stopped; "
                    f"if it is only slow, raise --trtllm-{phase}-timeout"
                )
        return ready[-1]

    def call(self, name: str, *arguments: Any, doing: str, phase: str = "generate") -> Any:
        """An EngineError leaves the worker stopped, as its state is then unknown."""
        connection = self._connection
        if connection is None:
            raise EngineError("the worker has stopped")
        seconds = self._timeouts[phase]
        try:
            connection.settimeout(seconds)
            messages.send(connection, (name, arguments))
            self._wait([connection], time.monotonic() + seconds, doing, phase)
            kind, answer = messages.receive(connection)
        except (OSError, EOFError):
            self._died(doing)
        except BaseException as error:
            # An answer that came later would be taken for the next call's.
            if not isinstance(error, ValueError):
                self.stop()
            raise
        if kind == "EngineError":
            memory = "out of memory" in answer.lower() or "MemoryError" in answer
            self.fail(
                f"the engine {'ran out of memory' if memory else 'failed'} while {doing}: {answer}"
            )
        if kind != "ok":
            raise messages.ERRORS[kind](answer)
        return answer

    def _died(self, doing: str) -> NoReturn:
        status = None
        with suppress(subprocess.TimeoutExpired):
            status = self._keeper.wait(2) if self._keeper else None
        cause = "" if status is None else f" with status {status}"
        with suppress(ValueError):
            cause = f" of {signal.Signals((status or 0) - 128).name}"
        hint = "; if nobody killed it, the host ran out of memory" if "KILL" in cause else ""
        self.fail(f"the engine died{cause} while {doing}{hint}")

    def fail(self, reason: str) -> NoReturn:
        self._end()
        size = os.fstat(self._log.fileno()).st_size
        tail = os.pread(self._log.fileno(), 16384, max(0, size - 16384)).decode(errors="replace")
        self._log.close()
        lines = [line for line in tail.splitlines() if line.strip()][-_LOG_LINES:]
        ending = ["The end of its log:", *(f"  | {line}" for line in lines)] if lines else []
        raise EngineError("\n".join((reason, *ending))) from None

    def stop(self) -> None:
        """Returns once every process is gone, and with them their GPU memory."""
        self._end()
        self._log.close()

    def _end(self) -> None:
        connection, self._connection = self._connection, None
        keeper, self._keeper = self._keeper, None
        if connection:
            connection.close()
        if keeper:
            os.close(self._lifeline)
            with suppress(subprocess.TimeoutExpired):
                if keeper.wait(60) < 0:
                    # Somebody killed the keeper itself; its group is ours while it has members.
                    with suppress(ProcessLookupError):
                        os.killpg(keeper.pid, signal.SIGKILL)
        shutil.rmtree(self.scratch, ignore_errors=True)
