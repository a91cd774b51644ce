"""A real vLLM, and its replies played back from tests/vllm/replies where there is none."""

import contextlib
import gzip
import json
import os
import threading
from collections import defaultdict
from functools import cached_property

import httpx
import pytest

from pytest_trtllm import make_adapter
from pytest_trtllm.store.files import temporary_path_for
from scripts.install import has_gpu

from . import models
from .openai_servers import VLLM, serving
from .server_commands import running

HERE = models.ROOT / "tests" / "vllm"
REFERENCES = HERE / "references"
# The Python that has vLLM, which ./run vllm names.
PYTHON = os.environ.get("TRTLLM_VLLM")
_ENVIRONMENT = {
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    # FlashInfer's sampler compiles itself on first use, which needs the CUDA toolkit.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}
# Eager mode alone would switch on kernels that cut off where they should round, on a CPU without
# AVX-512. That shrinks attention scores, which the drift suite reports.
_CPU_FLAGS = ["--enforce-eager", "--compilation-config", '{"custom_ops": ["none"]}']
# The CUDA build runs compiled, as it comes. Its cache is that of the CPU build, for which the tests
# are sized.
_GPU_FLAGS = ["--block-size", 128, "--kv-cache-memory-bytes", 1 << 30]
_GPU_FLAGS += ["--gpu-memory-utilization", 0.1]


def adapter_settings(folder, name="ferries"):
    """The lora suite on the first of two seeded adapters, which a server is to have as `name`."""
    for seed, each in enumerate(("ferries", "trains"), 1):
        if not (folder / each).exists():
            make_adapter(folder / each, models.folder(models.SMOLLM), seed=seed, alpha=32)
    adapters = [{"path": str(folder / "ferries"), "name": name}]
    return {
        "adapters": adapters,
        "variants": ["mixed"],
        "prompts": str(HERE / "adapter-prompts.txt"),
    }


@contextlib.contextmanager
def server(name, model, *flags, dtype="bfloat16"):
    """The URL of the real server under ./run vllm, and else of what it once replied."""
    path = HERE / "replies" / f"{name}.jsonl.gz"
    if not PYTHON:
        with serving(Replay(path)) as url:
            yield url
    elif os.environ.get("TRTLLM_VLLM_RECORD") and name:
        with _running(model, flags, dtype) as real, serving(app := Recorder(real)) as url:
            yield url
        lines = "".join(json.dumps(one, ensure_ascii=False) + "\n" for one in app.exchanges)
        with temporary_path_for(path) as draft:
            draft.write_bytes(gzip.compress(lines.encode(), mtime=0))
            draft.replace(path)
    else:
        with _running(model, flags, dtype) as url:
            yield url


@contextlib.contextmanager
def _running(model, flags, dtype):
    command = [PYTHON, "-m", "vllm.entrypoints.openai.api_server", "--model", str(model)]
    command += ["--served-model-name", "served", "--host", "127.0.0.1", "--port", "{port}"]
    command += map(str, [*(_GPU_FLAGS if has_gpu() else _CPU_FLAGS), "--dtype", dtype, *flags])
    with contextlib.ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("PYTHONPATH", raising=False)
            for variable, value in _ENVIRONMENT.items():
                patch.setenv(variable, value)
            url = stack.enter_context(running(command, timeout=900))
        yield url


def _body(http):
    return json.loads(http.rfile.read(int(http.headers["Content-Length"] or 0)) or "null")


class Recorder:
    """Passes each request on. It keeps the replies as they came, but for this machine's paths."""

    def __init__(self, url):
        self.url, self.exchanges = url, []

    def handle(self, http):
        body = _body(http)
        address = self.url + http.path
        reply = httpx.request(http.command, address, json=body, timeout=None, trust_env=False)
        text = reply.text
        if http.path == "/metrics":
            text = "".join(
                line
                for line in text.splitlines(True)
                if line.startswith("vllm:") and "_info{" in line
            )
        if http.path == "/v1/models":
            cards = [card | {"root": "/models"} for card in reply.json()["data"]]
            text = json.dumps(reply.json() | {"data": cards})
        self.exchanges.append([http.path, body, reply.status_code, text])
        http.send(reply.status_code, text)


def exchanges(path):
    """Each request's route and body, and the reply's status and text."""
    return [json.loads(line) for line in gzip.decompress(path.read_bytes()).splitlines()]


def _checks_the_tokenizer(body):
    return isinstance(body["prompt"], str) and body["max_tokens"] == 1 and "logprobs" not in body


class Replay:
    """Gives a request's replies in their order, and then the last one again.

    The recordings lack the requests with which `drift` checks the engine's tokenizer. Our mock
    answers those, so here they show nothing of vLLM's tokenizer; the `text` suite's replies do.
    """

    def __init__(self, path):
        self.lock, self.replies = threading.Lock(), defaultdict(list)
        for route, body, *reply in exchanges(path):
            self.replies[route, json.dumps(body, sort_keys=True)].append(reply)

    @cached_property
    def mock(self):
        return VLLM(models.folder(models.SMOLLM))

    def handle(self, http):
        body = _body(http)
        with self.lock:
            replies = self.replies[http.path, json.dumps(body, sort_keys=True)]
            reply = replies.pop(0) if replies[1:] else next(iter(replies), None)
            if not reply and http.path == "/v1/completions" and _checks_the_tokenizer(body):
                reply = 200, self.mock.events(body)[0]
        # A refusal could pass for a fault that a test expects, and a redirect cannot.
        step = "vLLM was never asked that; record again with TRTLLM_VLLM_RECORD=1 ./run vllm"
        return http.send(*reply) if reply else http.send(307, "", Location=step)
