"""What each flow computes in, and whether the spec agrees."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

from ...core.deployment import Deployment, EngineConfig
from ...core.errors import Unsupported
from ...core.precision import DTYPES, Precision
from ...core.spec import LLMSpec

_ALGORITHMS = {"int8": "w8a16", "int4": "w4a16", "fp8_pb_wo": "fp8_block_scales"}


def algorithm(name: str | None) -> str:
    """The member of the library's QuantAlgo for one of our names."""
    return _ALGORITHMS.get(name or "", name or "no_quant").upper()


def of_checkpoint(deployment: Deployment) -> Precision:
    """The PyTorch flow quantises nothing itself but the KV cache."""
    spec, stored = deployment.spec, deployment.weights
    dtype = spec.dtype if spec.dtype != "auto" else stored.dtype or "bfloat16"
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
    """Where the loaded LLM names its quantisation, its word stands."""

    def named(field: str, ours: str | None) -> str | None:
        theirs = getattr(getattr(args, "quant_config", None), field, None)
        theirs = getattr(theirs, "name", theirs or "no_quant").lower()
        return ours if algorithm(theirs) in ("NO_QUANT", algorithm(ours)) else theirs

    return replace(
        expected,
        quantization=named("quant_algo", expected.quantization),
        kv_cache_dtype=expected.kv_cache_dtype or named("kv_cache_quant_algo", None),
    )


def of_engine(spec: LLMSpec, engine: EngineConfig) -> Precision:
    """The builder may not have done as it was told, and arguments cannot change that."""
    same = algorithm(spec.quantization) == algorithm(engine.quantization)
    quantization = spec.quantization if same else engine.quantization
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
