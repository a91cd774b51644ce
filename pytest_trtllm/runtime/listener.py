"""Where a worker connects to its parent. Only the holder of the ticket gets in."""

from __future__ import annotations

import hmac
import json
import os
import secrets
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress

from ..core.errors import ConfigError
from ..core.settings import Settings
from .launcher import may_leave_host

_LOOPBACK = "127.0.0.1"
_MOST_CALLERS = 64


class Listener:
    """Open to other hosts only if a launcher may put the worker there."""

    def __init__(self, settings: Settings) -> None:
        self._address = settings.address or ("" if may_leave_host(settings.launcher) else _LOOPBACK)
        family = socket.AF_INET6 if ":" in self._address else socket.AF_INET
        try:
            self._listener = socket.create_server((self._address, 0), family=family)
        except OSError as error:
            raise ConfigError(
                f"cannot listen on {self._address!r}: {error}; "
                "set --trtllm-address to an address of this host"
            ) from None
        self._secrets = {"worker": secrets.token_hex(32), "parent": secrets.token_hex(32)}

    def close(self) -> None:
        self._listener.close()

    def ticket(self) -> bytes:
        """For a file, as a command line is public and launchers do not all pass on variables."""
        content = {
            "address": self._address,
            "host": socket.gethostname(),
            "port": self._listener.getsockname()[1],
            "environment": {n: os.environ[n] for n in ("TLLM_LOG_LEVEL",) if n in os.environ},
        }
        return json.dumps(content | self._secrets).encode()

    def admit(self, readable: Callable[[Sequence[socket.socket]], socket.socket]) -> socket.socket:
        """Strangers get no answer, and cannot hold up our worker by staying silent."""
        secret = self._secrets["worker"].encode()
        heard: dict[socket.socket, bytes] = {}
        try:
            while True:
                caller = readable([*heard, self._listener])
                if caller is self._listener:
                    with suppress(ConnectionError):
                        heard[self._listener.accept()[0]] = b""
                    if len(heard) > _MOST_CALLERS:
                        del heard[oldest := next(iter(heard))]
                        oldest.close()
                    continue
                piece = b""
                with suppress(OSError):
                    piece = caller.recv(len(secret) - len(heard[caller]))
                heard[caller] += piece
                if hmac.compare_digest(heard[caller], secret):
                    caller.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    caller.sendall(self._secrets["parent"].encode())
                    del heard[caller]
                    return caller
                if not piece or len(heard[caller]) == len(secret):
                    del heard[caller]
                    caller.close()
        finally:
            for stranger in heard:
                stranger.close()
