"""Tensor and pipeline parallelism, one process a rank. The worker itself is rank 0.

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
    """The arguments of `from_pretrained` that shard a model."""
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


def _join(rank: int, world: int, device: str, meeting: str) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world))
    if device == "cuda":
        torch.cuda.set_device(rank)
    else:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.set_num_threads(max(1, torch.get_num_threads() // world))
    # A file, where a fixed port would make two runs collide.
    torch.distributed.init_process_group(
        "nccl" if device == "cuda" else "gloo", Path(meeting).as_uri(), rank=rank, world_size=world
    )


def _follow(join: Callable[[], None], load: Callable[[], Engine], pipe: Connection) -> None:
    join()
    engine = load()
    pipe.send("loaded")
    with suppress(EOFError):
        while True:
            engine.run(pipe.recv())


class Ranks:
    def __init__(self, deployment: Deployment, device: str, load: Callable[[], Engine]) -> None:
        spec, world = deployment.spec, deployment.spec.world_size
        rank_options(spec)
        config = loading.load_config(deployment.weights_dir, spec.trust_remote_code)
        for name in ("tp", "pp"):
            # Without a plan transformers would run the whole model on each rank, and test nothing.
            if getattr(spec, name) > 1 and not getattr(config, f"base_model_{name}_plan", None):
                raise Unsupported(
                    f"transformers has no {name} plan for the model type {config.model_type!r}; "
                    f"use {name}=1 with this backend"
                )
        if device == "cuda" and torch.cuda.device_count() < world:
            raise Unavailable(f"needs {world} GPUs, and torch sees {torch.cuda.device_count()}")
        self._folder = tempfile.TemporaryDirectory(dir=deployment.scratch_dir or None)
        meeting = str(Path(self._folder.name) / "meeting")
        context = multiprocessing.get_context("spawn")
        self._closing = False
        self._pipes, self._processes = [], []
        for rank in range(1, world):
            ours, theirs = context.Pipe()
            arguments = partial(_join, rank, world, device, meeting), load, theirs
            process = context.Process(target=_follow, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)
        threading.Thread(target=self._watch, daemon=True).start()
        try:
            _join(0, world, device, meeting)
            self.engine = load()
            for pipe in self._pipes:
                pipe.recv()
        except BaseException:
            self.close()
            raise

    def _watch(self) -> None:
        """Rank 0 would wait for a dead peer for ever, inside native code."""
        ranks: dict[Any, int] = {one.sentinel: n for n, one in enumerate(self._processes, 1)}
        rank = ranks[wait(ranks)[0]]
        if not self._closing:
            print(f"rank {rank} died, so the engine ends", file=sys.stderr, flush=True)
            os._exit(1)

    def submit(self, requests: Sequence[Request]) -> None:
        for pipe in self._pipes:
            pipe.send(requests)

    def close(self) -> None:
        self._closing = True
        for process in self._processes:
            process.kill()
        self._folder.cleanup()
