"""Ranks as threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

_here = threading.local()


def mpi_rank():
    return getattr(_here, "rank", 0)


def mpi_world_size():
    return _here.barrier.parties if hasattr(_here, "barrier") else 1


def mpi_barrier():
    if hasattr(_here, "barrier"):
        _here.barrier.wait(timeout=60)


class MpiPoolSession:
    def __init__(self, n_workers):
        ranks, barrier = iter(range(n_workers)), threading.Barrier(n_workers)

        def start():
            _here.rank, _here.barrier = next(ranks), barrier

        self.n_workers, self._pool = n_workers, ThreadPoolExecutor(n_workers, initializer=start)

    def submit_sync(self, task, *args):
        futures = [self._pool.submit(task, *args) for _ in range(self.n_workers)]
        return [future.result() for future in futures]

    def shutdown(self):
        self._pool.shutdown()
