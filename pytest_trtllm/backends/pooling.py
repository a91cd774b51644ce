"""The base class of the backends for embedding models and rerankers."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from ..core import validation as check
from ..core.errors import ConfigError, EngineError, Unsupported
from ..core.pooling import TRUNCATION, PooledOutput, Pooling, PoolingBatch, Vector, wrong_kind
from .base import Backend

# A tokenizer's output for one input: its `input_ids`, and for some models its `token_type_ids`.
Encoding = Mapping[str, Sequence[int]]


class PoolingBackend(Backend):
    """An engine that gives one vector for each text. A subclass implements `vectors`."""

    @property
    def pooling(self) -> Pooling:
        """Return how the model's files say that it pools."""
        assert self.deployment.pooling
        return self.deployment.pooling

    @abstractmethod
    def vectors(self, batch: PoolingBatch) -> Sequence[Vector]:
        """Run a valid batch on the engine, and return one vector for each text, in order."""

    def run(self, *arguments: Any, **keywords: Any) -> NoReturn:
        """Raise Unsupported, as the model generates no text."""
        raise wrong_kind(self.spec.name, self.pooling.kind, None)

    generate = chat = run

    def tokenized(self, batch: PoolingBatch) -> list[Encoding]:
        """Return what the model should read for each text, with its prefix or its query."""
        prefix = self.pooling.prefix(batch.prompt_name)
        options = {"truncation": bool(batch.max_tokens), "max_length": batch.max_tokens}
        query = () if batch.query is None else (batch.query,)
        return [
            self.tokenizer.raw(*query, prefix + text, verbose=False, **options)
            for text in batch.texts
        ]

    def input_lengths(self, batch: PoolingBatch) -> list[int]:
        """Return the number of tokens that the model should read for each text of the batch."""
        return [len(encoding["input_ids"]) for encoding in self.tokenized(batch)]

    def pool(self, batch: PoolingBatch) -> list[PooledOutput]:
        """Validate the batch, run it on the engine, and return one output for each text.

        Raise Unsupported or ConfigError, before anything runs, if the engine cannot honour it.
        """
        if batch.kind != self.pooling.kind:
            raise wrong_kind(self.spec.name, self.pooling.kind, batch.kind)
        if batch.prompt_name is not None:
            check.one_of("prompt_name", batch.prompt_name, self.pooling.prefixes)
        if batch.max_tokens and TRUNCATION not in self.info.features:
            raise Unsupported(f"the {self.info.device} cannot cut its inputs; leave max_tokens out")
        lengths = self.input_lengths(batch)
        limit = min(self.pooling.max_tokens, self.info.max_seq_len or self.pooling.max_tokens)
        if max(lengths) > limit:
            raise ConfigError(
                f"text {lengths.index(max(lengths))} makes an input of {max(lengths)} tokens, but "
                f"the limit is {limit}; shorten it, or pass max_tokens={limit} to have it cut"
            )
        vectors = self.vectors(batch)
        if len(vectors) != len(lengths):
            raise EngineError(f"{len(lengths)} texts got {len(vectors)} outputs")
        return list(map(PooledOutput, vectors, lengths))
