"""Keeping a worker for a moment after a job, as the same model's next job often follows.

Starting a worker takes several seconds, for its imports and CUDA. The first check of an export
would pay that six times: for its tokenizer, its tensors, two recordings, its audit and its cost.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

from ..core.errors import TrtllmError
from ..core.spec import LLMSpec
from .placement import Placement
from .process import WorkerProcess

# Another process may be waiting for the idle worker's GPU, so the worker ends after this long.
IDLE_SECONDS = 10.0


@dataclass(frozen=True)
class StartedWorker:
    """A worker that `launcher` started for the files of `spec`. Closing `resources` stops it.

    One that `ran_engine` never serves the oracle, whose process no engine may have touched.
    """

    process: WorkerProcess
    resources: ExitStack
    spec: LLMSpec
    launcher: Sequence[str]
    ran_engine: bool = False

    @contextmanager
    def until_exit(self) -> Iterator[WorkerProcess]:
        """Give the worker's process, and stop it when the block ends."""
        with self.resources:
            yield self.process

    def serves(self, spec: LLMSpec, launcher: Sequence[str]) -> bool:
        """Return whether this worker may take a job on the files of `spec` under `launcher`.

        It takes none for another model, as a model's own code may have changed the process.
        """
        is_same_model = _files(spec) == _files(self.spec)
        return is_same_model and tuple(launcher) == tuple(self.launcher)

    def is_at(self, where: Placement) -> bool:
        """Return whether this worker has exactly the GPUs that a new one might get at `where`."""
        gpus = self.process.gpus
        is_placed_by_launcher = self.process.has_gpus and not gpus
        if where.count is None or is_placed_by_launcher:
            return where.count is None and is_placed_by_launcher
        return len(gpus) == where.count and all(gpu in where.candidates for gpu in gpus)


def _files(spec: LLMSpec) -> tuple[object, ...]:
    """Return what decides which files and code a worker loads for a spec."""
    return spec.model, spec.revision, spec.checkpoint, spec.trust_remote_code


class IdleWorker:
    """The place of at most one worker that has no model loaded, and is between two jobs."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._worker: StartedWorker | None = None
        self._timer: threading.Timer | None = None

    @property
    def is_kept(self) -> bool:
        """Whether there is an idle worker now."""
        return self._worker is not None

    def keep(self, worker: StartedWorker) -> None:
        """Keep a worker in place of any other, until it is taken or `IDLE_SECONDS` have passed."""
        self.stop()
        with self._lock:
            self._worker = worker
            self._timer = threading.Timer(IDLE_SECONDS, self.stop)
            self._timer.daemon = True
            self._timer.start()

    def keep_if_unloaded(self, worker: StartedWorker) -> None:
        """Have a worker drop its model, and keep it if that gave back its memory. Else stop it."""
        # Its job is done, so a worker that fails now is only not used again.
        with ExitStack() as resources, suppress(TrtllmError):
            resources.push(worker.resources)
            if worker.process.call("unload", doing="unloading", phase="close"):
                resources.pop_all()
                self.keep(worker)

    def take_if(self, suits: Callable[[StartedWorker], bool]) -> StartedWorker | None:
        """Return the idle worker if it `suits`, or else None. The caller must keep or stop it."""
        with self._lock:
            return self._take() if self._worker and suits(self._worker) else None

    def stop(self) -> None:
        """Stop the idle worker, if there is one, and return once its GPUs are free."""
        with self._lock:
            if worker := self._take():
                worker.resources.close()

    def _take(self) -> StartedWorker | None:
        """Remove and return the worker and cancel its timer. The caller has the lock."""
        if self._timer:
            self._timer.cancel()
        worker, self._worker, self._timer = self._worker, None, None
        return worker
