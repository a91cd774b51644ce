"""The worker's main loop, and the methods that pytest can call in it.

A call is a method's name and its positional arguments. The reply is `("ok", result)`, or the name
of an error's class and its message. Any number of `("progress", (done, total))` may come first.
"""

from __future__ import annotations

import faulthandler
import gc
import os
import queue
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from ..backends.base import Backend
from ..core.capabilities import chosen_backend, engine_class
from ..core.deployment import Deployment, ModelShape
from ..core.llm import EngineInfo
from ..core.quantization import Quantization, Scope, TensorFault
from . import messages, process_tree
from .connection import Ticket, connect
from .journal import Journal

_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID")
# Importing an engine makes millions of objects that stay, and collecting them wastes seconds.
_ALLOCATIONS_PER_COLLECTION = 200_000
# A worker that keeps more than this with nothing loaded must exit to give it back.
_IDLE_GPU_BYTES, _IDLE_HOST_BYTES = 1 << 30, 8 << 30


class Service:
    """The methods that pytest calls by name in a worker. Any other name goes to the backend.

    `backend` is the engine or oracle that was loaded last. `report(done, total)` sends progress to
    pytest. Modules that need torch or transformers are imported by the method that uses them.
    """

    backend: Backend
    report: Callable[[int, int], None]
    after_reply: Callable[[], None] | None = None
    chosen_backend = staticmethod(chosen_backend)

    def recipe(self, deployment: Deployment) -> Mapping[str, Any] | None:
        """Return what an engine's build depends on besides the weights, for the cache's key.

        Return None if the deployment's backend needs no build.
        """
        return engine_class(deployment).recipe(deployment)

    def build(self, deployment: Deployment, folder: str) -> None:
        """Have the deployment's backend build its engine into the empty `folder`."""
        engine_class(deployment).build(deployment, folder)

    def synthesize(self, source: str, layers: int | None, trusted: bool, folder: str) -> None:
        """Write to `folder` a checkpoint with random weights, for the model config in `source`.

        The model is cut down to `layers` unless that is None. `trusted` allows its remote code.
        """
        from ..backends.transformers.synthetic import synthesize

        synthesize(source, layers, trusted, folder)

    def compare_text(self, model: str, checkpoint: str, trusted: bool) -> list[tuple[str, str]]:
        """Return how the tokenizers and chat templates in two folders differ, if at all.

        Each item is a kind of difference and an example of it. `trusted` allows remote code.
        """
        from ..backends.text_comparison import compare

        return compare(model, checkpoint, trusted)

    def loaded_configs(self, folders: Sequence[str], trusted: bool) -> list[Any] | None:
        """Return each folder's model config as transformers loads it, or None if any fails to."""
        from ..backends.loaded_config import loaded_configs

        return loaded_configs(folders, trusted)

    def compare_tensors(
        self,
        model: str,
        model_quantization: Quantization,
        export: str,
        export_quantization: Quantization,
        shape: ModelShape,
        scope: Scope = "values",
        on_gpu: bool = False,
    ) -> tuple[int, list[TensorFault]]:
        """Compare the tensors in a quantised export's folder with those in the original model's.

        Return how many matrices were checked, and the faults that were found. `on_gpu` says that a
        GPU is leased for it.
        """
        from ..backends.quantized.checkpoint import Checkpoint
        from ..backends.quantized.comparison import compare

        original = Checkpoint(model, model_quantization)
        return compare(original, Checkpoint(export, export_quantization), shape, scope, on_gpu)

    def load(self, deployment: Deployment) -> EngineInfo:
        """Load the deployment's engine in place of any earlier one, and return its description."""
        # An engine before this one must give back its memory first.
        if vars(self).pop("backend", None):
            gc.collect()
        self.backend = engine_class(deployment)(deployment)
        return self.backend.info

    def become_oracle(self, imports_ahead: bool = False) -> None:
        """Set what torch and Triton read only once, before any job of the oracle imports them.

        With `imports_ahead` they are imported after the reply to this call, while pytest goes on.
        """
        # Layers of several sizes come and go, which would fragment the GPU's memory.
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
        # Triton kernels, which some recurrent layers use where installed, default to TF32.
        os.environ.setdefault("TRITON_F32_DEFAULT", "ieee")
        if imports_ahead:
            self.after_reply = _import_oracle

    def unload(self) -> bool:
        """Drop the loaded backend, and return whether that gave back the worker's memory."""
        import psutil

        vars(self).pop("backend", None)
        gc.collect()
        torch = sys.modules.get("torch")
        if torch and torch.cuda.is_initialized():
            torch.cuda.empty_cache()
            if torch.cuda.memory_reserved() > _IDLE_GPU_BYTES:
                return False
        return bool(psutil.Process().memory_info().rss < _IDLE_HOST_BYTES)

    def load_oracle(self, deployment: Deployment, memory: float | None) -> EngineInfo:
        """Load the oracle for a deployment as this worker's backend, and return its description.

        `memory` is the user's limit on its memory in GiB, or None if there is none.
        """
        from ..backends.oracle.backend import OracleBackend
        from ..backends.oracle.pooling import PoolingOracleBackend

        # The libraries' objects stay for good, and each collection would take time to visit them.
        gc.freeze()
        oracle_class = PoolingOracleBackend if deployment.pooling else OracleBackend
        self.backend = oracle_class(deployment, memory)
        return self.backend.info

    def keep_journal(self, folder: str) -> None:
        """Make the loaded oracle save its results in `folder`, and reuse those already there."""
        self.backend.jobs.journal = Journal(Path(folder))  # type: ignore[attr-defined]

    def report_progress(self) -> None:
        """Make the loaded oracle report the progress of its calls to pytest from now on."""
        self.backend.jobs.report = self.report  # type: ignore[attr-defined]

    def answer(self, name: str, arguments: Sequence[Any]) -> tuple[str, Any]:
        """Call the named method of this service or else of the backend, and return the reply.

        The reply is "ok" and the result, or an error's class name and its message. An unexpected
        exception is logged with its traceback, and reported as an EngineError.
        """
        try:
            target = self if hasattr(self, name) else self.backend
            return "ok", getattr(target, name)(*arguments)
        except Exception as error:
            for error_name, error_class in messages.ERRORS.items():
                if isinstance(error, error_class):
                    return error_name, str(error)
            # The log's disk may be full.
            with suppress(OSError):
                traceback.print_exc()
            return "EngineError", f"{type(error).__name__}: {error}"


