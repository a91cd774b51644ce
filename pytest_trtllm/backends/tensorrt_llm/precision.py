"""Works out the precision that each flow computes in, and checks that the spec agrees."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

from ...core.deployment import Deployment, EngineConfig
from ...core.errors import Unsupported
from ...core.precision import DTYPES, Precision
from ...core.spec import LLMSpec

# Our names of formats that the library's QuantAlgo calls something else.
_QUANT_ALGOS = {"int8": "w8a16", "int4": "w4a16", "fp8_pb_wo": "fp8_block_scales"}


def quant_algo_name(name: str | None) -> str:
    """Return the name in the library's QuantAlgo for one of our formats; "NO_QUANT" for None."""
    if not name:
        return "NO_QUANT"
    return _QUANT_ALGOS.get(name, name).upper()


def of_checkpoint(deployment: Deployment) -> Precision:
    """Return the precision in which the PyTorch flow is expected to run this checkpoint.

    That flow quantises nothing itself but the KV cache. Raise Unsupported if the spec asks it to
    quantise weights, or asks for a KV cache in another float dtype than the model's.
    """
    spec, stored = deployment.spec, deployment.weights
    dtype = (stored.dtype or "bfloat16") if spec.dtype == "auto" else spec.dtype
    if spec.quantization and not stored.quantization:
        raise Unsupported(
            f"quantization is {spec.quantization}, but {deployment.weights_dir} is not quantised; "
            "give a checkpoint quantised that way, or set flow to 'engine' (1.2 and older)"
        )
    cache = stored.kv_cache_dtype if spec.kv_cache_dtype == "auto" else spec.kv_cache_dtype
    if cache in DTYPES and cache != dtype:
        raise Unsupported(f"a {dtype} model cannot have a {cache} KV cache; leave that out")
    # NVIDIA's containers set this.
    tf32 = dtype == "float32" and os.environ.get("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE") == "1"
    return Precision(dtype, spec.quantization, cache, tf32)


def as_loaded(expected: Precision, args: Any) -> Precision:
    """Return the expected precision, corrected by the quantisation in the loaded LLM's `args`.

    The LLM's weight format overrides ours. Its KV cache format is used only if we expected none.
    """
    return replace(
        expected,
        quantization=_loaded_format(args, "quant_algo", expected.quantization),
        kv_cache_dtype=expected.kv_cache_dtype or _loaded_format(args, "kv_cache_quant_algo", None),
    )


def _loaded_format(args: Any, field: str, expected: str | None) -> str | None:
    """Return the format in `args.quant_config.<field>`, or `expected` if it is unset or agrees."""
    algorithm = getattr(getattr(args, "quant_config", None), field, None)
    # Depending on the release, this is a member of an enum or a string.
    name = getattr(algorithm, "name", algorithm or "no_quant").lower()
    return expected if quant_algo_name(name) in ("NO_QUANT", quant_algo_name(expected)) else name


def of_engine(spec: LLMSpec, engine: EngineConfig) -> Precision:
    """Return the precision that a TensorRT engine was built in, according to its own config.

    Raise Unsupported if the spec declares another. The builder may not have done as it was told,
    and no argument can change a built engine.
    """
    same_format = quant_algo_name(spec.quantization) == quant_algo_name(engine.quantization)
    quantization = spec.quantization if same_format else engine.quantization
    for name, built in (
        ("dtype", engine.dtype),
        ("quantization", quantization),
        ("kv_cache_dtype", engine.kv_cache_dtype or engine.dtype),
    ):
        if getattr(spec, name) not in (None, "auto", built):
            raise Unsupported(
                f"{name} is {getattr(spec, name)}, but the engine was built with "
                f"{built or 'none'}; leave it out"
            )
    # TensorRT multiplies float32 in TF32 unless told not to.
    tf32 = engine.dtype == "float32" and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"
    return Precision(engine.dtype, quantization, engine.kv_cache_dtype, tf32)
