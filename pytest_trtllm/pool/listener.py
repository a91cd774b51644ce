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
    """Listens on loopback, and on the network only once the worker turns out to be elsewhere.

    A launcher's words do not tell: `mpirun` and `srun` often keep the worker on this host. So the
    network's port is only reserved, and refuses every connection until `open_to_other_hosts`.
    """

    def __init__(self, settings: Settings) -> None:
        self._network_address = settings.address or ""
        self._network: socket.socket | None = None
        if settings.address or may_leave_host(settings.launcher):
            self._network = _reserve_port(self._network_address)
        self._loopback: socket.socket | None = None
        try:
            self._loopback = socket.create_server((_LOOPBACK, 0))
        except OSError as error:
            # A bare network namespace has no loopback, which a worker elsewhere does not need.
            if not self._network:
                raise ConfigError(
                    f"cannot listen on {_LOOPBACK}: {error}; "
                    "set --trtllm-address to an address of this host"
                ) from None
        self._listening = [self._loopback] if self._loopback else []
        self._secrets = {"worker": secrets.token_hex(32), "parent": secrets.token_hex(32)}

    def close(self) -> None:
        for server in (self._loopback, self._network):
            if server:
                server.close()

    def open_to_other_hosts(self) -> None:
        if self._network and self._network not in self._listening:
            self._network.listen()
            self._listening.append(self._network)

    def ticket(self) -> bytes:
        """For a file, as a command line is public and launchers do not all pass on variables."""
        content = {
            "host": socket.gethostname(),
            "address": _LOOPBACK,
            "port": self._loopback.getsockname()[1] if self._loopback else None,
            "network_address": self._network_address or socket.gethostname(),
            "network_port": self._network.getsockname()[1] if self._network else None,
            "environment": {n: os.environ[n] for n in ("TLLM_LOG_LEVEL",) if n in os.environ},
        }
        return json.dumps(content | self._secrets).encode()

    def admit(
        self, readable: Callable[[Sequence[socket.socket]], socket.socket | None]
    ) -> socket.socket:
        """Return the worker's connection. `readable` waits a while for a socket with data.

        Strangers get no answer, and cannot hold up our worker by staying silent.
        """
        secret = self._secrets["worker"].encode()
        heard: dict[socket.socket, bytes] = {}
        try:
            while True:
                caller = readable([*heard, *self._listening])
                if caller is None:
                    continue
                if caller in self._listening:
                    with suppress(ConnectionError):
                        heard[caller.accept()[0]] = b""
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


def _reserve_port(address: str) -> socket.socket:
    """Return a socket that is bound to a free port of `address`, and does not listen yet."""
    reserved = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    try:
        reserved.bind((address, 0))
    except OSError as error:
        reserved.close()
        raise ConfigError(
            f"cannot listen on {address!r}: {error}; "
            "set --trtllm-address to an address of this host"
        ) from None
    return reserved
