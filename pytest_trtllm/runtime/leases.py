"""Sharing a node's GPUs between processes, of one pytest run or several.

Waiters are served in order of arrival, so a wide job cannot starve. Each takes all its GPUs or
none and holds nothing while it waits, so none can deadlock. Places in the queue and leases are
flocks, so a dead process holds neither.
"""

from __future__ import annotations

import os
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..core.deployment import Gpu
from ..store.files import Lock, lock, safe_name, try_lock, writing

_POLL_SECONDS = 0.02


def lease_folder() -> Path:
    # Not under TMPDIR, which schedulers set for each job: every run on the node must meet here.
    return Path(os.environ.get("TRTLLM_TEST_LEASES") or "/tmp/pytest-trtllm-leases")


@dataclass(frozen=True)
class Lease:
    gpus: Sequence[Gpu] = ()
    locks: Sequence[Lock] = ()

    def release(self) -> None:
        for held in self.locks:
            held.release()


def acquire(
    candidates: Sequence[Gpu], count: int, before_waiting: Callable[[], None] = lambda: None
) -> Lease:
    """Lease `count` of `candidates`. `before_waiting` must release the caller's other leases."""
    if count == 0:
        return Lease()
    folder = lease_folder()
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    with suppress(PermissionError):
        folder.chmod(0o777)
    with lock(folder / "queue"):
        place = folder / f"waiting-{time.monotonic_ns():020}-{secrets.token_hex(4)}"
        waiting = lock(place)
        os.write(waiting.descriptor, "\n".join(gpu.uuid for gpu in candidates).encode())
    try:
        if lease := _attempt(place, candidates, count):
            return lease
        before_waiting()
        while not (lease := _attempt(place, candidates, count)):
            time.sleep(_POLL_SECONDS)
        return lease
    finally:
        place.unlink(missing_ok=True)
        waiting.release()


def _attempt(place: Path, candidates: Sequence[Gpu], count: int) -> Lease | None:
    with lock(place.parent / "queue"):
        reserved = _wanted_by_earlier(place)
        gpus, locks = [], []
        for gpu in candidates:
            path = place.parent / f"gpu-{safe_name(gpu.uuid)}"
            if gpu.uuid not in reserved and (held := try_lock(path)):
                gpus.append(gpu)
                locks.append(held)
                if len(gpus) == count:
                    return Lease(gpus, locks)
        Lease(gpus, locks).release()
    return None


def _wanted_by_earlier(place: Path) -> set[str]:
    wanted: set[str] = set()
    for other in place.parent.glob("waiting-*"):
        if other.name >= place.name:
            continue
        if abandoned := try_lock(other):
            other.unlink(missing_ok=True)
            abandoned.release()
        else:
            with suppress(FileNotFoundError):
                wanted.update(other.read_text().split("\n"))
    return wanted
