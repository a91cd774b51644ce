"""The `openai` backend for embedding models and rerankers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ...core.deployment import Deployment
from ...core.errors import EngineError
from ...core.pooling import TRUNCATION, PoolingBatch, Vector
from ..pooling import PoolingBackend
from .backend import OpenAIBackend
from .llama_cpp import LlamaCpp
from .vllm import VLLM

# llama.cpp normalises every embedding, unless a request's `embd_normalize` has this value.
_LLAMA_CPP_UNNORMALISED = -1


class PoolingServer(PoolingBackend, OpenAIBackend):
    """A model behind a server's /v1/embeddings or /v1/rerank. Only vLLM can cut its inputs."""

    def __init__(self, deployment: Deployment) -> None:
        super().__init__(deployment)
        features = [TRUNCATION] if isinstance(self._dialect, VLLM) else []
        self.info = replace(self.info, features=features, notes=())

    def vectors(self, batch: PoolingBatch) -> list[Vector]:
        """Send the texts as text, in as few requests as the concurrency limit allows."""
        size = self.info.max_batch_size or len(batch.texts)
        send = self._embeddings if batch.query is None else self._scores
        vectors: list[Vector] = []
        with self._explaining_errors():
            for start in range(0, len(batch.texts), size):
                part = replace(batch, texts=batch.texts[start : start + size])
                vectors += [list(map(float, vector)) for vector in send(part)]
        return vectors

    def _post(self, route: str, **fields: Any) -> Any:
        """POST the model's name and the fields that are not None, and return the reply."""
        body = {name: value for name, value in fields.items() if value is not None}
        [reply] = self._client.post(route, {"model": self._dialect.card["id"], **body})
        return reply

    def _embeddings(self, batch: PoolingBatch) -> Sequence[Vector]:
        """Return the server's embeddings. The route knows no prompts, so we add the prefix."""
        prefix = self.pooling.prefix(batch.prompt_name)
        must_not_normalise = isinstance(self._dialect, LlamaCpp) and not self.pooling.normalised
        reply = self._post(
            "/v1/embeddings",
            input=[prefix + text for text in batch.texts],
            encoding_format="float",
            truncate_prompt_tokens=batch.max_tokens,
            embd_normalize=_LLAMA_CPP_UNNORMALISED if must_not_normalise else None,
        )
        return [entry["embedding"] for entry in _in_order(reply["data"], batch)]

    def _scores(self, batch: PoolingBatch) -> Sequence[Vector]:
        """Return the server's score for each document, as a vector of one value."""
        reply = self._post(
            "/v1/rerank",
            query=batch.query,
            documents=batch.texts,
            top_n=len(batch.texts),
            truncate_prompt_tokens=batch.max_tokens,
        )
        scores = [entry["relevance_score"] for entry in _in_order(reply["results"], batch)]
        if isinstance(self._dialect, LlamaCpp):
            # It gives the logit, whatever activation the model has.
            scores = list(map(self.pooling.score, scores))
        return [[score] for score in scores]


def _in_order(entries: Sequence[Mapping[str, Any]], batch: PoolingBatch) -> list[Mapping[str, Any]]:
    """Return a reply's entries by their `index`. Raise EngineError unless each text has one."""
    ordered = sorted(entries, key=lambda entry: entry["index"])
    indices = [entry["index"] for entry in ordered]
    if indices != list(range(len(batch.texts))):
        raise EngineError(f"{len(batch.texts)} texts got outputs with the indices {indices}")
    return ordered
