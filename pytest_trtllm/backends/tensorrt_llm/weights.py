"""What a checkpoint or a built engine says about itself, and whether the spec agrees."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...core.deployment import Deployment
from ...core.errors import ConfigError, Unsupported
from ...core.precision import DTYPES, Precision, spelled
from ...core.spec import LLMSpec

_ALGORITHMS = {"int8": "w8a16", "int4": "w4a16", "fp8_pb_wo": "fp8_block_scales"}
# What a compressed-tensors checkpoint can hold. The loaded LLM tells which.
_COMPRESSED = ("fp8", "fp8_block_scales", "fp8_per_channel_per_token", "nvfp4", "mixed_precision")


def algorithm(name: str) -> str:
    """The member of the library's QuantAlgo for one of our names."""
    return _ALGORITHMS.get(name, name).upper()


def read_json(path: Path) -> dict[str, Any]:
    """Empty where the file is absent."""
    if not path.is_file():
        return {}
    try:
        return dict(json.loads(path.read_text(encoding="utf-8-sig")))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{path} is not a JSON object ({error}); restore the file") from error


def is_engine(folder: str) -> bool:
    return any(Path(folder, half, "rank0.engine").is_file() for half in ("", "decoder"))


def _lower(value: Any) -> str | None:
    return spelled(value) if isinstance(value, str) and value.upper() != "NO_QUANT" else None


def _named(spec: LLMSpec, found: list[str], where: str, step: str) -> str | None:
    """The quantisation that will run, in the spec's spelling where it has one."""
    if spec.quantization is None:
        return next(iter(found), None)
    if algorithm(spec.quantization) not in map(algorithm, found):
        held = f"{found[0]} weights" if found else "weights that are not quantised"
        raise Unsupported(f"quantization is {spec.quantization}, but {where} holds {held}; {step}")
    return spec.quantization


def checkpoint_quantization(folder: str) -> tuple[list[str], str | None]:
    """The names by which a checkpoint's quantisation may go, and that of its KV cache."""
    config = read_json(Path(folder, "config.json"))
    modelopt = read_json(Path(folder, "hf_quant_config.json"))
    stated = modelopt.get("quantization") or modelopt or config.get("quantization_config") or {}
    stated = stated or (config.get("text_config") or {}).get("quantization_config") or {}
    method = _lower(stated.get("quant_method"))
    names = [_lower(stated.get("quant_algo")) or method]
    if method == "fp8" and stated.get("weight_block_size"):
        names.insert(0, "fp8_block_scales")
    elif method in ("awq", "gptq"):
        names.insert(0, f"w{stated.get('bits', 4)}a16_{method}")
    elif method == "compressed-tensors":
        names += _COMPRESSED
    return list(filter(None, names)), _lower(stated.get("kv_cache_quant_algo"))


def _checkpoint_dtype(config: dict[str, Any]) -> str | None:
    sources = (config, config.get("text_config") or {})
    stated = (_lower(source.get(key)) for source in sources for key in ("dtype", "torch_dtype"))
    return next((name for name in stated if name in DTYPES), None)


def checkpoint_precision(deployment: Deployment) -> Precision:
    """What the PyTorch flow will compute in. It quantises nothing itself but the KV cache."""
    spec, folder = deployment.spec, deployment.weights_dir
    stated = _checkpoint_dtype(read_json(Path(folder, "config.json")))
    dtype = spec.dtype if spec.dtype != "auto" else stated or "bfloat16"
    names, stored = checkpoint_quantization(folder)
    step = "give a checkpoint quantised that way, or set flow to 'engine' (1.2 and older)"
    quantization = _named(spec, names, folder, step)
    wanted = None if spec.kv_cache_dtype == "auto" else spec.kv_cache_dtype
    if stored and wanted not in (None, stored):
        raise Unsupported(
            f"kv_cache_dtype is {wanted}, but {folder} fixes it at {stored}; leave it out"
        )
    if wanted in DTYPES and wanted != dtype:
        raise Unsupported(
            f"a {dtype} model cannot have a {wanted} KV cache; leave kv_cache_dtype out"
        )
    # NVIDIA's containers set this.
    tf32 = dtype == "float32" and os.environ.get("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE") == "1"
    return Precision(dtype, quantization, wanted or stored, tf32)


def as_loaded(expected: Precision, args: Any) -> Precision:
    """Where the loaded LLM names its quantisation, its word stands."""

    def named(field: str, ours: str | None) -> str | None:
        theirs = getattr(getattr(args, "quant_config", None), field, None)
        theirs = _lower(getattr(theirs, "name", theirs))
        return ours if not theirs or (ours and algorithm(ours) == algorithm(theirs)) else theirs

    return replace(
        expected,
        quantization=named("quant_algo", expected.quantization),
        kv_cache_dtype=expected.kv_cache_dtype or named("kv_cache_quant_algo", None),
    )


def forced_start(deployment: Deployment) -> tuple[int, ...]:
    """BART's first token is fixed. To us it is part of the decoder's input, not generated."""
    for name in ("generation_config.json", "config.json"):
        token = read_json(Path(deployment.model_dir, name)).get("forced_bos_token_id")
        if token is not None and deployment.shape.encoder_decoder:
            return (token,)
    return ()


@dataclass(frozen=True)
class BuiltEngine:
    """An engine's config.json: `model` is its pretrained_config and `build` its build_config."""

    folder: str
    model: dict[str, Any]
    build: dict[str, Any]

    @classmethod
    def read(cls, folder: str) -> BuiltEngine:
        config = read_json(Path(folder, "config.json"))
        if "build_config" not in config:
            raise Unsupported(
                f"{folder}/config.json has no build_config, so the engine is from a release "
                "before 1.0. An engine runs only on the release that built it; build it again"
            )
        return cls(folder, config["pretrained_config"], config["build_config"])

    def precision(self, spec: LLMSpec) -> Precision:
        """What the engine computes in. Arguments cannot change it, so the spec must agree."""
        stated, dtype = self.model.get("quantization") or {}, spelled(self.model["dtype"])
        cache = _lower(stated.get("kv_cache_quant_algo"))
        step = "leave it out, or build the engine again"
        for name, built in (("dtype", dtype), ("kv_cache_dtype", cache or dtype)):
            if getattr(spec, name) not in (None, "auto", built):
                raise Unsupported(
                    f"{name} is {getattr(spec, name)}, but the engine in {self.folder} was built "
                    f"with {built}; {step}"
                )
        names = list(filter(None, [_lower(stated.get("quant_algo"))]))
        # TensorRT multiplies float32 in TF32 unless told not to.
        tf32 = dtype == "float32" and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"
        return Precision(dtype, _named(spec, names, self.folder, step), cache, tf32)

    @property
    def tokens_per_block(self) -> int:
        return (self.build.get("plugin_config") or {}).get("tokens_per_block") or 32
