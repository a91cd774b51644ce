"""The `transformers` backend."""

from __future__ import annotations

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from ...core import validation as check
from ...core.deployment import Deployment
from ...core.errors import Unsupported
from ...core.generation import GenerationOutput, Request
from ...core.llm import FEATURES, EngineInfo
from ...core.precision import Precision
from ..base import Backend
from ..tokenizer import Tokenizer
from . import faults, loading
from .engine import Engine
from .lora.batches import adapted
from .lora.slots import Slots
from .paging import PagedEngine
from .quantize import SCHEMES, quantize
from .ranks import Ranks, rank_options

OPTIONS = ("attention", "threads", "tf32", "kv_cache_config", "fault")
_BATCH_SIZE = 32
_BATCH_TOKENS = 8192


class TransformersBackend(Backend):
    def __init__(self, deployment: Deployment) -> None:
        super().__init__(deployment)
        _check(deployment)
        if self.spec.quantization and not deployment.engine_dir and not _native(deployment):
            raise Unsupported("a quantised model needs its prepared checkpoint; build it first")
        device = loading.pick_device(deployment)
        self.ranks = Ranks(deployment, device, load_engine) if self.spec.world_size > 1 else None
        try:
            self.engine = load_engine(deployment, device)
            if self.ranks:
                self.ranks.wait()
        except BaseException:
            self.close()
            raise
        lacking = {"json_schema"} if self.spec.lora else {"json_schema", "adapter"}
        if not self.engine.reports_cached_tokens:
            lacking.add("cached_tokens")
        if deployment.shape.encoder_decoder:
            lacking |= {"context_logits", "prompt_logprobs"}
        self.info = EngineInfo(
            backend="transformers",
            device=loading.device_name(device),
            precision=Precision(
                deployment.dtype,
                self.spec.quantization,
                tf32=device == "cuda" and self.spec.options.get("tf32", False),
            ),
            features=sorted(FEATURES - lacking),
            max_logprobs=100,
            end_ids=deployment.shape.end_ids,
            tokens_per_block=self.engine.tokens_per_block,
            max_batch_size=self.engine.max_batch_size,
            max_seq_len=self.spec.max_seq_len or deployment.shape.max_positions,
            kv_cache_tokens=self.engine.kv_cache_tokens,
            versions=loading.versions(),
            settings={"attention": self.engine.model.config._attn_implementation},
        )

    @classmethod
    def recipe(cls, deployment: Deployment) -> Mapping[str, Any] | None:
        _check(deployment)
        spec = deployment.spec
        if _native(deployment) or (spec.flow != "engine" and not spec.quantization):
            return None
        return {
            "dtype": deployment.dtype,
            "quantization": spec.quantization,
            "builder": {"transformers": loading.versions()["transformers"], "rounding": 1},
        }

    @classmethod
    def build(cls, deployment: Deployment, folder: str) -> None:
        spec = deployment.spec
        if spec.quantization:
            check.one_of("quantization for the transformers backend", spec.quantization, SCHEMES)
        source = deployment.weights_dir
        model = loading.load_model(source, deployment.dtype, spec.trust_remote_code)
        if spec.quantization:
            quantize(model, spec.quantization)
        model.save_pretrained(folder)

    def run(self, requests: Sequence[Request]) -> list[GenerationOutput]:
        # Seeded here, so that every rank draws the same tokens.
        requests = [_seeded(request) for request in requests]
        if slots := self.engine.adapters:
            requests = [replace(r, adapter=r.adapter and slots.admit(r.adapter)) for r in requests]
        if self.ranks:
            self.ranks.submit(requests)
        return self.engine.run(requests)

    def close(self) -> None:
        if self.ranks:
            self.ranks.close()


def load_engine(deployment: Deployment, device: str) -> Engine:
    """What each rank runs."""
    spec, options = deployment.spec, deployment.spec.options
    if "threads" in options:
        torch.set_num_threads(options["threads"])
    torch.set_float32_matmul_precision(
        "high" if options.get("tf32") and device == "cuda" else "highest"
    )
    placement = rank_options(spec) if spec.world_size > 1 else {"device_map": device}
    if "attention" in options:
        placement["attn_implementation"] = options["attention"]
    folder = deployment.engine_dir or deployment.weights_dir
    parts = (
        loading.load_model(folder, deployment.dtype, spec.trust_remote_code, **placement),
        Tokenizer(deployment.tokenizer_dir, spec.trust_remote_code),
        deployment.shape.end_ids,
        spec.max_batch_size or _BATCH_SIZE,
        spec.max_num_tokens or _BATCH_TOKENS,
    )
    if "kv_cache_config" in options:
        engine: Engine = PagedEngine(*parts, config=options["kv_cache_config"])
    else:
        engine = Engine(*parts)
    if spec.lora:
        engine.adapters = Slots(engine.model, deployment.shape, spec.lora)
        engine.batch_class = adapted(engine.batch_class, engine.adapters)
    if "fault" in options:
        faults.plant(options["fault"], engine)
    return engine


def _check(deployment: Deployment) -> None:
    spec = deployment.spec
    foreign = [name for name in spec.options if name not in OPTIONS]
    if spec.kv_cache_dtype not in (None, "auto", deployment.dtype):
        foreign.append(f"kv_cache_dtype={spec.kv_cache_dtype}")
    if foreign:
        raise Unsupported(
            f"the transformers backend cannot honour {', '.join(foreign)}; its options are "
            f"{', '.join(OPTIONS)}. Limit this row with `backends: [tensorrt-llm]`"
        )
    check.whole("threads", spec.options.get("threads"), 1, optional=True)
    check.flag("tf32", spec.options.get("tf32", False))


def _native(deployment: Deployment) -> bool:
    """Whether the checkpoint is already quantised, in a way that transformers loads."""
    config = loading.load_config(deployment.weights_dir, deployment.spec.trust_remote_code)
    return bool(getattr(config, "quantization_config", None))


def _seeded(request: Request) -> Request:
    if request.sampling.greedy or request.sampling.seed is not None:
        return request
    return replace(request, sampling=replace(request.sampling, seed=secrets.randbits(32)))
