"""Sharing a node's GPUs between processes, of one pytest run or several.

Waiters stand in one queue, and none takes a GPU that one before it could use, so a wide job cannot
starve. Each takes all its GPUs or none and holds nothing while it waits, so none can deadlock.
Places in the queue and leases are flocks, so a dead process holds neither.

A flock belongs to a file and not to its name, so whoever removes a lock file could lock a new one.
On Linux a lease therefore also holds a name in the abstract socket namespace, which has no file to
remove. The flock is still needed, as containers may share the folder and not that namespace.
"""

from __future__ import annotations

import errno
import json
import os
import secrets
import socket
import stat
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ..core.deployment import Gpu
from ..core.errors import ConfigError
from ..core.frozen import digest, thaw
from ..store.files import Lock, explaining_write_errors, lock, safe_name, try_lock

_POLL_SECONDS = 0.05
# A waiter's death changes no file, so the queue is read again after this many polls anyway.
_POLLS_FOR_A_DEATH = 20


def lease_folder() -> Path:
    """Return the folder of lock files through which all runs on this node share its GPUs."""
    # Not under TMPDIR, which schedulers set for each job: every run on the node must meet here.
    return Path(os.environ.get("TRTLLM_TEST_LEASES") or "/tmp/pytest-trtllm-leases")


@dataclass(frozen=True)
class Lease:
    """The exclusive use of some GPUs, which lasts for as long as its locks are open."""

    gpus: Sequence[Gpu] = ()
    locks: Sequence[Lock] = ()

    def release(self) -> None:
        """Close this process's locks on the GPUs, so that others can lease them."""
        for gpu_lock in self.locks:
            gpu_lock.release()


@dataclass(frozen=True)
class _Waiter:
    """A place in the queue, for `count` of the GPUs in `uuids`.

    `arrival` is in nanoseconds of the monotonic clock, and `run` identifies the waiter's pytest
    run.
    """

    arrival: int
    run: int
    count: int
    uuids: list[str]


def acquire(
    candidates: Sequence[Gpu],
    count: int,
    before_waiting: Callable[[], None] = lambda: None,
    run: int | None = None,
) -> Lease:
    """Wait in the node's queue until `count` of the `candidates` are free, and lease them.

    `before_waiting` must release the caller's other leases. `run` is the same in all the processes
    of one pytest run.
    """
    if count == 0:
        return Lease()
    folder = lease_folder()
    waiter = _Waiter(
        time.monotonic_ns(), run or os.getpid(), count, [gpu.uuid for gpu in candidates]
    )
    with _queueing(folder, waiter):
        while True:
            with _lock_queue(folder):
                unreserved = _unreserved(folder, waiter, candidates)
                if lease := _take(folder, unreserved, count):
                    return lease
                files_seen = _file_names(folder)
            before_waiting()
            # Behind others, only a change of the queue can help, or a death in it.
            polls = 1 if len(unreserved) >= count else _POLLS_FOR_A_DEATH
            for _ in range(polls):
                time.sleep(_POLL_SECONDS)
                if _file_names(folder) != files_seen:
                    break


def acquire_if_free(candidates: Sequence[Gpu], count: int) -> Lease | None:
    """Lease `count` of the `candidates` that nobody has or waits for, or else return None."""
    folder = lease_folder()
    # It belongs to no run, so it is behind every waiter.
    waiter = _Waiter(time.monotonic_ns(), 0, count, [gpu.uuid for gpu in candidates])
    with _lock_queue(folder):
        return _take(folder, _unreserved(folder, waiter, candidates), count)


def _lock_queue(folder: Path) -> Lock:
    """Lock the queue, and make the folder first if it is new or has been cleaned away."""
    with explaining_write_errors(folder), suppress(FileExistsError):
        folder.mkdir(parents=True)
        # As in /tmp, every user may add files and none may remove another's.
        folder.chmod(0o777 | stat.S_ISVTX)
    with explaining_write_errors(folder):
        mode = stat.S_IMODE(folder.stat().st_mode)
    if mode & stat.S_IWOTH and not mode & stat.S_ISVTX:
        # Only the folder's owner can. Until then, leases are still safe by their socket names.
        with suppress(PermissionError):
            folder.chmod(mode | stat.S_ISVTX)
    return _for_all_users(lock(folder / "queue"))


