"""A real SGLang where TRTLLM_SGLANG names a Python that has it, and elsewhere its recordings."""

import contextlib
import functools
import os
import re
from pathlib import Path

from tests.support import replies
from tests.support.server_commands import running

HERE = Path(__file__).parent
PYTHON = os.environ.get("TRTLLM_SGLANG")
IS_LIVE = bool(PYTHON)
IS_RECORDING = IS_LIVE and bool(os.environ.get("TRTLLM_SGLANG_RECORD"))
# Capturing the CUDA graphs of prefill takes long, so only the default configuration does that.
FEW_GRAPHS = ["--disable-prefill-cuda-graph"]
_RECORD_COMMAND = "TRTLLM_SGLANG_RECORD=1 ./run sglang"
_ENVIRONMENT = [
    "SGLANG_HOST_IP=127.0.0.1",
    "GLOO_SOCKET_IFNAME=lo",
    "NCCL_SOCKET_IFNAME=lo",
    # The deterministic mode would otherwise compile DeepGEMM's kernels first.
    "SGLANG_ENABLE_JIT_DEEPGEMM=0",
    # A server that has crashed would otherwise wait a minute for a core dump.
    "SGLANG_CUDA_COREDUMP_BEFORE_CRASH=0",
]
# The folders in a quoted path.
_FOLDERS = re.compile(r'"/[^"]*/(?=[^"/]+")')
# A request's id and its timings, which nothing reads and which do not compress.
_UNIQUE_FIELDS = re.compile(r'"id":"\w{32}",|,"(e2e_latency|response_sent_to_client_ts)":[\d.e-]+')


def started(model, *flags, cache_tokens=16384):
    """Return a context that runs the real server and gives its URL, or without SGLang None."""
    if not IS_LIVE:
        return contextlib.nullcontext()
    # SGLang compiles kernels with the ninja of its own environment, which it looks for on PATH.
    path = f"PATH={os.environ['PATH']}{os.pathsep}{Path(PYTHON).parent}"
    command = ["env", "-u", "PYTHONPATH", path, *_ENVIRONMENT, PYTHON, "-m", "sglang.launch_server"]
    command += ["--model-path", model, "--served-model-name", "served"]
    command += ["--host", "127.0.0.1", "--port", "{port}", "--log-level-http", "warning"]
    # These let several servers share a machine. The fraction is only an upper limit.
    command += ["--max-total-tokens", cache_tokens, "--mem-fraction-static", 0.9]
    command += ["--max-running-requests", 64, "--sleep-on-idle", *flags]
    # /v1/models answers before the server's warm-up has ended.
    return running(list(map(str, command)), timeout=900, route="/health")


def recorded(name, url):
    """Return a context that gives a URL for the server at `url`, or without one for its replies."""
    replay = functools.partial(replies.Replay, command=_RECORD_COMMAND)
    return replies.recorded(
        recording(name), url, is_recording=IS_RECORDING, trim=_trimmed, replay=replay
    )


def recording(name):
    """Return the file that has the replies of this name."""
    return HERE / "replies" / f"{name}.jsonl.gz"


def _trimmed(route, text):
    """Return a reply without this machine's folders, and without what is unique to the request."""
    if route in ("/server_info", "/v1/models"):
        return _FOLDERS.sub('"/models/', text)
    return _UNIQUE_FIELDS.sub("", text)
