"""Builds an encoder-decoder engine: converts the checkpoint, then builds encoder and decoder."""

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

# The conversion script's name for each Hugging Face model type that it supports.
_MODEL_TYPES = {"t5": "t5", "mt5": "t5", "bart": "bart", "mbart": "bart"}
_SCRIPT = "examples/models/core/enc_dec/convert_checkpoint.py"
_DEFAULT_BATCH_SIZE = 8
_DEFAULT_SEQ_LEN = 1024
# The decoder's start tokens take positions too.
_MOST_START_TOKENS = 2


def _convert_script(deployment: Deployment) -> Path:
    """Return the path of the user's conversion script, or raise ConfigError if there is none."""
    if not deployment.convert_script or not Path(deployment.convert_script).is_file():
        raise ConfigError(
            f"an encoder-decoder engine needs TensorRT-LLM's {_SCRIPT}, which is not in the wheel. "
            "Check out the installed release's source and pass that file as "
            f"--trtllm-convert-script (given: {deployment.convert_script or 'nothing'})"
        )
    return Path(deployment.convert_script)


def recipe(deployment: Deployment) -> dict[str, Any]:
    """Return what decides an encoder-decoder build, for use as its cache key.

    That is the digest of the conversion "script", and the flags, without paths, of the three
    commands "convert", "encoder" and "decoder". Raise Unsupported for a model type or a
    quantisation that the script cannot convert.
    """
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
    length = spec.max_seq_len or _DEFAULT_SEQ_LEN
    positions = shape.max_positions or sys.maxsize
    encoder_length = min(spec.max_input_len or length, positions)
    decoder_length = min(length + _MOST_START_TOKENS, positions)
    common = {
        "max_batch_size": spec.max_batch_size or _DEFAULT_BATCH_SIZE,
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
    return {
        "script": hashlib.sha256(_convert_script(deployment).read_bytes()).hexdigest(),
        "convert": _flags(model_type=family, dtype=dtype, tp_size=spec.tp, pp_size=spec.pp),
        "encoder": _flags(**common, max_input_len=encoder_length, kv_cache_type="disabled"),
        "decoder": _flags(
            **common,
            max_input_len=decoder_length - 1,
            max_seq_len=decoder_length,
            max_encoder_input_len=encoder_length,
            kv_cache_type="paged",
        ),
    }


def _flags(**values: Any) -> list[str]:
    """Return the keywords as command-line words, "--key" then "value", skipping empty values."""
    return [word for key, value in values.items() if value for word in (f"--{key}", str(value))]


def build(deployment: Deployment, folder: str) -> None:
    """Convert the checkpoint, and run trtllm-build into `folder`/encoder and `folder`/decoder."""
    flags = recipe(deployment)
    # A launcher may start a virtual environment's Python without putting its scripts on PATH.
    search_path = os.pathsep.join((sysconfig.get_path("scripts"), os.environ.get("PATH", "")))
    builder = shutil.which("trtllm-build", path=search_path)
    if not builder:
        raise ConfigError("trtllm-build is neither beside the worker's Python nor on PATH; add it")
    script = str(_convert_script(deployment).resolve())
    with tempfile.TemporaryDirectory(dir=deployment.scratch_dir or None) as converted:
        paths = _flags(model_dir=Path(deployment.weights_dir).resolve(), output_dir=converted)
        _run_command([sys.executable, script, *paths, *flags["convert"]], converted)
        for half in ("encoder", "decoder"):
            output_dir = Path(folder, half).resolve()
            paths = _flags(checkpoint_dir=Path(converted, half), output_dir=output_dir)
            _run_command([builder, *paths, *flags[half]], converted)
            for rank in range(deployment.spec.world_size):
                if not Path(folder, half, f"rank{rank}.engine").is_file():
                    raise EngineError(f"trtllm-build wrote no {half} for rank {rank}; see its log")


def _run_command(command: list[str], folder: str) -> None:
    """Print the command and run it in `folder`. Raise EngineError if it fails.

    The folder matters because the builder leaves a timing cache wherever it runs.
    """
    print(shlex.join(command), flush=True)
    # os.environ lacks what MPI set as the library started, which would make the child a rank.
    status = subprocess.call(command, cwd=folder, env=os.environ, stdin=subprocess.DEVNULL)
    if status:
        raise EngineError(f"{shlex.join(command)} exited with {status}; see the build log")
