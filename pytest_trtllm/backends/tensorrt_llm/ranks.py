"""The encoder-decoder runner on each of its GPUs. Every rank makes the same calls."""

from __future__ import annotations

import os
from typing import Any

from ...core.errors import Unsupported
from . import release

# By folder and rank: a task that is sent to a rank can keep nothing but a global.
_runners: dict[tuple[str, int], Any] = {}


class Ranks:
    def __init__(self, folder: str, count: int, settings: dict[str, Any]) -> None:
        if count > 1 and os.environ.get("TLLM_SPAWN_PROXY_PROCESS"):
            raise Unsupported(
                "an encoder-decoder engine starts its own ranks; run without trtllm-llmapi-launch"
            )
        self._folder = folder
        self._pool = (
            release.module("llmapi.mpi_session").MpiPoolSession(count) if count > 1 else None
        )
        self._everywhere(_load, settings)

    def generate(self, **arguments: Any) -> dict[str, Any]:
        return next(filter(None, self._everywhere(_generate, arguments)))

    def close(self) -> None:
        self._everywhere(_unload)
        if self._pool:
            self._pool.shutdown()

    def _everywhere(self, task: Any, *arguments: Any) -> list[Any]:
        if self._pool:
            return self._pool.submit_sync(task, self._folder, *arguments)
        return [task(self._folder, *arguments)]


def _rank() -> int:
    # Without the barrier, a quick rank would take a slower one's task as well.
    release.module().mpi_barrier()
    return release.module().mpi_rank()


def _load(folder: str, settings: dict[str, Any]) -> None:
    rank, kind = _rank(), release.module("runtime").ModelRunnerCpp
    _runners[folder, rank] = kind.from_dir(folder, is_enc_dec=True, rank=rank, **settings)


def _generate(folder: str, arguments: dict[str, Any]) -> dict[str, Any] | None:
    """Only rank 0 gets outputs."""
    outputs = _runners[folder, _rank()].generate(**arguments)
    return {name: value.cpu() for name, value in outputs.items()} if outputs else None


def _unload(folder: str) -> None:
    _runners.pop((folder, _rank()), None)
