"""Scheduling the oracle's batches.

Each result is computed once and written to a journal, so that an interrupted recording resumes.
Where layers are offloaded, several batches run interleaved and share each transfer of a layer.
"""

from __future__ import annotations

import hashlib
import threading
from collections import deque
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch


def key_of(*inputs: Any) -> str:
    """Return the key of a result in the journal: a SHA-256 of the repr of what it depends on."""
    return hashlib.sha256(repr(inputs).encode()).hexdigest()


@dataclass(frozen=True)
class BatchJob:
    """The work on one batch. `run` does it, and returns a result for each of `keys`.

    `tokens` is the batch's padded size. `changes` returns a context manager that alters the model
    for this job, and is entered each time that the job gets its turn.
    """

    keys: Sequence[str]
    tokens: int
    run: Callable[[], Sequence[Any]]
    changes: Callable[[], Any] = nullcontext


class _QueuedJob(NamedTuple):
    """A job of the running wave, and the semaphore that is released when it may go on."""

    job: BatchJob
    turn: threading.Semaphore


class Jobs:
    """Runs jobs, and keeps their results by key in `results` and in the `journal`.

    Jobs with up to `shared_tokens` tokens in all form a wave. They take turns at each offloaded
    layer, so that it is transferred once for all of them. Each has a thread, as the model's own
    code loops over the layers, but only one runs at a time. Before each wave, `report` is called
    with the tokens done and the tokens in all.
    """

    def __init__(self) -> None:
        self.results: dict[str, Any] = {}
        self.journal: MutableMapping[str, Any] = {}
        self.report: Callable[[int, int], None] = lambda done, total: None
        self.shared_tokens = 0
        # The job that is running comes first.
        self._queue: deque[_QueuedJob] = deque()
        self._changes = ExitStack()

    def store(self, key: str, result: Any) -> None:
        """Store a result under its key, both in memory and in the journal."""
        self.results[key] = self.journal[key] = result

    def is_done(self, job: BatchJob) -> bool:
        """Return whether all of the job's results are stored. A job with no keys is never done."""
        return bool(job.keys) and all(
            key in self.results or key in self.journal for key in job.keys
        )

    def finish(self, jobs: Sequence[BatchJob]) -> None:
        """Run those of the jobs that are not done, so that `results` has the results of all."""
        self.results.update(self.journal)
        pending = [job for job in jobs if not self.is_done(job)]
        total = _total_tokens(jobs)
        done = total - _total_tokens(pending)
        for wave in self._waves(pending):
            self.report(done, total)
            self._run_wave(wave)
            done += _total_tokens(wave)

    def _waves(self, jobs: Sequence[BatchJob]) -> Iterator[list[BatchJob]]:
        """Yield the jobs in consecutive groups of up to `shared_tokens`, or of one larger job."""
        wave: list[BatchJob] = []
        for job in jobs:
            if wave and _total_tokens([*wave, job]) > self.shared_tokens:
                yield wave
                wave = []
            wave.append(job)
        if wave:
            yield wave

    def _run_wave(self, jobs: Sequence[BatchJob]) -> None:
        """Run the jobs to their end, taking turns in a thread each. A lone job needs no thread."""
        queued = [_QueuedJob(job, threading.Semaphore(0)) for job in jobs]
        self._queue = deque(queued)
        queued[0].turn.release()
        if len(queued) == 1:
            self._run_in_turn(queued[0])
            return
        with ThreadPoolExecutor(len(queued)) as threads:
            list(threads.map(self._run_in_turn, queued))

    @torch.no_grad()
    def _run_in_turn(self, queued: _QueuedJob) -> None:
        """Wait for the job's turn, run it and store its results, and then wake the next job."""
        job, turn = queued
        turn.acquire()
        try:
            with self._changes:
                self._changes.enter_context(job.changes())
                for key, result in zip(job.keys, job.run(), strict=True):
                    self.store(key, result)
        finally:
            self._queue.popleft()
            if self._queue:
                self._queue[0].turn.release()

    def yield_turn(self) -> None:
        """Pause the running job until every other job of its wave has had a turn.

        It is called before each offloaded layer. Meanwhile the job's model changes are undone.
        """
        if len(self._queue) > 1:
            job, turn = self._queue[0]
            self._changes.close()
            self._queue.rotate(-1)
            self._queue[0].turn.release()
            turn.acquire()
            self._changes.enter_context(job.changes())


def _total_tokens(jobs: Sequence[BatchJob]) -> int:
    """Return the sum of the jobs' sizes, in tokens."""
    return sum(job.tokens for job in jobs)
