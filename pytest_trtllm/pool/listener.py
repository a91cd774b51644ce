"""The socket at which a worker connects to its parent, with a secret from its ticket."""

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

    The launcher does not show where it will be: `mpirun` and `srun` often keep the worker on this
    host. So the network's port is only reserved, and refuses every connection until
    `open_to_other_hosts`.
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
        """Close the listening sockets. A worker's admitted connection stays open."""
        for server in (self._loopback, self._network):
            if server:
                server.close()

    def open_to_other_hosts(self) -> None:
        """Start to accept connections from the network, if a port was reserved for that."""
        if self._network and self._network not in self._listening:
            self._network.listen()
            self._listening.append(self._network)

    def ticket(self) -> bytes:
        """Return the JSON from which a worker learns our addresses and the two sides' secrets.

        It goes in a file, as a command line is public and not all launchers pass on variables.
        """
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
        """Wait for the caller that sends the worker's secret, and return its connection.

        `readable` waits a moment, and returns a socket that has data or None. Other callers get no
        answer, and cannot delay our worker by staying silent.
        """
        secret = self._secrets["worker"].encode()
        received: dict[socket.socket, bytes] = {}
        try:
            while True:
                caller = readable([*received, *self._listening])
                if caller is None:
                    continue
                if caller in self._listening:
                    with suppress(ConnectionError):
                        received[caller.accept()[0]] = b""
                    if len(received) > _MOST_CALLERS:
                        oldest = next(iter(received))
                        del received[oldest]
                        oldest.close()
                    continue
                piece = b""
                with suppress(OSError):
                    piece = caller.recv(len(secret) - len(received[caller]))
                received[caller] += piece
                if hmac.compare_digest(received[caller], secret):
                    caller.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    caller.sendall(self._secrets["parent"].encode())
                    del received[caller]
                    return caller
                if not piece or len(received[caller]) == len(secret):
                    del received[caller]
                    caller.close()
        finally:
            for stranger in received:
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
