"""The `transformers` backend, which serves requests with the embedded engine."""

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
from ...core.llm import FEATURES, MEDIA_FEATURES
from ...core.precision import Precision
from ..base import Backend
from ..quantized import simulation
from ..tokenizer import Tokenizer
from . import faults, loading
from .engine import Engine
from .lora.slots import AdapterCache
from .paging import PagedEngine
from .quantize import SCHEMES, quantize
from .ranks import Ranks, rank_options

OPTIONS = ("attention", "threads", "tf32", "kv_cache_config", "fault")
# Settings of TensorRT-LLM that ask for nothing but what this engine always does.
_ALREADY_MET = (
    ("cuda_graph_config", None),
    ("disable_overlap_scheduler", True),
    ("enable_attention_dp", False),
    ("enable_autotuner", False),
    ("enable_chunked_prefill", False),
    ("extended_runtime_perf_knob_config", {"cuda_graph_mode": False}),
    ("gather_generation_logits", False),
    ("gather_generation_logits", True),
)


class TransformersBackend(Backend):
    """Runs a deployment on the embedded engine, with rank 0 in this process."""

    def __init__(self, deployment: Deployment) -> None:
        super().__init__(deployment)
        _check_supported(deployment)
        has_quantised_weights = deployment.engine_dir or deployment.weights.quantization
        if self.spec.quantization and not has_quantised_weights:
            raise Unsupported(
                f"the {self.spec.quantization} weights are not made yet; build them first"
            )
        device = loading.pick_device(deployment)
        load = partial(load_engine, deployment, device)
        self.ranks = Ranks(deployment, device, load) if self.spec.world_size > 1 else None
        self.engine = self.ranks.engine if self.ranks else load()
        missing_features = {"json_schema", *MEDIA_FEATURES}
        if not self.spec.lora:
            missing_features.add("adapter")
        if not self.engine.reports_cached_tokens:
            missing_features.add("cached_tokens")
        if deployment.shape.encoder_decoder:
            missing_features |= {"context_logits", "prompt_logprobs"}
        cache_dtype = deployment.cache_dtype if deployment.cache else None
        tf32 = device == "cuda" and self.spec.options.get("tf32", False)
        self.info = loading.engine_info(
            deployment,
            device,
            precision=Precision(deployment.dtype, self.spec.quantization, cache_dtype, tf32),
            features=sorted(FEATURES - missing_features | loading.media_features(deployment)),
            max_logprobs=100,
            tokens_per_block=self.engine.tokens_per_block,
            max_batch_size=self.engine.max_batch_size,
            max_seq_len=self.spec.max_seq_len or deployment.shape.max_positions,
            kv_cache_tokens=self.engine.kv_cache_tokens,
            settings={"attention": self.engine.model.config._attn_implementation},
        )

    @classmethod
    def recipe(cls, deployment: Deployment) -> Mapping[str, Any] | None:
        """Return what the built weights depend on, for their cache key, or None if none are built.

        They are built for `flow: engine` or `quantization`, unless the checkpoint is quantised
        already.
        """
        _check_supported(deployment)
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
        """Save the model into `folder` in the deployment's dtype, quantised if the spec asks."""
        spec = deployment.spec
        if spec.quantization:
            check.one_of("quantization for the transformers backend", spec.quantization, SCHEMES)
        source = deployment.weights_dir
        model = loading.load_model(
            source,
            deployment.dtype,
            spec.trust_remote_code,
            with_vision=deployment.shape.takes_images,
        )
        if spec.quantization:
            quantize(model, spec.quantization)
        model.save_pretrained(folder)

    def run(self, requests: Sequence[Request]) -> list[GenerationOutput]:
        """Generate the requests' outputs on every rank, and return those of this one, rank 0."""
        requests = [self._pinned(request) for request in requests]
        if self.ranks:
            self.ranks.submit(requests)
        return self.engine.run(requests)

    def _pinned(self, request: Request) -> Request:
        """Return the request with a seed, if it samples, and with its adapter's current version.

        Every rank then computes the same thing. An adapter that the engine cannot serve raises an
        error.
        """
        sampling, adapter = request.sampling, request.adapter
        if not sampling.greedy and sampling.seed is None:
            request = replace(request, sampling=replace(sampling, seed=secrets.randbits(32)))
        if adapter:
            request = replace(request, adapter=self.engine.adapters.admit(adapter))
        return request

    def close(self) -> None:
        """Stop the processes of the other ranks, if there are any."""
        if self.ranks:
            self.ranks.close()


