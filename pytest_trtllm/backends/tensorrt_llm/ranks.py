"""The encoder-decoder runner on each of its GPUs. Every rank makes the same calls."""

from __future__ import annotations

import os
from typing import Any

from ...core.errors import Unsupported
from . import release

# The runners, by engine folder and rank. A task that is sent to a rank can keep only a global.
_runners: dict[tuple[str, int], Any] = {}


class RunnerRanks:
    """Loads the engine in `folder` on `count` ranks.

    Several ranks run in an MPI pool. A single rank runs in this process.
    """

    def __init__(self, folder: str, count: int, settings: dict[str, Any]) -> None:
        self._folder = folder
        self._pool = None
        if count > 1:
            if os.environ.get("TLLM_SPAWN_PROXY_PROCESS"):
                raise Unsupported(
                    "an encoder-decoder engine starts its own ranks; run without "
                    "trtllm-llmapi-launch"
                )
            self._pool = release.module("llmapi.mpi_session").MpiPoolSession(count)
        self._on_every_rank(_load, settings)

    def generate(self, **arguments: Any) -> dict[str, Any]:
        """Call the runner's `generate` on every rank, and return rank 0's tensors by name."""
        return next(filter(None, self._on_every_rank(_generate, arguments)))

    def close(self) -> None:
        """Drop the runner on every rank, and shut down the MPI pool if there is one."""
        self._on_every_rank(_unload)
        if self._pool:
            self._pool.shutdown()

    def _on_every_rank(self, task: Any, *arguments: Any) -> list[Any]:
        """Call `task(folder, *arguments)` once on each rank, wait, and return all the results."""
        if self._pool:
            return self._pool.submit_sync(task, self._folder, *arguments)
        return [task(self._folder, *arguments)]


def _synchronised_rank() -> int:
    """Wait for every rank to get here, and return this process's MPI rank."""
    # Without the barrier, a quick rank would take a slower one's task as well.
    release.module().mpi_barrier()
    return release.module().mpi_rank()


def _load(folder: str, settings: dict[str, Any]) -> None:
    """Load this rank's share of the engine in `folder`, and keep its runner for later calls."""
    rank = _synchronised_rank()
    runner_class = release.module("runtime").ModelRunnerCpp
    _runners[folder, rank] = runner_class.from_dir(folder, is_enc_dec=True, rank=rank, **settings)


def _generate(folder: str, arguments: dict[str, Any]) -> dict[str, Any] | None:
    """Generate with this rank's runner. Return the tensors, on the CPU, on rank 0; else None."""
    outputs = _runners[folder, _synchronised_rank()].generate(**arguments)
    return {name: value.cpu() for name, value in outputs.items()} if outputs else None


def _unload(folder: str) -> None:
    """Drop this rank's runner of the engine in `folder`, if it has one."""
    _runners.pop((folder, _synchronised_rank()), None)