def _import_oracle() -> None:
    """Import the oracle's libraries and start CUDA. An error comes up again when it is loaded."""
    with suppress(Exception):
        from ..backends.oracle.warm_up import warm_up

        warm_up()


def main(arguments: Sequence[str]) -> None:
    """Connect to pytest, and answer its calls one at a time until the connection closes.

    The one argument is the ticket's path. A launcher may start a copy of this process for each
    rank, and all but rank 0 return at once, so that there is only one worker.
    """
    rank = next((os.environ[name] for name in _RANK_VARIABLES if name in os.environ), "0")
    if rank != "0":
        return
    ticket_path = Path(arguments[0])
    ticket = Ticket.read(ticket_path)
    os.environ.update(ticket.environment)
    faulthandler.enable()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    connection = connect(ticket, ticket_path.parent)
    calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_receive_calls, args=(connection, calls), daemon=True).start()
    service = Service()
    service.report = lambda *counts: connection.sendall(messages.framed(("progress", counts)))
    while True:
        name, call_arguments = calls.get()
        connection.sendall(messages.framed(service.answer(name, call_arguments)))
        if after_reply := vars(service).pop("after_reply", None):
            after_reply()


def _receive_calls(connection: socket.socket, calls: queue.SimpleQueue[Any]) -> NoReturn:
    """Queue pytest's calls until the connection closes, then end this process and its descendants.

    On another host, the closing is the only sign that pytest is gone. This runs in a thread of its
    own, so that it notices that even during a long call.
    """
    try:
        with suppress(EOFError, OSError):
            while True:
                calls.put(messages.receive(connection))
    except Exception:
        traceback.print_exc()
    process_tree.send_signal(signal.SIGKILL, process_tree.descendants(os.getpid()))
    os._exit(0)
