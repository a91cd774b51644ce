"""The records for models that give one vector or score for a text: embedders and rerankers."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from . import validation as check
from .errors import ConfigError, Unsupported
from .frozen import FrozenMap

# The kinds of pooling model. Each is also the name of the suite that tests it.
EMBEDDING, RERANK = "embedding", "rerank"
# The kind of Whisper, which generates text from audio alone.
SPEECH = "speech"
# What messages call each kind of model. None is a model that generates text from text.
KIND_NAMES = {
    None: "a language model",
    SPEECH: "a speech model",
    EMBEDDING: "an embedding model",
    RERANK: "a reranker",
}
# The default suite for each kind of model, and the call by which a test uses it.
_USES = {
    None: ("drift", "llm.generate"),
    SPEECH: ("drift", 'llm.generate([Request(audio="clip.wav")])'),
    EMBEDDING: (EMBEDDING, "llm.embed"),
    RERANK: (RERANK, "llm.score"),
}
# The name in `EngineInfo.features` of an engine that can cut an input to `max_tokens`.
TRUNCATION = "truncation"
# An embedding, or a reranker's score as a vector of one value.
Vector = Sequence[float]


@dataclass(frozen=True, kw_only=True)
class Pooling:
    """How a model's files say that its last hidden states become an embedding or a score.

    Attributes:
        kind: EMBEDDING or RERANK.
        max_tokens: The longest input, with its prefix or query and its special tokens.
        mode: How an embedding is pooled: "mean", "cls", "lasttoken" or "max".
        normalised: Whether an embedding is scaled to unit length.
        prefixes: The text that goes before an input, by the name of its prompt, such as "query".
        default_prompt: The name of the prompt that applies if none is asked for.
        sigmoid: Whether a reranker's score is the sigmoid of its logit, or else the logit itself.
    """

    kind: str
    max_tokens: int
    mode: str = "cls"
    normalised: bool = False
    prefixes: Mapping[str, str] = field(default_factory=FrozenMap)
    default_prompt: str | None = None
    sigmoid: bool = False

    def prefix(self, prompt_name: str | None) -> str:
        """Return the prefix of the named prompt, or of the default one. It may be empty."""
        return self.prefixes.get(prompt_name or self.default_prompt or "", "")

    def score(self, logit: float) -> float:
        """Return the score that a reranker's logit stands for."""
        if not self.sigmoid:
            return logit
        # This form cannot overflow, and keeps the precision of scores near zero.
        return math.exp(min(logit, 0)) / (1 + math.exp(-abs(logit)))


@dataclass(frozen=True)
class PoolingBatch:
    """The texts of one call to an embedding model, or with a `query` to a reranker.

    Attributes:
        prompt_name: The name of the model's prompt whose prefix goes before each text.
        max_tokens: The length to which the engine is asked to cut each input, if any.
    """

    texts: Sequence[str]
    query: str | None = None
    prompt_name: str | None = None
    max_tokens: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.texts, list | tuple) or not self.texts:
            raise ConfigError(f"the texts are {self.texts!r:.60}; give a list of at least one text")
        for text in self.texts:
            check.text("each text", text)
        check.whole("max_tokens", self.max_tokens, 4, optional=True)

    @property
    def kind(self) -> str:
        """The kind of model that this batch is for."""
        return EMBEDDING if self.query is None else RERANK


@dataclass(frozen=True)
class PooledOutput:
    """An engine's vector for one text, and the number of tokens that the text should have had."""

    vector: Vector
    tokens: int


def wrong_kind(name: str, kind: str | None, needed: str | None) -> Unsupported:
    """Return the error for a suite or a call that needs another kind of model than `name` is."""
    suite, call = _USES[kind]
    return Unsupported(
        f"{name} is {KIND_NAMES[kind]}, and this needs {KIND_NAMES[needed]}. Test it with "
        f"--trtllm-suites {suite}, or call {call}"
    )


class PoolingOracle(Protocol):
    """An embedding model or a reranker in plain transformers, from which references come."""

    @property
    def dtypes(self) -> Sequence[str]:
        """Return the dtypes in which it is to measure a noise floor."""

    def input_lengths(self, batch: PoolingBatch) -> Sequence[int]:
        """Return the number of tokens that the model reads for each text of the batch."""

    def pool_variants(self, batch: PoolingBatch, dtype: str) -> Sequence[Sequence[Vector]]:
        """Return the batch's vectors in `dtype`, by several ways that differ only in rounding.

        The first way runs each text alone, without padding.
        """

    def pool_probes(self, batch: PoolingBatch) -> Mapping[str, Sequence[Vector]]:
        """Return the batch's float32 vectors under each known fault that applies, by its name."""
