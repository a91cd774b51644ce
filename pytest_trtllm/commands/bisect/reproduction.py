"""A loaded engine's settings, as a stand-alone script needs them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ...core.capabilities import Capabilities
from ...core.deployment import Deployment
from ...core.errors import Unsupported
from ...core.llm import EngineInfo
from ...formats.text import read_json_object
from ...gates.distance import TOP_K
from ...report.redaction import HIDDEN, redacted
from ...report.script import Script
from ...runner.provenance import without_secrets
from ...store.engines import MANIFEST
from .evidence import Evidence

# The rest of a cached engine's recipe are the arguments that built it.
_NOT_ARGUMENTS = ("versions", "sm", "backend", "source")


def script_of(
    deployment: Deployment, info: EngineInfo, evidence: Evidence, about: Sequence[str]
) -> Script:
    """`deployment` is as it was loaded. Raises Unsupported where the engine alone cannot do it."""
    logprobs = {"top-k": TOP_K, "chosen": 1}.get(evidence.check["evidence"])
    runner = Capabilities.of(deployment.spec).standalone
    if runner == "llm_api":
        engine = _library(deployment, info) | {"logprobs": logprobs}
    elif runner == "plain_transformers":
        engine = _transformers(deployment, info, evidence)
    elif runner == "server":
        text = evidence.check["evidence"] == "text"
        engine = _server(deployment, info) | {"logprobs": logprobs, "text": text}
    else:
        raise Unsupported(f"there is none for the backend {info.backend}")
    versions = ", ".join(f"{name} {version}" for name, version in info.versions.items())
    about = [redacted(line) for line in (*about, f"on {info.device}, with {versions}")]
    return Script(about, runner, engine, evidence.check, evidence.calls)


def _files(deployment: Deployment) -> dict[str, Any]:
    return {
        "model": deployment.weights_dir,
        "tokenizer": deployment.tokenizer_dir,
        "forced": list(deployment.shape.forced_start),
    }


def _library(deployment: Deployment, info: EngineInfo) -> dict[str, Any]:
    if deployment.shape.encoder_decoder and deployment.spec.flow == "engine":
        raise Unsupported("an encoder-decoder engine does not run through the LLM API")
    arguments = {name: v for name, v in info.settings.items() if name not in ("flow", "sampler")}
    if deployment.engine_dir:
        # Built anew, so that a mended builder shows.
        recipe = read_json_object(Path(deployment.engine_dir, MANIFEST))["recipe"]
        arguments |= {name: value for name, value in recipe.items() if name not in _NOT_ARGUMENTS}
    return {
        **_files(deployment),
        "flow": info.settings["flow"],
        "end_id": next(iter(info.end_ids), None),
        "arguments": _shown(without_secrets(arguments)),
    }


def _shown(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: _shown(value) if isinstance(value, dict) else value
        for name, value in values.items()
        if value != HIDDEN
    }


def _transformers(deployment: Deployment, info: EngineInfo, evidence: Evidence) -> dict[str, Any]:
    spec = deployment.spec
    ours = [f"the option {n}" for n in spec.options if n not in ("attention", "threads", "tf32")]
    ours += ["tp or pp"] if spec.world_size > 1 else []
    ours += ["adapters"] if any("adapter" in e for call in evidence.calls for e in call) else []
    if ours:
        raise Unsupported(f"the failure needs {' and '.join(ours)}, which plain transformers lacks")
    return {
        **_files(deployment),
        # Our quantisation is in the prepared weights.
        "model": deployment.engine_dir or deployment.weights_dir,
        "trust_remote_code": spec.trust_remote_code,
        "encoder_decoder": deployment.shape.encoder_decoder,
        "device": "cpu" if info.device == "cpu" else "cuda",
        "dtype": info.precision.dtype,
        "tf32": info.precision.tf32,
        "attention": info.settings["attention"],
        "max_batch_size": info.max_batch_size,
        "end_ids": info.end_ids,
    }


def _server(deployment: Deployment, info: EngineInfo) -> dict[str, Any]:
    spec = deployment.spec
    started = {"started_by": without_secrets(spec.server)} if spec.server else {}
    return {
        "url": spec.url and redacted(spec.url),
        **started,
        "dialect": info.settings["server"],
        "served_model": info.settings["served_model"],
        "api_key_env": spec.options.get("api_key_env") or "TRTLLM_TEST_API_KEY",
        "concurrency": spec.options.get("concurrency") or info.max_batch_size or 64,
    }
