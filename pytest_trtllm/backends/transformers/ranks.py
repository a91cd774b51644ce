"""Tensor and pipeline parallelism, with one process for each rank. The worker itself is rank 0.

Every rank runs the same requests through its own shard, and transformers does the exchanges.
"""

from __future__ import annotations

import multiprocessing
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch
import transformers

from ...core.deployment import Deployment
from ...core.errors import Unavailable, Unsupported
from ...core.generation import Request
from ...core.spec import LLMSpec
from . import loading
from .engine import Engine


def rank_options(spec: LLMSpec) -> dict[str, Any]:
    """Return the arguments of `from_pretrained` that shard a model by the spec's tp, pp and ep.

    Raise an error if this release of transformers cannot do that.
    """
    sizes = {"tp_size": spec.tp, "pp_size": spec.pp, "ep_size": spec.ep}
    sizes = {name: size for name, size in sizes.items() if size > 1}
    try:
        from transformers.distributed import DistributedConfig

        return {"distributed_config": DistributedConfig(**sizes)}
    except (ImportError, TypeError) as error:
        raise Unavailable(
            f"transformers {transformers.__version__} is too old for {', '.join(sizes)}; "
            "upgrade it to 5.27 or later"
        ) from error
    except ValueError as error:
        raise Unsupported(
            f"transformers cannot run {sizes}: {error}; change tp, pp or ep"
        ) from error


def _join_group(rank: int, world_size: int, device: str, rendezvous: str) -> None:
    """Join torch's process group as `rank`, and wait for the others at the file `rendezvous`.

    The process takes the GPU of its rank, or its share of the CPU's threads.
    """
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
    if device == "cuda":
        torch.cuda.set_device(rank)
    else:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.set_num_threads(max(1, torch.get_num_threads() // world_size))
    # The ranks meet through a file, as a fixed port would make two runs collide.
    torch.distributed.init_process_group(
        "nccl" if device == "cuda" else "gloo",
        Path(rendezvous).as_uri(),
        rank=rank,
        world_size=world_size,
    )


def _serve_rank(join: Callable[[], None], load: Callable[[], Engine], pipe: Connection) -> None:
    """Be a rank above 0: join the group, load its shard, and run requests until the pipe closes."""
    join()
    engine = load()
    pipe.send("loaded")
    with suppress(EOFError):
        while True:
            engine.run(pipe.recv())


class Ranks:
    """Starts a process for each rank above 0, and loads rank 0's shard here as `engine`."""

    def __init__(self, deployment: Deployment, device: str, load: Callable[[], Engine]) -> None:
        spec, world_size = deployment.spec, deployment.spec.world_size
        # This raises for sizes that transformers cannot run, before any process starts.
        rank_options(spec)
        config = loading.load_config(deployment.weights_dir, spec.trust_remote_code)
        for name in ("tp", "pp"):
            # Without a plan transformers would run the whole model on each rank, and test nothing.
            if getattr(spec, name) > 1 and not getattr(config, f"base_model_{name}_plan", None):
                raise Unsupported(
                    f"transformers has no {name} plan for the model type {config.model_type!r}; "
                    f"use {name}=1 with this backend"
                )
        if device == "cuda" and torch.cuda.device_count() < world_size:
            raise Unavailable(
                f"needs {world_size} GPUs, and torch sees {torch.cuda.device_count()}"
            )
        self._folder = tempfile.TemporaryDirectory(dir=deployment.scratch_dir or None)
        rendezvous = str(Path(self._folder.name) / "rendezvous")
        context = multiprocessing.get_context("spawn")
        self._closing = False
        self._pipes, self._processes = [], []
        for rank in range(1, world_size):
            parent_end, child_end = context.Pipe()
            arguments = partial(_join_group, rank, world_size, device, rendezvous), load, child_end
            process = context.Process(target=_serve_rank, args=arguments, daemon=True)
            process.start()
            child_end.close()
            self._pipes.append(parent_end)
            self._processes.append(process)
        threading.Thread(target=self._exit_if_a_rank_dies, daemon=True).start()
        try:
            _join_group(0, world_size, device, rendezvous)
            self.engine = load()
            for pipe in self._pipes:
                pipe.recv()
        except BaseException:
            self.close()
            raise

    def _exit_if_a_rank_dies(self) -> None:
        """Wait for another rank's process to end, and exit this one unless the engine is closing.

        Rank 0 would otherwise wait for the dead peer for ever, inside native code.
        """
        ranks: dict[Any, int] = {
            process.sentinel: rank for rank, process in enumerate(self._processes, 1)
        }
        rank = ranks[wait(ranks)[0]]
        if not self._closing:
            print(f"rank {rank} died, so the engine ends", file=sys.stderr, flush=True)
            os._exit(1)

    def submit(self, requests: Sequence[Request]) -> None:
        """Send the requests to every other rank. The caller must then run them on rank 0."""
        for pipe in self._pipes:
            pipe.send(requests)

    def close(self) -> None:
        """Kill the other ranks' processes, and remove the folder in which they met."""
        self._closing = True
        for process in self._processes:
            process.kill()
        self._folder.cleanup()
