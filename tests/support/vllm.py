"""A real vLLM, and its replies played back where there is none.

tests/vllm is for the CPU build and tests/vllm/cuda for the CUDA build. `./run vllm` starts the one
that suits the machine, and the other one's tests replay.
"""

import contextlib
import json
import os
import re
from functools import cached_property
from pathlib import PurePosixPath

from pytest_trtllm import make_adapter
from scripts.install import has_gpu

from . import models, replies
from .openai_servers import VLLM
from .server_commands import running

HERE = models.ROOT / "tests" / "vllm"
REFERENCES = HERE / "references"
# The Python that has vLLM, which ./run vllm names.
PYTHON = os.environ.get("TRTLLM_VLLM")
HAS_CUDA_BUILD = bool(PYTHON) and has_gpu()
HAS_CPU_BUILD = bool(PYTHON) and not HAS_CUDA_BUILD
IS_RECORDING = bool(os.environ.get("TRTLLM_VLLM_RECORD"))
_ENVIRONMENT = {
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    # These compile themselves on first use, which needs the CUDA toolkit.
    "VLLM_USE_DEEP_GEMM": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}
# Eager mode alone would switch on kernels that cut off where they should round, on a CPU without
# AVX-512. That shrinks attention scores, which the drift suite reports.
_CPU_FLAGS = ["--enforce-eager", "--compilation-config", '{"custom_ops": ["none"]}']
# The lines of /metrics that the client reads.
_METRICS = re.compile(r"vllm:(\w+_info|generation_tokens_total|\w+accepted_tokens_total)\{")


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
    """Give the URL of the CPU build if that is here, and else of its replies of this `name`.

    The replies of a server without a name are never kept.
    """
    flags = *_CPU_FLAGS, "--dtype", dtype, *flags
    with contextlib.ExitStack() as stack:
        url = stack.enter_context(started(model, *flags)) if HAS_CPU_BUILD else None
        if name:
            url = stack.enter_context(recorded(HERE / "replies" / f"{name}.jsonl.gz", url))
        yield url


def started(model, *flags):
    """Return a context that runs the real server, and gives its URL once it answers."""
    variables = (f"{name}={value}" for name, value in _ENVIRONMENT.items())
    command = ["env", "-u", "PYTHONPATH", *variables, PYTHON]
    command += ["-m", "vllm.entrypoints.openai.api_server", "--model", model]
    command += ["--served-model-name", "served", "--host", "127.0.0.1", "--port", "{port}"]
    return running([*map(str, command), *map(str, flags)], timeout=900)


def recorded(path, url):
    """Return a context that gives a URL for the server at `url`, or without one for its replies."""
    return replies.recorded(path, url, is_recording=IS_RECORDING, trim=_trimmed, replay=Replay)


def _trimmed(route, text):
    """Return a reply without this machine's folders, and without the metrics that nothing reads."""
    if route == "/metrics":
        return "".join(filter(_METRICS.match, text.splitlines(True)))
    if route == "/v1/models":
        listing = json.loads(text)
        for card in listing["data"]:
            card["root"] = f"/models/{PurePosixPath(card['root']).name}"
        return json.dumps(listing)
    return text


def _checks_the_tokenizer(body):
    """Return whether a completion's body is one with which `drift` checks the tokenizer."""
    return isinstance(body["prompt"], str) and body["max_tokens"] == 1 and "logprobs" not in body


class Replay(replies.Replay):
    """Plays back a recording of vLLM.

    The CPU build's recordings lack the requests with which `drift` checks the engine's tokenizer.
    Our mock answers those, so there they show nothing of vLLM's tokenizer.
    """

    def __init__(self, path):
        super().__init__(path, "TRTLLM_VLLM_RECORD=1 ./run vllm")

    @cached_property
    def mock(self):
        """The mock of vLLM that answers in the recording's place."""
        return VLLM(models.folder(models.SMOLLM))

    def reply(self, route, body):
        """Return the recorded reply to a request, or the mock's to a check of the tokenizer."""
        reply = super().reply(route, body)
        if not reply and route == "/v1/completions" and _checks_the_tokenizer(body):
            return 200, self.mock.events(body)[0]
        return reply
