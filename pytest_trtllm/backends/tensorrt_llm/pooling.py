"""The `tensorrt-llm` backend for embedding models and rerankers, through `LLM.encode`.

The library has a model class for two such families only. Each does its own pooling.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from ...core.deployment import Deployment
from ...core.errors import Unsupported
from ...core.llm import EngineInfo
from ...core.pooling import EMBEDDING, RERANK, PoolingBatch, Vector
from ..pooling import PoolingBackend
from . import arguments, precision, release
from .backend import import_library_for

# Without this, the library would load Qwen3-Embedding as the language model that its config names.
_QWEN3_EMBEDDING = {"model_kwargs": {"architectures": ["Qwen3ForTextEmbedding"]}}
# The library converts a BERT to this dtype as it loads the weights, whatever it is told.
_BERT_DTYPE = "float16"
# The library's own defaults, for where the loaded LLM's arguments state no limit.
_MAX_BATCH_SIZE, _MAX_NUM_TOKENS = 2048, 8192


class TensorRTLLMPooling(PoolingBackend):
    """A BERT reranker or a Qwen3 embedding model in TensorRT-LLM, which never cuts an input."""

    def __init__(self, deployment: Deployment) -> None:
        super().__init__(deployment)
        import_library_for(deployment)
        self._check_supported()
        loaded_precision = precision.of_checkpoint(deployment)
        extra: dict[str, Any] = {"encode_only": True}
        if self.pooling.kind == RERANK:
            loaded_precision = replace(loaded_precision, dtype=_BERT_DTYPE, tf32=False)
        else:
            extra |= _QWEN3_EMBEDDING
        settings = arguments.merged(extra, arguments.for_pytorch(deployment, loaded_precision))
        with release.as_engine_errors("load"):
            library_arguments = release.as_library_arguments("pytorch", settings)
            self._llm = release.llm_class("pytorch")(**library_arguments)
        args = self._llm.args
        self._max_batch_size = args.max_batch_size or _MAX_BATCH_SIZE
        self._max_num_tokens = args.max_num_tokens or _MAX_NUM_TOKENS
        del settings["model"], settings["tokenizer"]
        self.info = EngineInfo(
            backend="tensorrt-llm",
            device=release.device_name(deployment.gpus),
            precision=precision.as_loaded(loaded_precision, args),
            features=(),
            max_batch_size=self._max_batch_size,
            max_seq_len=min(args.max_seq_len or self.pooling.max_tokens, self._max_num_tokens),
            versions=release.versions(),
            settings=settings,
        )

    def _check_supported(self) -> None:
        """Raise Unsupported unless this release has `encode`, and a class for the model."""
        spec, pooling, family = self.spec, self.pooling, self.deployment.shape.model_type
        if spec.flow != "pytorch" or "encode_only" not in release.pytorch_argument_names():
            raise Unsupported(
                f"{release.name()} has no LLM.encode in the {spec.flow} flow; use the pytorch flow "
                "of 1.3 or later"
            )
        traits = pooling.kind, family, pooling.mode, pooling.normalised
        if traits[:2] != (RERANK, "bert") and traits != (EMBEDDING, "qwen3", "lasttoken", True):
            raise Unsupported(
                f"{release.name()} has no model class for {spec.name}. It runs rerankers of the "
                "type bert, and Qwen3 embedding models that normalise the last token's state. "
                "Serve this one with another engine, and pass --trtllm-url"
            )
        if pooling.kind == RERANK and spec.dtype not in ("auto", _BERT_DTYPE):
            raise Unsupported(
                f"{release.name()} runs every BERT in {_BERT_DTYPE}, not in {spec.dtype}; set "
                f"dtype to {_BERT_DTYPE}"
            )

    def vectors(self, batch: PoolingBatch) -> list[Vector]:
        """Encode the texts in their order, in as few calls as the engine's limits allow."""
        vectors: list[Vector] = []
        with release.as_engine_errors("encode"):
            for texts in self._calls(batch):
                vectors += self._encode(replace(batch, texts=texts))
        return vectors

    def _calls(self, batch: PoolingBatch) -> Iterator[list[str]]:
        """Yield the texts in groups that fit one forward pass, as `encode` refuses any more."""
        texts: list[str] = []
        tokens = 0
        for text, length in zip(batch.texts, self.input_lengths(batch), strict=True):
            if len(texts) == self._max_batch_size or tokens + length > self._max_num_tokens:
                yield texts
                texts, tokens = [], 0
            texts.append(text)
            tokens += length
        yield texts

    def _encode(self, batch: PoolingBatch) -> Sequence[Vector]:
        """Run one forward pass, and return each text's embedding, or its score in a vector."""
        if batch.query is None:
            prefix = self.pooling.prefix(batch.prompt_name)
            outputs = self._llm.encode([prefix + text for text in batch.texts])
            return [output.logits.tolist() for output in outputs]
        # `encode` cannot tokenise a pair, and takes the token types of all inputs end to end.
        encodings = self.tokenized(batch)
        types = [kind for encoding in encodings for kind in encoding["token_type_ids"]]
        device = "cuda" if torch.cuda.is_available() else "cpu"
        outputs = self._llm.encode(
            [list(encoding["input_ids"]) for encoding in encodings],
            token_type_ids=torch.tensor(types, dtype=torch.int32, device=device),
        )
        return [[self.pooling.score(output.logits.item())] for output in outputs]

    def close(self) -> None:
        """Shut down the library's LLM."""
        self._llm.shutdown()
