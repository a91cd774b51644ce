"""This process's descendants, which are the only processes that we ever signal."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path


def descendants() -> list[int]:
    """Found by parentage, as MPI puts its ranks in process groups of their own."""
    children: dict[int, list[int]] = {}
    for entry in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):
            parent = int((entry / "stat").read_bytes().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(entry.name))
    found = [os.getpid()]
    for pid in found:
        found += children.pop(pid, [])
    return found[1:]


def signal_descendants(number: int) -> None:
    for pid in descendants():
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)
