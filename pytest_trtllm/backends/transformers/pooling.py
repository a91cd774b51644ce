"""The embedded engine for embedding models and rerankers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from ...core import validation as check
from ...core.deployment import Deployment
from ...core.errors import Unsupported
from ...core.frozen import changed_fields
from ...core.pooling import KIND_NAMES, TRUNCATION, PoolingBatch, Vector
from ...core.precision import Precision
from ..pooling import PoolingBackend
from . import loading
from .encoder import Encoder, load_encoder
from .faults import pooling as faults

_OPTIONS = ("attention", "threads", "fault")
_UNSUPPORTED_FIELDS = ("quantization", "kv_cache_dtype", "tp", "pp", "max_num_tokens")
_DEFAULT_BATCH_SIZE = 32


class EmbeddedPooling(PoolingBackend):
    """Runs an embedding model or a reranker in transformers, in padded batches."""

    def __init__(self, deployment: Deployment) -> None:
        super().__init__(deployment)
        self._check_supported()
        spec, options = self.spec, self.spec.options
        if "threads" in options:
            torch.set_num_threads(options["threads"])
        torch.set_float32_matmul_precision("highest")
        device = loading.pick_device(deployment)
        attention = options.get("attention")
        model = load_encoder(deployment, deployment.dtype, device, attn_implementation=attention)
        self.encoder = Encoder(model, self.pooling)
        self.batch_size = spec.max_batch_size or _DEFAULT_BATCH_SIZE
        self.info = loading.engine_info(
            deployment,
            device,
            precision=Precision(deployment.dtype),
            features=[TRUNCATION],
            max_batch_size=self.batch_size,
            max_seq_len=spec.max_seq_len or self.pooling.max_tokens,
            settings={"attention": model.config._attn_implementation},
        )
        if "fault" in options:
            faults.plant(options["fault"], self)

    def _check_supported(self) -> None:
        """Raise Unsupported if the spec has a setting that only the generating engine honours."""
        spec = self.spec
        settings: Mapping[str, Any] = changed_fields(spec)
        unsupported = [name for name in spec.options if name not in _OPTIONS]
        unsupported += [name for name in _UNSUPPORTED_FIELDS if name in settings]
        if spec.flow == "engine":
            unsupported.append("flow: engine")
        if unsupported:
            raise Unsupported(
                f"the transformers backend cannot honour {', '.join(unsupported)} for "
                f"{KIND_NAMES[self.pooling.kind]}; leave that out, or test a server with "
                "--trtllm-url"
            )
        check.whole("threads", spec.options.get("threads"), 1, optional=True)

    def vectors(self, batch: PoolingBatch) -> list[Vector]:
        """Run the texts in their order, `batch_size` at a time, and return their vectors."""
        encodings = self.tokenized(batch)
        return [
            vector
            for start in range(0, len(encodings), self.batch_size)
            for vector in self.encoder.run(encodings[start : start + self.batch_size])
        ]