def _file_names(folder: Path) -> set[str]:
    """Return the names of the files in the folder, or none if it does not exist."""
    try:
        return set(os.listdir(folder))  # noqa: PTH208 - polled, so it must be cheap
    except FileNotFoundError:
        return set()


def _for_all_users(file_lock: Lock) -> Lock:
    """Make a lock's file readable by every user, so that they can lock it too, and return it."""
    with suppress(PermissionError):
        os.fchmod(file_lock.descriptor, 0o644)
    return file_lock


@contextmanager
def _queueing(folder: Path, waiter: _Waiter) -> Iterator[None]:
    """Keep a place in the queue for the waiter, as a locked file, for the length of the block."""
    place = folder / f"waiting-{secrets.token_hex(8)}"
    with ExitStack() as cleanup:
        with _lock_queue(folder), explaining_write_errors(place):
            place_lock = cleanup.enter_context(_for_all_users(lock(place)))
            os.write(place_lock.descriptor, json.dumps(thaw(waiter)).encode())
        try:
            yield
        finally:
            with _lock_queue(folder):
                place.unlink(missing_ok=True)


def _unreserved(folder: Path, waiter: _Waiter, candidates: Sequence[Gpu]) -> list[Gpu]:
    """Return the candidates that nobody ahead of the waiter in the queue could use."""
    queue = _in_turn([waiter, *(other for other in _waiters(folder) if other != waiter)])
    reserved = {uuid for other in queue[: queue.index(waiter)] for uuid in other.uuids}
    return [gpu for gpu in candidates if gpu.uuid not in reserved]


def _take(folder: Path, candidates: Sequence[Gpu], count: int) -> Lease | None:
    """Lease the first `count` free candidates without waiting, or return None if too few are."""
    gpus: list[Gpu] = []
    locks: list[Lock] = []
    for gpu in candidates:
        if gpu_locks := _lock_gpu(folder, gpu):
            gpus.append(gpu)
            locks += gpu_locks
            if len(gpus) == count:
                return Lease(gpus, locks)
    Lease(gpus, locks).release()
    return None


def _lock_gpu(folder: Path, gpu: Gpu) -> list[Lock]:
    """Lock one GPU without waiting, and return the locks, or none if it is leased already."""
    path = folder / f"gpu-{safe_name(gpu.uuid)}"
    if not (file_lock := try_lock(path)):
        return []
    _for_all_users(file_lock)
    if sys.platform != "linux":
        return [file_lock]
    try:
        # The socket only owns its name. It never listens, so nothing can connect to it.
        with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM) as owner:
            owner.bind(f"\0pytest-trtllm-lease-{digest(str(path.resolve()))}")
            return [file_lock, Lock(owner.detach())]
    except OSError as error:
        file_lock.release()
        if error.errno == errno.EADDRINUSE:
            return []
        raise ConfigError(
            f"cannot lease {gpu.uuid}, as binding a Unix socket failed: {error.strerror}; "
            "allow Unix sockets in this sandbox"
        ) from None


def _waiters(folder: Path) -> Iterator[_Waiter]:
    """Yield the live waiters in the queue, and remove the places of dead processes."""
    for place in folder.glob("waiting-*"):
        if abandoned := try_lock(place):
            with abandoned, suppress(OSError):
                place.unlink()
        else:
            # A place whose file was removed only loses its turn.
            with suppress(FileNotFoundError, json.JSONDecodeError):
                yield _Waiter(**json.loads(place.read_text()))


def _in_turn(waiters: Sequence[_Waiter]) -> list[_Waiter]:
    """Return the waiters in the order of their turns, which is mostly that of their arrival.

    A job steps back behind those of its own run that need more GPUs. The workers of a run arrive in
    any order, and narrow jobs between wide ones leave GPUs idle.
    """

    def turn(waiter: _Waiter) -> tuple[int, int, int]:
        """Return a waiter's sort key, as if it arrived with the last wider job of its run."""
        same_run = [other for other in waiters if other.run == waiter.run]
        wider = [other.arrival for other in same_run if other.count > waiter.count]
        return max([waiter.arrival, *wider]), -waiter.count, waiter.arrival

    return sorted(waiters, key=turn)
