"""The oracle's batches: kept for a run that resumes, and sharing each streamed layer."""

from __future__ import annotations

import hashlib
import threading
from collections import deque
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch


@dataclass(frozen=True)
class Job:
    """`about` tells its result from any other's; with None it is not kept.

    `changes` makes what must hold of the model while it runs.
    """

    about: Any
    tokens: int
    run: Callable[[], Any]
    changes: Callable[[], Any] = nullcontext

    @cached_property
    def key(self) -> str:
        return hashlib.sha256(repr(self.about).encode()).hexdigest()


class Jobs:
    """Jobs of up to `shared_tokens` take turns at each streamed layer, so it is brought once.

    Each has a thread, as the model's own code runs the layers, but only one runs at a time.
    """

    def __init__(self) -> None:
        self.journal: MutableMapping[str, Any] | None = None
        self.report: Callable[[int, int], None] = lambda done, total: None
        self.shared_tokens = 0
        self._queue: deque[tuple[Job, threading.Semaphore]] = deque()
        self._changes = ExitStack()

    def is_done(self, job: Job) -> bool:
        return self.journal is not None and job.key in self.journal

    def results(self, jobs: Sequence[Job]) -> list[Any]:
        kept = {} if self.journal is None else self.journal
        found = {at: kept[job.key] for at, job in enumerate(jobs) if self.is_done(job)}
        total = sum(job.tokens for job in jobs)
        for wave in self._waves(jobs, [at for at in range(len(jobs)) if at not in found]):
            self.report(sum(jobs[at].tokens for at in found), total)
            found.update(zip(wave, self._together([jobs[at] for at in wave]), strict=True))
            kept.update({jobs[at].key: found[at] for at in wave if jobs[at].about})
        return [found[at] for at in range(len(jobs))]

    def _waves(self, jobs: Sequence[Job], due: Sequence[int]) -> Iterator[list[int]]:
        wave: list[int] = []
        for at in due:
            if wave and sum(jobs[n].tokens for n in (*wave, at)) > self.shared_tokens:
                yield wave
                wave = []
            wave.append(at)
        yield from [wave] * bool(wave)

    def _together(self, jobs: Sequence[Job]) -> list[Any]:
        self._queue = deque((job, threading.Semaphore(not at)) for at, job in enumerate(jobs))
        if len(jobs) == 1:
            return [self._in_turn(self._queue[0])]
        with ThreadPoolExecutor(len(jobs)) as threads:
            return list(threads.map(self._in_turn, list(self._queue)))

    @torch.no_grad()
    def _in_turn(self, entry: tuple[Job, threading.Semaphore]) -> Any:
        job, turn = entry
        turn.acquire()
        try:
            with self._changes:
                self._changes.enter_context(job.changes())
                return job.run()
        finally:
            self._queue.popleft()
            if self._queue:
                self._queue[0][1].release()

    def give_way(self) -> None:
        """Returns once every other job has come as far."""
        if len(self._queue) > 1:
            job, turn = self._queue[0]
            self._changes.close()
            self._queue.rotate(-1)
            self._queue[0][1].release()
            turn.acquire()
            self._changes.enter_context(job.changes())
