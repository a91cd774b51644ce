"""Finished pieces of long work, on disk until the whole is done, so that a killed run resumes."""

from __future__ import annotations

import hashlib
from collections import UserDict
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..core.errors import EngineError
from . import messages


class Journal(UserDict[str, Any]):
    """A mapping that keeps each of the oracle's results in a file, under a checksum.

    A damaged piece is left out, and so computed again. A full disk only costs the resuming.
    An engine's outputs are never kept: nothing tells whether it was rebuilt between two runs.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder
        for path in folder.glob("*.piece"):
            with suppress(OSError, EngineError):
                checksum, _, content = path.read_bytes().partition(b"\n")
                if checksum == _checksum(path.stem, content):
                    self.data[path.stem] = messages.decoded(content)

    def __setitem__(self, key: str, value: Any) -> None:
        content = messages.encoded(value)
        with suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            temporary = self.folder / f"{key}.draft"
            temporary.write_bytes(_checksum(key, content) + b"\n" + content)
            temporary.rename(temporary.with_suffix(".piece"))


def _checksum(key: str, content: bytes) -> bytes:
    """Return a checksum that also ties the content to its key."""
    return hashlib.sha256(key.encode() + b"\n" + content).hexdigest().encode()
