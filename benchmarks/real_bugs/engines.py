"""The releases of each engine, as the fields of a config's row that runs a model on one."""

import subprocess
from contextlib import contextmanager, nullcontext
from functools import partial

from tests.support import llama_cpp, releases, vllm
from tests.vllm.cuda.servers import GRAPHS

from .gguf_files import CONVERSIONS

_VLLM_FLAGS = ("--max-model-len", 2048)
# The oracle runs on the same GPU. CUDA graphs without torch.compile start and decode quickly.
_CUDA_FLAGS = (
    *("--kv-cache-memory-bytes", 1 << 29, "--gpu-memory-utilization", 0.02, "--max-num-seqs", 32),
    *GRAPHS,
)


class NotInstalled(Exception):
    """A release is not on this machine. The message says how to get it."""


@contextmanager
def release_of(engine, version, work):
    """Give a function that takes a model's folder and a dtype, and runs it on this release.

    That function returns a context, whose value is the row's fields. Releases of transformers are
    installed on first use. Raise NotInstalled if one of another engine is missing.
    """
    if engine == "transformers":
        with releases.launcher_with_transformers(version) as launcher:
            yield lambda folder, dtype: nullcontext({"launcher": launcher})
    elif engine == "llama.cpp":
        prefix = work / f"llama.cpp-{version}"
        if not prefix.exists():
            command = f"micromamba create -y -p {prefix} -c conda-forge 'llama.cpp={version}=cpu*'"
            raise NotInstalled(f"run: {command}")
        yield partial(_on_llama_cpp, prefix / "bin" / "llama-server")
    else:
        if _vllm_version() != version:
            raise NotInstalled(f"set TRTLLM_VLLM to a Python that has vLLM {version}")
        yield _on_vllm


@contextmanager
def _on_llama_cpp(program, folder, dtype):
    """Convert the model to GGUF, and give the fields with which a row starts this server on it."""
    weights = folder.with_suffix(".gguf")
    llama_cpp.write_gguf(folder, weights, dtype, conversions=CONVERSIONS)
    _, *arguments = llama_cpp.server_command()
    yield {"backend": "openai", "checkpoint": str(weights), "server": [str(program), *arguments]}


@contextmanager
def _on_vllm(folder, dtype):
    """Serve the model with the vLLM that TRTLLM_VLLM names, and give the fields of a row for it."""
    if vllm.HAS_CUDA_BUILD:
        server = vllm.started(folder, *_VLLM_FLAGS, *_CUDA_FLAGS, "--dtype", dtype)
    else:
        server = vllm.server(None, folder, *_VLLM_FLAGS, dtype=dtype)
    with server as url:
        yield {"backend": "openai", "url": url}


def _vllm_version():
    """Return the release of the vLLM that TRTLLM_VLLM names, or None if it is not set."""
    if not vllm.PYTHON:
        return None
    command = [vllm.PYTHON, "-c", "import vllm.version; print(vllm.version.__version__)"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return printed.split()[-1].partition("+")[0]
