"""Starts a server from the user's command, and stops it."""

from __future__ import annotations

import re
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable

from ...core import input_limits
from ...core import validation as check
from ...core.deployment import Deployment
from ...core.errors import ConfigError, EngineError
from ...core.spec import LIMITS

# Braces around anything but one word, as in JSON, are left as the user wrote them.
_PLACEHOLDER = re.compile(r"\{(\w+)\}")
# The seconds between SIGTERM and SIGKILL, between checks for readiness, and for the last output.
_STOP_GRACE = 10
_POLL_INTERVAL = 0.1
_OUTPUT_GRACE = 1


def free_port() -> int:
    """Return a TCP port that is free on 127.0.0.1 at this moment."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def filled_command(deployment: Deployment, port: int) -> list[str]:
    """Return the spec's server command with placeholders such as {port} and {model} filled in.

    Raise ConfigError for a placeholder that is unknown or has no value, and for a command that
    lacks {port}, or lacks {checkpoint} although the spec has one.
    """
    spec = deployment.spec
    fields = ("dtype", "quantization", "kv_cache_dtype", "tp", "pp", "ep", *LIMITS)
    values = {name: getattr(spec, name) for name in fields} | {
        "port": port,
        "model": deployment.model_dir,
        "checkpoint": deployment.weights_dir,
    }
    used = {name for word in spec.server for name in _PLACEHOLDER.findall(word)}
    check.known_keys(sorted(used), values, "placeholder in the server command")
    if unset := sorted(name for name in used if values[name] is None):
        raise ConfigError(f"the server command uses {{{unset[0]}}}, which is not set; set it")
    if "port" not in used:
        raise ConfigError("the server command has no {port}; pass it as the port to listen on")
    if spec.checkpoint and "checkpoint" not in used:
        raise ConfigError(
            f"the server command has no {{checkpoint}}, so {spec.checkpoint} might not be what "
            "is tested; pass it as the model to load"
        )
    return [_PLACEHOLDER.sub(lambda match: str(values[match[1]]), word) for word in spec.server]


class ServerProcess:
    """A server running as our child process, started when this object is made.

    Its output goes to our stderr through `redact`, as servers print their settings and API key.
    """

    def __init__(self, command: list[str], redact: Callable[[str], str]) -> None:
        self._program = command[0]
        try:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
            )
        except OSError as error:
            raise ConfigError(
                f"cannot start the server {self._program!r}: {error.strerror}; give the command "
                "as a list of words, the first being a program on PATH"
            ) from None
        self._relay = threading.Thread(target=self._copy_output, args=[redact], daemon=True)
        self._relay.start()

    def _copy_output(self, redact: Callable[[str], str]) -> None:
        """Copy the server's output to our stderr until it ends, redacted, with long lines cut."""
        assert self._process.stdout
        with self._process.stdout as output:
            while line := output.readline(input_limits.LOG_LINE):
                shown = redact(line)
                # Discard the rest of a line that is over the limit.
                while len(line) == input_limits.LOG_LINE and not line.endswith("\n"):
                    line = output.readline(input_limits.LOG_LINE)
                print(shown.removesuffix("\n"), file=sys.stderr, flush=True)

    def wait_until(self, ready: Callable[[], bool], timeout: float) -> None:
        """Poll until `ready()`. Raise EngineError if the server exits or `timeout` seconds pass."""
        deadline = time.monotonic() + timeout
        while not ready():
            self.check_alive()
            if time.monotonic() > deadline:
                raise EngineError(
                    f"the server {self._program} was not ready on 127.0.0.1 after {timeout:g} s; "
                    "read its log, or raise the option startup_timeout"
                )
            time.sleep(_POLL_INTERVAL)

    def check_alive(self) -> None:
        """Raise EngineError, with the exit code or signal, if the server process has ended."""
        code = self._process.poll()
        if code is None:
            return
        self._relay.join(_OUTPUT_GRACE)
        ending = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
        raise EngineError(f"the server {self._program} {ending}; read its log")

    def stop(self) -> None:
        """Terminate the server, and kill it if it has not exited after a grace period.

        Any processes that the server started end with the worker.
        """
        self._process.terminate()
        try:
            self._process.wait(_STOP_GRACE)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._relay.join(_OUTPUT_GRACE)
