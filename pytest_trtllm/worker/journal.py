"""Finished pieces of long work, on disk until the whole is done, so that a killed run resumes."""

from __future__ import annotations

from collections import UserDict
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..core.errors import EngineError
from . import messages


class Journal(UserDict[str, Any]):
    """A file a piece, in the channel's own encoding. A full disk only costs the resuming."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder
        for path in folder.glob("*.piece"):
            with suppress(OSError, EngineError):
                self.data[path.stem] = messages.decoded(path.read_bytes())

    def __setitem__(self, key: str, value: Any) -> None:
        with suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            (draft := self.folder / f"{key}.draft").write_bytes(messages.encoded(value))
            draft.rename(draft.with_suffix(".piece"))
