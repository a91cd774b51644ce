"""The worker: connects to the parent and answers its calls."""

from __future__ import annotations

import faulthandler
import gc
import hmac
import json
import os
import queue
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from ..backends.base import Backend
from ..core.capabilities import backend_class, chosen_backend
from ..core.deployment import Deployment, ModelShape
from ..core.llm import EngineInfo
from ..core.quantization import Quantization, Scope, TensorFault
from . import messages, process_tree
from .journal import Journal

_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID")
_CONNECT_SECONDS = 30
# How long pytest may take to see a new file on a network file system.
_NOTICE_SECONDS = 90


class Service:
    """A call that is none of these methods is the loaded backend's."""

    backend: Backend
    report: Callable[[int, int], None]
    chosen_backend = staticmethod(chosen_backend)

    def recipe(self, deployment: Deployment) -> Mapping[str, Any] | None:
        return backend_class(deployment.spec.backend).recipe(deployment)

    def build(self, deployment: Deployment, folder: str) -> None:
        backend_class(deployment.spec.backend).build(deployment, folder)

    def synthesize(self, source: str, layers: int | None, trusted: bool, folder: str) -> None:
        from ..backends.transformers.synthetic import synthesize

        synthesize(source, layers, trusted, folder)

    def compare_text(self, model: str, checkpoint: str, trusted: bool) -> list[tuple[str, str]]:
        from ..backends.text_comparison import compare

        return compare(model, checkpoint, trusted)

    def loaded_configs(self, folders: Sequence[str], trusted: bool) -> list[Any] | None:
        from ..backends.loaded_config import loaded_configs

        return loaded_configs(folders, trusted)

    def compare_tensors(
        self,
        model: str,
        theirs: Quantization,
        export: str,
        ours: Quantization,
        shape: ModelShape,
        scope: Scope = "values",
    ) -> tuple[int, list[TensorFault]]:
        from ..backends.quantized.checkpoint import Checkpoint
        from ..backends.quantized.comparison import compare

        return compare(Checkpoint(model, theirs), Checkpoint(export, ours), shape, scope)

    def load(self, deployment: Deployment) -> EngineInfo:
        # An engine before this one must give back its memory first.
        if vars(self).pop("backend", None):
            gc.collect()
        self.backend = backend_class(deployment.spec.backend)(deployment)
        return self.backend.info

    def load_oracle(self, deployment: Deployment, memory: float | None) -> EngineInfo:
        # Layers of several sizes come and go, and would leave the GPU's memory in pieces.
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
        # Triton kernels, which some recurrent layers use where installed, default to TF32.
        os.environ.setdefault("TRITON_F32_DEFAULT", "ieee")
        from ..backends.oracle.backend import OracleBackend

        self.backend = OracleBackend(deployment, memory)
        return self.backend.info

    def keep_journal(self, folder: str) -> None:
        jobs = self.backend.jobs  # type: ignore[attr-defined]
        jobs.journal, jobs.report = Journal(Path(folder)), self.report

    def answer(self, name: str, arguments: Sequence[Any]) -> tuple[str, Any]:
        try:
            return "ok", getattr(self if hasattr(self, name) else self.backend, name)(*arguments)
        except tuple(messages.ERRORS.values()) as error:
            kind = next(n for n, known in messages.ERRORS.items() if isinstance(error, known))
            return kind, str(error)
        except Exception as error:
            # The log's disk may be full.
            with suppress(OSError):
                traceback.print_exc()
            return "EngineError", f"{type(error).__name__}: {error}"


def main(arguments: Sequence[str]) -> None:
    # A launcher that starts one copy a rank must not give us several workers.
    if next((os.environ[name] for name in _RANK_VARIABLES if name in os.environ), "0") != "0":
        return
    try:
        ticket = json.loads(Path(arguments[0]).read_text())
    except OSError as error:
        sys.exit(
            f"cannot read {arguments[0]}: {error.strerror}; the worker must see --trtllm-cache "
            "at the same path as pytest, and as the same user"
        )
    os.environ.update(ticket["environment"])
    faulthandler.enable()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    # Importing an engine makes millions of objects that stay, and collecting them wastes seconds.
    gc.set_threshold(200_000)
    connection = _connect(ticket, Path(arguments[0]).parent)
    calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(connection, calls), daemon=True).start()
    service = Service()
    service.report = lambda *counts: connection.sendall(messages.framed(("progress", counts)))
    while True:
        connection.sendall(messages.framed(service.answer(*calls.get())))


def _dial_loopback(ticket: Mapping[str, Any]) -> socket.socket | None:
    """Return a connection to pytest if it is on this host and in this network namespace."""
    elsewhere = ticket["network_port"] and ticket["host"] != socket.gethostname()
    if elsewhere or not ticket["port"]:
        return None
    with suppress(OSError):
        return socket.create_connection((ticket["address"], ticket["port"]), _CONNECT_SECONDS)
    return None


def _dial_network(ticket: Mapping[str, Any], scratch: Path) -> socket.socket:
    """Ask pytest, through the shared cache, to listen on the network, and connect once it does."""
    if not ticket["network_port"]:
        raise ConnectionError("it does not answer on loopback")
    (scratch / messages.ON_ANOTHER_HOST).touch()
    address = ticket["network_address"], ticket["network_port"]
    deadline = time.monotonic() + _NOTICE_SECONDS
    while True:
        try:
            return socket.create_connection(address, _CONNECT_SECONDS)
        except ConnectionRefusedError:
            if time.monotonic() > deadline or not scratch.exists():
                raise
            time.sleep(0.1)


def _connect(ticket: Mapping[str, Any], scratch: Path) -> socket.socket:
    """Each side shows a secret that is in the ticket, which only our user can read."""
    address = ticket["address"], ticket["port"]
    try:
        connection = _dial_loopback(ticket)
        if connection is None:
            address = ticket["network_address"], ticket["network_port"] or ticket["port"]
            connection = _dial_network(ticket, scratch)
        connection.sendall(ticket["worker"].encode())
        proof = messages.read_exactly(connection, len(ticket["parent"]))
    except (OSError, EOFError) as error:
        sys.exit(
            f"cannot reach pytest at {address[0]}:{address[1]} ({error}); "
            "set --trtllm-address to an address of its host that this one can reach"
        )
    if not hmac.compare_digest(proof, ticket["parent"].encode()):
        sys.exit(f"{address[0]}:{address[1]} is not the pytest that started this worker")
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # A host that loses power closes nothing; by default it would be missed after two hours.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 20)
    return connection


def _listen(connection: socket.socket, calls: queue.SimpleQueue[Any]) -> NoReturn:
    """On another host, the channel closing is the only sign that pytest is gone."""
    try:
        with suppress(EOFError, OSError):
            while True:
                calls.put(messages.receive(connection))
    except Exception:
        traceback.print_exc()
    process_tree.send(signal.SIGKILL, process_tree.of(os.getpid()))
    os._exit(0)
