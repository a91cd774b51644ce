"""The messages between pytest and a worker: length-prefixed JSON, sent over a socket.

They may cross hosts and interpreters, so they are not pickled. They do not use stdout, where
engines print. Besides plain values, a message may contain the dataclasses of `core`.
"""

from __future__ import annotations

import base64
import dataclasses
import json
import socket
import struct
from collections.abc import Mapping
from typing import Any

from ..core import (
    chat,
    deployment,
    errors,
    fault_fit,
    generation,
    input_limits,
    llm,
    media,
    parts,
    pooling,
    quantization,
    sampling,
    spec,
)
from ..core.frozen import FrozenMap

# A worker makes this file in its scratch folder when it cannot reach its parent on loopback.
ON_ANOTHER_HOST = "on-another-host"
# The dataclasses that a message may contain, by name.
_DATACLASSES: dict[str, Any] = {
    name: value
    for module in (
        chat,
        deployment,
        fault_fit,
        generation,
        llm,
        media,
        parts,
        pooling,
        quantization,
        sampling,
        spec,
    )
    for name, value in vars(module).items()
    if dataclasses.is_dataclass(value)
}
# The errors that pytest raises again under their own class when a worker reports them, by name.
ERRORS = {
    error.__name__: error
    for error in (errors.ConfigError, errors.Unsupported, errors.Unavailable, errors.EngineError)
}
_LENGTH_PREFIX = struct.Struct("!Q")
_MAX_READ_BYTES = 1 << 20
_SCALARS = frozenset((str, int, float, bool, type(None)))


def _tagged(value: Any) -> Any:
    """Return a value as plain JSON, with each mapping, bytes or dataclass as `{tag: content}`.

    The tag says which type to restore. Mappings become lists of pairs, so integer keys survive.
    Raise ConfigError for a value of any other type.
    """
    if isinstance(value, str | int | float | None):
        return value
    # Most values are in containers of numbers alone, which need no call for each.
    if isinstance(value, list | tuple):
        return value if _SCALARS.issuperset(map(type, value)) else list(map(_tagged, value))
    if isinstance(value, Mapping):
        if _SCALARS.issuperset(map(type, value.values())):
            return {"map": list(value.items())}
        return {"map": [[key, _tagged(item)] for key, item in value.items()]}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if type(value).__name__ not in _DATACLASSES:
        raise errors.ConfigError(f"{value!r} cannot be sent to a worker; use plain values")
    names = [field.name for field in dataclasses.fields(value)]
    return {type(value).__name__: [[name, _tagged(getattr(value, name))] for name in names]}


def _untagged(tagged: dict[str, Any]) -> Any:
    """Return the bytes, frozen mapping or dataclass that a JSON `{tag: content}` stands for."""
    ((tag, content),) = tagged.items()
    if tag == "bytes":
        return base64.b64decode(content)
    items = {key: tuple(item) if isinstance(item, list) else item for key, item in content}
    return FrozenMap(items) if tag == "map" else _DATACLASSES[tag](**items)


def encoded(message: Any) -> bytes:
    """Return a message as JSON bytes from which its types can be restored, without a length."""
    return json.dumps(_tagged(message), separators=(",", ":")).encode()


def framed(message: Any) -> bytes:
    """Return the bytes to send for a message: its length in 8 bytes, and then its JSON."""
    data = encoded(message)
    return _LENGTH_PREFIX.pack(len(data)) + data


def receive(connection: socket.socket) -> Any:
    """Wait for the next message on a socket, and return it decoded.

    Raise EOFError if the socket closes, and EngineError if the message is too large or malformed.
    """
    (size,) = _LENGTH_PREFIX.unpack(read_exactly(connection, _LENGTH_PREFIX.size))
    if size > input_limits.MESSAGE_BYTES:
        raise errors.EngineError(
            f"a message between pytest and the worker is over {input_limits.MESSAGE_BYTES >> 30} "
            "GiB; ask for fewer requests or logits in one call"
        )
    return decoded(read_exactly(connection, size))


def decoded(data: bytes) -> Any:
    """Return the message in some JSON bytes, with its types restored, or raise EngineError."""
    try:
        return json.loads(data, object_hook=_untagged)
    except errors.TrtllmError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise errors.EngineError(
            f"cannot read a message between pytest and the worker ({error!r:.200}); "
            "run the same release of pytest-trtllm on both sides"
        ) from None


def read_exactly(connection: socket.socket, size: int) -> bytes:
    """Wait for `size` bytes from a socket and return them. Raise EOFError if it closes first."""
    data = bytearray()
    while len(data) < size:
        piece = connection.recv(min(size - len(data), _MAX_READ_BYTES))
        if not piece:
            raise EOFError("the channel closed")
        data += piece
    return bytes(data)
