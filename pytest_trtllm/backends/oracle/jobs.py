"""The oracle's batches: done once, kept for a run that resumes, and sharing each streamed layer."""

from __future__ import annotations

import hashlib
import threading
from collections import deque
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

import torch


def key_of(*about: Any) -> str:
    return hashlib.sha256(repr(about).encode()).hexdigest()


@dataclass(frozen=True)
class Job:
    """`run` gives a result for each of `keys`. `changes` makes what must hold while it runs."""

    keys: Sequence[str]
    tokens: int
    run: Callable[[], Sequence[Any]]
    changes: Callable[[], Any] = nullcontext


class Jobs:
    """Jobs of up to `shared_tokens` take turns at each streamed layer, so it is brought once.

    Each has a thread, as the model's own code runs the layers, but only one runs at a time.
    """

    def __init__(self) -> None:
        self.results: dict[str, Any] = {}
        self.journal: MutableMapping[str, Any] = {}
        self.report: Callable[[int, int], None] = lambda done, total: None
        self.shared_tokens = 0
        self._queue: deque[tuple[Job, threading.Semaphore]] = deque()
        self._changes = ExitStack()

    def keep(self, key: str, result: Any) -> None:
        self.results[key] = self.journal[key] = result

    def is_done(self, job: Job) -> bool:
        return bool(job.keys) and all(k in self.results or k in self.journal for k in job.keys)

    def finish(self, jobs: Sequence[Job]) -> None:
        self.results.update(self.journal)
        due, total = [job for job in jobs if not self.is_done(job)], _tokens(jobs)
        done = total - _tokens(due)
        for wave in self._waves(due):
            self.report(done, total)
            self._together(wave)
            done += _tokens(wave)

    def _waves(self, jobs: Sequence[Job]) -> Iterator[list[Job]]:
        wave: list[Job] = []
        for job in jobs:
            if wave and _tokens([*wave, job]) > self.shared_tokens:
                yield wave
                wave = []
            wave.append(job)
        yield from [wave] * bool(wave)

    def _together(self, jobs: Sequence[Job]) -> None:
        self._queue = deque((job, threading.Semaphore(not at)) for at, job in enumerate(jobs))
        with ThreadPoolExecutor(len(jobs)) as threads:
            list((threads.map if jobs[1:] else map)(self._in_turn, list(self._queue)))

    @torch.no_grad()
    def _in_turn(self, entry: tuple[Job, threading.Semaphore]) -> None:
        job, turn = entry
        turn.acquire()
        try:
            with self._changes:
                self._changes.enter_context(job.changes())
                for key, result in zip(job.keys, job.run(), strict=True):
                    self.keep(key, result)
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


def _tokens(jobs: Sequence[Job]) -> int:
    return sum(job.tokens for job in jobs)
