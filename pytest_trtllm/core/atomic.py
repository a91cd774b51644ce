"""Writing files so that a reader sees the old content or the new, and never a part of either.

The new content is written in a temporary folder beside its destination, and then renamed. A
process that is killed leaves that folder behind, and a later write to the same place removes it.
"""

from __future__ import annotations

import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX, _SUFFIX = ".pytest-trtllm-", ".tmp"
# A write takes seconds. The rest is a margin for the clock of a network file system.
ABANDONED_AFTER_SECONDS = 3600


def write_bytes(path: Path, data: bytes) -> None:
    """Create or replace a file in one step, and make its folder if that is missing."""
    with temporary_path_for(path) as temporary:
        write_and_sync(temporary, data)
        temporary.replace(path)


def write_and_sync(path: Path, data: bytes) -> None:
    """Write a file in place, and return only once its content has reached the disk."""
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def temporary_path_for(destination: Path) -> Iterator[Path]:
    """Yield an unused path, at which to make a file or folder and rename it to `destination`.

    Whatever is still at that path afterwards is removed. The destination's parent folder is made
    if it is missing, and is first cleared of what killed writers left there long ago.
    """
    _remove_abandoned(destination.parent)
    with temporary_folder(destination.parent, _PREFIX, _SUFFIX) as folder:
        yield folder / "new"


@contextmanager
def temporary_folder(parent: Path, prefix: str, suffix: str = "") -> Iterator[Path]:
    """Yield a new, empty folder in `parent`, and remove it afterwards unless it was renamed.

    It has the permissions that the umask gives, as caches and references are shared among users.
    """
    parent.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(suffix, prefix, parent))
    try:
        # `mkdtemp` closes the folder to other users. The umask cannot be read without changing it
        # for every thread, so the mode is copied from a folder that is made in the usual way.
        example = folder / "example"
        example.mkdir()
        # Some mounts have fixed permissions, and refuse to change them.
        with suppress(OSError):
            shutil.copymode(example, folder)
        example.rmdir()
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned(parent: Path) -> None:
    """Remove our temporary folders in `parent` that are too old to belong to a live writer."""
    for folder in parent.glob(f"{_PREFIX}*{_SUFFIX}"):
        with suppress(OSError):
            if time.time() - folder.stat().st_mtime > ABANDONED_AFTER_SECONDS:
                shutil.rmtree(folder)
