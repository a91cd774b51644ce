"""The channel between parent and worker: length-prefixed JSON of core's values.

It may cross hosts and interpreters, so it is not pickle. It is not stdout, where engines print.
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
    generation,
    input_limits,
    llm,
    quantization,
    sampling,
    spec,
)
from ..core.frozen import FrozenMap

# A worker makes this file in its scratch folder when it cannot reach its parent on loopback.
ON_ANOTHER_HOST = "on-another-host"
_VALUES: dict[str, Any] = {
    name: kind
    for module in (chat, deployment, generation, llm, quantization, sampling, spec)
    for name, kind in vars(module).items()
    if dataclasses.is_dataclass(kind)
}
ERRORS = {
    kind.__name__: kind
    for kind in (errors.ConfigError, errors.Unsupported, errors.Unavailable, errors.EngineError)
}
_LENGTH = struct.Struct("!Q")


def _tagged(value: Any) -> Any:
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, list | tuple):
        return [_tagged(item) for item in value]
    if isinstance(value, Mapping):
        return {"map": [[key, _tagged(item)] for key, item in value.items()]}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if type(value).__name__ not in _VALUES:
        raise errors.ConfigError(f"{value!r} cannot be sent to a worker; use plain values")
    fields = dataclasses.fields(value)
    return {type(value).__name__: [[f.name, _tagged(getattr(value, f.name))] for f in fields]}


def _untagged(tagged: dict[str, Any]) -> Any:
    ((tag, content),) = tagged.items()
    if tag == "bytes":
        return base64.b64decode(content)
    items = {key: tuple(item) if isinstance(item, list) else item for key, item in content}
    return FrozenMap(items) if tag == "map" else _VALUES[tag](**items)


def encoded(message: Any) -> bytes:
    return json.dumps(_tagged(message), separators=(",", ":")).encode()


def framed(message: Any) -> bytes:
    data = encoded(message)
    return _LENGTH.pack(len(data)) + data


def receive(connection: socket.socket) -> Any:
    (size,) = _LENGTH.unpack(read_exactly(connection, _LENGTH.size))
    if size > input_limits.MESSAGE_BYTES:
        raise errors.EngineError(
            f"a message between pytest and the worker is over {input_limits.MESSAGE_BYTES >> 30} "
            "GiB; ask for fewer requests or logits in one call"
        )
    return decoded(read_exactly(connection, size))


def decoded(data: bytes) -> Any:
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
    data = bytearray()
    while len(data) < size:
        piece = connection.recv(min(size - len(data), 1 << 20))
        if not piece:
            raise EOFError("the channel closed")
        data += piece
    return bytes(data)
