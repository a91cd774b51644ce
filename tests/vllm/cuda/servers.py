"""Servers of vLLM's CUDA build, small enough for many to share one GPU."""

import contextlib
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support import vllm
from tests.support.replies import Gateway

HERE = Path(__file__).parent
IS_LIVE = vllm.HAS_CUDA_BUILD
# Compiling takes a minute of CPU time, so most servers have CUDA graphs alone.
GRAPHS = ["--compilation-config", json.dumps({"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"})]
EAGER = ["--enforce-eager"]
_SMALL = ["--gpu-memory-utilization", 0.02, "--max-num-seqs", 96, "--max-model-len", 8192]
_REPORTING = ["--enable-prompt-tokens-details", "--disable-uvicorn-access-log"]


def command(model, *flags, dtype="bfloat16", cache_mib=256):
    """Return the arguments of a server for `running`."""
    cache = "--kv-cache-memory-bytes", cache_mib << 20
    return [model, "--dtype", dtype, *cache, *_SMALL, *_REPORTING, *flags]


@contextlib.contextmanager
def running(*commands):
    """Start these servers side by side and give their URLs, or Nones without the CUDA build."""
    if not IS_LIVE:
        yield [None] * len(commands)
        return
    with contextlib.ExitStack() as stack:
        with ThreadPoolExecutor() as threads:
            contexts = [vllm.started(*arguments) for arguments in commands]
            urls = list(threads.map(stack.enter_context, contexts))
        yield urls


class Disaggregated(Gateway):
    """A proxy for a prefill and a decode server, which share their KV cache through `folder`.

    As vLLM's example proxy does, it asks the first for one token and the second for the reply.
    `damage` is called in between with the folder of the prompt's cache, if that was written.
    """

    def __init__(self, prefill_url, decode_url, folder, damage=None):
        super().__init__(decode_url)
        self.prefill, self.folder, self.damage = Gateway(prefill_url), folder, damage
        self.lock = threading.Lock()

    def reply(self, route, body):
        """Return the decode server's reply, once the prefill server has read the prompt."""
        if route != "/v1/completions":
            return super().reply(route, body)
        # The connector reads a folder as soon as it exists, and for some lengths of prompt looks
        # for another one than it then reads. So the store never has more than one request.
        with self.lock:
            for earlier in self.folder.iterdir():
                shutil.rmtree(earlier)
            # The connector would count -16 cached tokens for a prompt of one.
            if len(body["prompt"]) == 1:
                return super().reply(route, body)
            status, text = self.prefill.reply(route, body | {"max_tokens": 1})
            if status != 200:
                return status, text
            if self.damage:
                [written] = self.folder.iterdir()
                self.damage(written)
            return super().reply(route, body)


def connector_flags(role, folder):
    """Return the flags of a server with the one KV connector that needs no further library."""
    config = {
        "kv_connector": "ExampleConnector",
        "kv_role": role,
        "kv_connector_extra_config": {"shared_storage_path": str(folder)},
    }
    return ["--kv-transfer-config", json.dumps(config), "--no-enable-prefix-caching"]
