"""Encoder-decoder engines: convert the checkpoint, then build each half."""

from __future__ import annotations

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from ...core.deployment import Deployment
from ...core.errors import ConfigError, EngineError, Unsupported

_MODEL_TYPES = {"t5": "t5", "mt5": "t5", "bart": "bart", "mbart": "bart"}
_SCRIPT = "examples/models/core/enc_dec/convert_checkpoint.py"
_BATCH, _LENGTH = 8, 1024


def _script(deployment: Deployment) -> Path:
    if not deployment.convert_script or not Path(deployment.convert_script).is_file():
        raise ConfigError(
            f"an encoder-decoder engine needs TensorRT-LLM's {_SCRIPT}, which is not in the wheel. "
            "Check out the installed release's source and pass that file as "
            f"--trtllm-convert-script (given: {deployment.convert_script or 'nothing'})"
        )
    return Path(deployment.convert_script)


def recipe(deployment: Deployment) -> dict[str, Any]:
    """The flags of the three commands, without their paths."""
    spec, shape = deployment.spec, deployment.shape
    if shape.model_type not in _MODEL_TYPES:
        raise Unsupported(
            f"no engine can be built here for the model type {shape.model_type!r}, only for "
            f"{', '.join(_MODEL_TYPES)}; build it yourself and give it as the checkpoint"
        )
    dtype = deployment.dtype
    if spec.quantization or spec.kv_cache_dtype not in (None, "auto", dtype):
        raise Unsupported("the encoder-decoder conversion cannot quantise; leave that out")
    family = _MODEL_TYPES[shape.model_type]
    length = spec.max_seq_len or _LENGTH
    source = min(spec.max_input_len or length, shape.max_positions or sys.maxsize)
    # The decoder's start tokens take positions too.
    target = min(length + 2, shape.max_positions or sys.maxsize)
    both = {
        "max_batch_size": spec.max_batch_size or _BATCH,
        "max_beam_width": spec.max_beam_width,
        "max_num_tokens": spec.max_num_tokens,
        "gemm_plugin": dtype,
        "bert_attention_plugin": dtype,
        "gpt_attention_plugin": dtype,
        "remove_input_padding": "enable",
        "moe_plugin": "disable",
        # The fused kernel lacks T5's relative attention bias.
        "context_fmha": "disable" if family == "t5" else None,
    }
    decoder = {"max_input_len": target - 1, "max_seq_len": target, "max_encoder_input_len": source}
    return {
        "script": hashlib.sha256(_script(deployment).read_bytes()).hexdigest(),
        "convert": _flags(model_type=family, dtype=dtype, tp_size=spec.tp, pp_size=spec.pp),
        "encoder": _flags(**both, max_input_len=source, kv_cache_type="disabled"),
        "decoder": _flags(**both, **decoder, kv_cache_type="paged"),
    }


def _flags(**values: Any) -> list[str]:
    return [word for key, value in values.items() if value for word in (f"--{key}", str(value))]


def build(deployment: Deployment, folder: str) -> None:
    flags = recipe(deployment)
    # A launcher may start a virtual environment's Python without putting its scripts on PATH.
    places = os.pathsep.join((sysconfig.get_path("scripts"), os.environ.get("PATH", "")))
    if not (builder := shutil.which("trtllm-build", path=places)):
        raise ConfigError("trtllm-build is neither beside the worker's Python nor on PATH; add it")
    with tempfile.TemporaryDirectory(dir=deployment.scratch_dir or None) as work:
        paths = _flags(model_dir=Path(deployment.weights_dir).resolve(), output_dir=work)
        _run([sys.executable, str(_script(deployment).resolve()), *paths, *flags["convert"]], work)
        for half in ("encoder", "decoder"):
            paths = _flags(checkpoint_dir=Path(work, half), output_dir=Path(folder, half).resolve())
            _run([builder, *paths, *flags[half]], work)
            for rank in range(deployment.spec.world_size):
                if not Path(folder, half, f"rank{rank}.engine").is_file():
                    raise EngineError(f"trtllm-build wrote no {half} for rank {rank}; see its log")


def _run(command: list[str], folder: str) -> None:
    """In `folder`, as the builder leaves a timing cache wherever it runs."""
    print(shlex.join(command), flush=True)
    # os.environ lacks what MPI set as the library started, which would make the child a rank.
    done = subprocess.run(command, cwd=folder, env=os.environ, stdin=subprocess.DEVNULL)
    if done.returncode:
        raise EngineError(f"{shlex.join(command)} exited with {done.returncode}; see the build log")
