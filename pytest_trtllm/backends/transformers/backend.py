"""The `transformers` backend."""

from __future__ import annotations

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers

from ...core import validation as check
from ...core.deployment import Deployment
from ...core.errors import Unsupported
from ...core.generation import GenerationOutput, Request
from ...core.llm import FEATURES
from ...core.precision import Precision
from ..base import Backend
from ..quantized import simulation
from ..tokenizer import Tokenizer
from . import faults, loading
from .engine import Engine
from .lora.slots import Slots
from .paging import PagedEngine
from .quantize import SCHEMES, quantize
from .ranks import Ranks, rank_options

OPTIONS = ("attention", "threads", "tf32", "kv_cache_config", "fault")


class TransformersBackend(Backend):
    def __init__(self, deployment: Deployment) -> None:
        super().__init__(deployment)
        _check(deployment)
        if self.spec.quantization and not (
            deployment.engine_dir or deployment.weights.quantization
        ):
            raise Unsupported(
                f"the {self.spec.quantization} weights are not made yet; build them first"
            )
        device = loading.pick_device(deployment)
        load = partial(load_engine, deployment, device)
        self.ranks = Ranks(deployment, device, load) if self.spec.world_size > 1 else None
        self.engine = self.ranks.engine if self.ranks else load()
        lacking = {"json_schema"} if self.spec.lora else {"json_schema", "adapter"}
        if not self.engine.reports_cached_tokens:
            lacking.add("cached_tokens")
        if deployment.shape.encoder_decoder:
            lacking |= {"context_logits", "prompt_logprobs"}
        cache = deployment.cache_dtype if deployment.cache else None
        tf32 = device == "cuda" and self.spec.options.get("tf32", False)
        self.info = loading.info(
            deployment,
            device,
            precision=Precision(deployment.dtype, self.spec.quantization, cache, tf32),
            features=sorted(FEATURES - lacking),
            max_logprobs=100,
            tokens_per_block=self.engine.tokens_per_block,
            max_batch_size=self.engine.max_batch_size,
            max_seq_len=self.spec.max_seq_len or deployment.shape.max_positions,
            kv_cache_tokens=self.engine.kv_cache_tokens,
            settings={"attention": self.engine.model.config._attn_implementation},
        )

    @classmethod
    def recipe(cls, deployment: Deployment) -> Mapping[str, Any] | None:
        _check(deployment)
        spec = deployment.spec
        if deployment.weights.quantization or (spec.flow != "engine" and not spec.quantization):
            return None
        return {
            "dtype": deployment.dtype,
            "quantization": spec.quantization,
            "builder": {"transformers": transformers.__version__, "rounding": 1},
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
        requests = [self._settled(request) for request in requests]
        if self.ranks:
            self.ranks.submit(requests)
        return self.engine.run(requests)

    def _settled(self, request: Request) -> Request:
        """With a seed and its adapter's version, so that every rank does the same."""
        sampling, adapter = request.sampling, request.adapter
        if not sampling.greedy and sampling.seed is None:
            request = replace(request, sampling=replace(sampling, seed=secrets.randbits(32)))
        return replace(request, adapter=self.engine.adapters.admit(adapter)) if adapter else request

    def close(self) -> None:
        if self.ranks:
            self.ranks.close()


def load_engine(deployment: Deployment, device: str) -> Engine:
    """What each rank runs."""
    spec, options = deployment.spec, deployment.spec.options
    if "threads" in options:
        torch.set_num_threads(options["threads"])
    tf32 = options.get("tf32") and device == "cuda"
    torch.set_float32_matmul_precision("high" if tf32 else "highest")
    placement = rank_options(spec) if spec.world_size > 1 else {"device_map": device}
    if "attention" in options:
        placement["attn_implementation"] = options["attention"]
    folder = deployment.engine_dir or deployment.weights_dir
    if deployment.weights.stored.readable:
        model = loading.load_dequantised(deployment, folder, deployment.dtype, **placement)
    else:
        model = loading.load_model(folder, deployment.dtype, spec.trust_remote_code, **placement)
    simulation.simulate(model, deployment)
    tokenizer = Tokenizer(deployment.tokenizer_dir, spec.trust_remote_code)
    slots = spec.lora and Slots(model, deployment.shape, spec.lora)
    parts = model, tokenizer, deployment.shape.end_ids, slots
    paged = "kv_cache_config" in options
    engine = PagedEngine(*parts, config=options["kv_cache_config"]) if paged else Engine(*parts)
    engine.max_batch_size = spec.max_batch_size or engine.max_batch_size
    engine.max_num_tokens = spec.max_num_tokens or engine.max_num_tokens
    if "fault" in options:
        faults.plant(options["fault"], engine)
    return engine


def _check(deployment: Deployment) -> None:
    spec = deployment.spec
    foreign = [name for name in spec.options if name not in OPTIONS]
    if spec.kv_cache_dtype not in (None, "auto", deployment.dtype) and not deployment.cache:
        foreign.append(f"kv_cache_dtype={spec.kv_cache_dtype}")
    if foreign:
        raise Unsupported(
            f"the transformers backend cannot honour {', '.join(foreign)}; its options are "
            f"{', '.join(OPTIONS)}. Limit this row with `backends: [tensorrt-llm]`"
        )
    if spec.world_size > 1 and (deployment.weights.stored.recipes or deployment.cache):
        raise Unsupported(
            "the transformers backend cannot shard a quantised checkpoint or an FP8 KV cache over "
            f"{spec.world_size} ranks; set tp and pp to 1"
        )
    engines = {"modelopt": "use the tensorrt-llm backend", "mlx": "serve it and pass --trtllm-url"}
    if (stored := deployment.weights.stored).unknown and stored.layout in engines:
        raise Unsupported(
            f"{deployment.weights_dir}: the transformers backend cannot read {stored.unknown}; "
            f"{engines[stored.layout]}"
        )
    check.whole("threads", spec.options.get("threads"), 1, optional=True)
    check.flag("tf32", spec.options.get("tf32", False))
