"""Keeping the finished pieces of the oracle's work on disk, so that a killed recording resumes."""

from __future__ import annotations

import hashlib
from collections import UserDict
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..core.errors import EngineError
from . import messages


class Journal(UserDict[str, Any]):
    """The oracle's results by key, each in a file of its own under a checksum.

    Reading gives the results that were in the folder when the journal was opened. A damaged one is
    left out, and so is computed again. Setting a key only writes its file, for a later run, and a
    full disk costs no more than that. An engine's outputs are never kept, as nothing shows whether
    it was rebuilt between two runs.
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
            # The checksum shows what a crash has lost, so a thousand pieces need not each wait for
            # the disk. The rename keeps an earlier piece of this key until the new one is whole.
            partial = self.folder / f"{key}.partial"
            partial.write_bytes(_checksum(key, content) + b"\n" + content)
            partial.replace(self.folder / f"{key}.piece")


def _checksum(key: str, content: bytes) -> bytes:
    """Return the hex SHA-256 of a result with its key, so that it is valid under no other key."""
    return hashlib.sha256(key.encode() + b"\n" + content).hexdigest().encode()