def load_engine(deployment: Deployment, device: str) -> Engine:
    """Load the model, or this rank's shard of it, and return an engine with the spec's options.

    Every rank calls it. The option `fault` is planted here.
    """
    spec, options = deployment.spec, deployment.spec.options
    if "threads" in options:
        torch.set_num_threads(options["threads"])
    tf32 = options.get("tf32") and device == "cuda"
    torch.set_float32_matmul_precision("high" if tf32 else "highest")
    # By default cuDNN runs float32 convolutions, which read images and clips, in TF32.
    torch.backends.cudnn.allow_tf32 = bool(tf32)
    load_options: dict[str, Any] = (
        rank_options(spec) if spec.world_size > 1 else {"device_map": device}
    )
    if "attention" in options:
        load_options["attn_implementation"] = options["attention"]
    folder = deployment.engine_dir or deployment.weights_dir
    # An engine that stands in for another, as in `selfcheck`, has built nothing of its own.
    takes_rounding = deployment.rounding and not deployment.engine_dir
    if deployment.weights.stored.readable or takes_rounding:
        model = loading.load_dequantised(deployment, folder, deployment.dtype, **load_options)
    else:
        model = loading.load_model(
            folder,
            deployment.dtype,
            spec.trust_remote_code,
            with_vision=deployment.shape.takes_images,
            **load_options,
        )
    simulation.simulate(model, deployment)
    tokenizer = Tokenizer(deployment.tokenizer_dir, spec.trust_remote_code, deployment.model_dir)
    slots = AdapterCache(model, deployment.shape, spec.lora) if spec.lora else None
    arguments = model, tokenizer, deployment.shape.end_ids, slots
    engine: Engine
    if "kv_cache_config" in options:
        engine = PagedEngine(*arguments, config=options["kv_cache_config"])
    else:
        engine = Engine(*arguments)
    engine.max_batch_size = spec.max_batch_size or engine.max_batch_size
    engine.max_num_tokens = spec.max_num_tokens or engine.max_num_tokens
    if "fault" in options:
        faults.plant(options["fault"], engine)
    return engine


def _check_supported(deployment: Deployment) -> None:
    """Raise an error if the deployment has an option or a format that this backend cannot run."""
    spec = deployment.spec
    unsupported = [
        name
        for name, value in spec.options.items()
        if name not in OPTIONS and (name, value) not in _ALREADY_MET
    ]
    if spec.kv_cache_dtype not in (None, "auto", deployment.dtype) and not deployment.cache:
        unsupported.append(f"kv_cache_dtype={spec.kv_cache_dtype}")
    if unsupported:
        raise Unsupported(
            f"the transformers backend cannot honour {', '.join(unsupported)}; its options are "
            f"{', '.join(OPTIONS)}. Check the spelling. If the row is only for TensorRT-LLM, give "
            "it `backends: [tensorrt-llm]`"
        )
    if spec.world_size > 1 and (deployment.weights.stored.recipes or deployment.cache):
        raise Unsupported(
            "the transformers backend cannot shard a quantised checkpoint or an FP8 KV cache over "
            f"{spec.world_size} ranks; set tp and pp to 1"
        )
    remedies = {"modelopt": "use the tensorrt-llm backend", "mlx": "serve it and pass --trtllm-url"}
    stored = deployment.weights.stored
    if stored.unknown and stored.layout in remedies:
        raise Unsupported(
            f"{deployment.weights_dir}: the transformers backend cannot read {stored.unknown}; "
            f"{remedies[stored.layout]}"
        )
    check.whole("threads", spec.options.get("threads"), 1, optional=True)
    check.flag("tf32", spec.options.get("tf32", False))
