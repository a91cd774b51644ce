"""The processes that we started, and theirs: the only ones that we ever signal."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path


def _kin(pid: int) -> tuple[int, int] | None:
    """Its parent and session; None once it has ended. A zombie has not while threads still exit."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        ended = fields[0] == b"Z" and fields[17] == b"1"
        return None if ended else (int(fields[1]), int(fields[3]))
    except (OSError, IndexError):
        return None


def alive(pid: int) -> bool:
    return _kin(pid) is not None


def of(head: int) -> list[int]:
    """Its descendants, and the session that it leads or led.

    Not its process group, as MPI gives each rank one of its own.
    """
    pids = (int(entry.name) for entry in Path("/proc").glob("[0-9]*"))
    living = {pid: kin for pid in pids if (kin := _kin(pid))}
    found = [head]
    found += [pid for pid, (_, session) in living.items() if session == head and pid != head]
    for parent in found:
        found += [pid for pid, (its, _) in living.items() if its == parent and pid not in found]
    return found[1:]


def send(number: int, pids: Iterable[int]) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)
