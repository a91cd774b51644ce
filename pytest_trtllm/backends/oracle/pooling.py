"""The oracle for embedding models and rerankers: float32 vectors, noise floors and probes."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ...core.deployment import Deployment
from ...core.pooling import EMBEDDING, TRUNCATION, PoolingBatch, Vector
from ...core.precision import Precision
from ..pooling import Encoding, PoolingBackend
from ..transformers import loading
from ..transformers.encoder import Encoder, load_encoder
from .jobs import Jobs
from .model import eager_attention
from .self_check import settings

_MODE_NAMES = {"mean": "mean", "cls": "CLS", "lasttoken": "last-token", "max": "max"}
# Eager attention keeps a score for each pair of tokens, so long texts go in small batches.
_PADDED_BATCH_SIZE = 2
# The relative distance that two float32 computations of one vector stay well within.
_FLOAT32_TOLERANCE = 1e-3
_SAMPLE_TEXTS = ("The ferry leaves at seven, and the crossing takes an hour.", "At seven.")


class PoolingOracleBackend(PoolingBackend):
    """The backend that the references of `embedding` and `rerank` are recorded from.

    The whole model is on one device. That is the CPU if its weights might not fit in `memory` GiB.
    """

    def __init__(self, deployment: Deployment, memory: float | None = None) -> None:
        super().__init__(deployment)
        files = Path(deployment.weights_dir).glob("*.safetensors")
        # Weights that are stored in half precision take twice as much in float32.
        gib = 2 * sum(path.stat().st_size for path in files) / 2**30
        self.device = "cpu" if memory and gib > memory else loading.pick_device(deployment)
        self.jobs = Jobs()
        self._models: dict[str, Any] = {}
        torch.set_float32_matmul_precision("highest")
        self.info = loading.engine_info(
            deployment, self.device, precision=Precision("float32"), features=[TRUNCATION]
        )

    def _model(self, dtype: str) -> Any:
        """Return the model in `dtype`, which is loaded in place of the one in any other dtype."""
        if dtype not in self._models:
            self._models.clear()
            self._models[dtype] = load_encoder(self.deployment, dtype, self.device)
        return self._models[dtype]

    def _sample(self) -> PoolingBatch:
        """Return a small ragged batch for this kind of model."""
        return PoolingBatch(_SAMPLE_TEXTS, None if self.pooling.kind == EMBEDDING else "When?")

    def check_itself(self) -> str | None:
        """Return why this installation cannot be trusted as the model's oracle, or None if it can.

        It checks the loaded settings, and that padding and eager attention change nothing.
        """
        folder = self.deployment.source_dir
        config = loading.load_config(folder, self.spec.trust_remote_code)
        if misread := settings.misread_setting(folder, config):
            return misread
        for alone, padded in zip(*self.pool_variants(self._sample(), "float32"), strict=True):
            if not math.dist(alone, padded) <= _FLOAT32_TOLERANCE * max(math.hypot(*alone), 1):
                return "it gives a text another output in a padded batch than alone"
        return None

    def runs_in(self, dtype: str) -> bool:
        """Return whether the model gives finite outputs in `dtype`."""
        vectors, _ = self.pool_variants(self._sample(), dtype)
        return all(math.isfinite(sum(vector)) for vector in vectors)

    def vectors(self, batch: PoolingBatch) -> list[Vector]:
        """Return each text's float32 vector, from a pass of its own."""
        return _in_batches(Encoder(self._model("float32"), self.pooling), self.tokenized(batch), 1)

    def pool_variants(self, batch: PoolingBatch, dtype: str) -> list[list[Vector]]:
        """Return the batch's vectors in `dtype`: each alone, and padded under eager attention."""
        encoder, encodings = Encoder(self._model(dtype), self.pooling), self.tokenized(batch)
        alone = _in_batches(encoder, encodings, 1)
        with eager_attention(encoder.model):
            return [alone, _in_batches(encoder, encodings, _PADDED_BATCH_SIZE)]

    def pool_probes(self, batch: PoolingBatch) -> dict[str, list[Vector]]:
        """Return the batch's float32 vectors under each known fault that applies, by its name."""
        model, encodings = self._model("float32"), self.tokenized(batch)
        vectors = {
            name: _in_batches(Encoder(model, replace(self.pooling, **fields)), encodings, 1)
            for name, fields in self._wrong_heads()
        }
        for name, misread in self._misreadings(batch):
            vectors[name] = _in_batches(Encoder(model, self.pooling), misread, 1)
        return vectors

    def _wrong_heads(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield the name of each known fault after the last layer, and its fields of `Pooling`."""
        pooling = self.pooling
        if pooling.kind != EMBEDDING:
            name = "a missing sigmoid" if pooling.sigmoid else "a sigmoid that the model lacks"
            yield name, {"sigmoid": not pooling.sigmoid}
            return
        for mode, name in _MODE_NAMES.items():
            if mode != pooling.mode:
                right_name = _MODE_NAMES[pooling.mode]
                yield f"{name} pooling in place of {right_name} pooling", {"mode": mode}
        name = "a missing normalisation" if pooling.normalised else "an extra normalisation"
        yield name, {"normalised": not pooling.normalised}

    def _misreadings(self, batch: PoolingBatch) -> Iterator[tuple[str, Sequence[Encoding]]]:
        """Yield the name of each known fault before the first layer, and what the model reads."""
        tokenizer, prefix = self.tokenizer.raw, self.pooling.prefix(batch.prompt_name)
        query = () if batch.query is None else (batch.query,)
        inputs = [(*query, prefix + text) for text in batch.texts]
        limit = {"truncation": True, "max_length": batch.max_tokens or self.pooling.max_tokens}
        bare = [tokenizer(*parts, add_special_tokens=False, **limit) for parts in inputs]
        yield "missing special tokens", bare
        if prefix:
            yield "a missing prefix", [tokenizer(text, **limit) for text in batch.texts]
        if query:
            swapped = [tokenizer(*parts[::-1], **limit) for parts in inputs]
            yield "the query and the document swapped", swapped
            untyped = [tokenizer(*parts, return_token_type_ids=False, **limit) for parts in inputs]
            yield "missing token types", untyped
        if batch.max_tokens:
            mirrored = copy.copy(tokenizer)
            mirrored.truncation_side = "left" if tokenizer.truncation_side == "right" else "right"
            yield "truncation at the wrong end", [mirrored(*parts, **limit) for parts in inputs]


def _in_batches(encoder: Encoder, encodings: Sequence[Encoding], size: int) -> list[Vector]:
    """Return the vector of each input, from forward passes over `size` inputs at a time."""
    return [
        vector
        for start in range(0, len(encodings), size)
        for vector in encoder.run(encodings[start : start + size])
    ]
