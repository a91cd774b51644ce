"""Finding and signalling the processes that we started, and theirs. No other is ever signalled."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

# Positions in /proc/PID/stat, counted from the field after the command's name.
_STATE, _PARENT, _SESSION, _THREADS = 0, 1, 3, 17


class _Ancestry(NamedTuple):
    """The process id of a process's parent, and the id of its session."""

    parent: int
    session: int


def _ancestry(pid: int) -> _Ancestry | None:
    """Return a process's parent and session, or None if it has ended.

    A zombie has not ended while some of its threads are still exiting.
    """
    try:
        _, _, after_name = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")
        fields = after_name.split()
        if fields[_STATE] == b"Z" and fields[_THREADS] == b"1":
            return None
        return _Ancestry(int(fields[_PARENT]), int(fields[_SESSION]))
    except (OSError, IndexError):
        return None


def is_alive(pid: int) -> bool:
    """Return whether a process is still running. One that only waits to be reaped is not."""
    return _ancestry(pid) is not None


def descendants(head: int) -> list[int]:
    """Return the ids of all live processes that stem from the process `head`, without its own.

    Those are its descendants, and the members of the session that it leads or led, with theirs.
    Its process group would not do, as MPI gives each rank a group of its own.
    """
    pids = (int(entry.name) for entry in Path("/proc").glob("[0-9]*"))
    living = {pid: ancestry for pid in pids if (ancestry := _ancestry(pid))}
    family = [head]
    family += [pid for pid in living if living[pid].session == head and pid != head]
    # The list grows while it is walked, so this reaches every generation.
    for member in family:
        family += [pid for pid in living if living[pid].parent == member and pid not in family]
    family.remove(head)
    return family


def send_signal(number: int, pids: Iterable[int]) -> None:
    """Send the signal of this number to each process, except those gone or closed to us."""
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)
