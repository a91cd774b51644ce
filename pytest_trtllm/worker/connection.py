"""How a worker connects to pytest, on the same host or another, and how each verifies the other."""

from __future__ import annotations

import hmac
import json
import socket
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path

from . import messages

_CONNECT_SECONDS = 30
# How long pytest may take to see a new file on a network file system.
_NOTICE_SECONDS = 90
_RETRY_SECONDS = 0.1
_KEEPALIVE_IDLE_SECONDS, _KEEPALIVE_INTERVAL_SECONDS = 60, 20


@dataclass(frozen=True, repr=False)
class Ticket:
    """How a new worker can reach pytest, in a file that only our user can read.

    Attributes:
        host: The name of pytest's host.
        address: The loopback address on which pytest listens.
        port: Its port there, or None if it does not listen on loopback.
        network_address: The address at which other hosts can reach pytest.
        network_port: Its port there, or None if the worker must be on the same host.
        environment: Variables to set in the worker, as a launcher may not pass them on.
        worker: The secret with which the worker identifies itself.
        parent: The secret with which pytest answers.
    """

    host: str
    address: str
    port: int | None
    network_address: str
    network_port: int | None
    environment: Mapping[str, str]
    worker: str
    parent: str

    @classmethod
    def read(cls, path: Path) -> Ticket:
        """Return the ticket in a JSON file. Exit the process with advice if it cannot be read."""
        try:
            content = json.loads(path.read_text())
        except OSError as error:
            sys.exit(
                f"cannot read {path}: {error.strerror}; the worker must see --trtllm-cache "
                "at the same path as pytest, and as the same user"
            )
        return cls(**{field.name: content[field.name] for field in fields(cls)})


def connect(ticket: Ticket, scratch: Path) -> socket.socket:
    """Return a socket to pytest, after each side has shown the other its secret from the ticket.

    Loopback is tried first, and then the network. `scratch` is the worker's folder in the shared
    cache. Exit the process with a message if pytest cannot be reached or gives the wrong secret.
    """
    target = f"{ticket.address}:{ticket.port}"
    try:
        connection = _connect_on_loopback(ticket)
        if connection is None:
            target = f"{ticket.network_address}:{ticket.network_port or ticket.port}"
            connection = _connect_over_network(ticket, scratch)
        connection.sendall(ticket.worker.encode())
        answer = messages.read_exactly(connection, len(ticket.parent))
    except (OSError, EOFError) as error:
        sys.exit(
            f"cannot reach pytest at {target} ({error}); "
            "set --trtllm-address to an address of its host that this one can reach"
        )
    if not hmac.compare_digest(answer, ticket.parent.encode()):
        sys.exit(f"{target} is not the pytest that started this worker")
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # A host that loses power closes nothing, and by default that is noticed only after two hours.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_IDLE_SECONDS)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _KEEPALIVE_INTERVAL_SECONDS)
    return connection


def _connect_on_loopback(ticket: Ticket) -> socket.socket | None:
    """Return a connection to pytest, or None unless it is on this host and network namespace."""
    is_on_another_host = ticket.network_port and ticket.host != socket.gethostname()
    if is_on_another_host or not ticket.port:
        return None
    with suppress(OSError):
        return socket.create_connection((ticket.address, ticket.port), _CONNECT_SECONDS)
    return None


def _connect_over_network(ticket: Ticket, scratch: Path) -> socket.socket:
    """Ask pytest to listen on the network, and return a connection to it once it does.

    The request is a file in the shared `scratch` folder. Raise OSError if pytest never listens.
    """
    if not ticket.network_port:
        raise ConnectionError("it does not answer on loopback")
    (scratch / messages.ON_ANOTHER_HOST).touch()
    address = ticket.network_address, ticket.network_port
    deadline = time.monotonic() + _NOTICE_SECONDS
    while True:
        try:
            return socket.create_connection(address, _CONNECT_SECONDS)
        except ConnectionRefusedError:
            if time.monotonic() > deadline or not scratch.exists():
                raise
            time.sleep(_RETRY_SECONDS)
