"""The faults that can be planted in the embedded engine for an embedding model or a reranker."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ....core import validation as check
from ....core.errors import Unsupported
from ....core.pooling import EMBEDDING, RERANK


def _wrap(owner: Any, method: str, change: Callable[[Any], Any]) -> None:
    """Pass each result of an object's method through `change`."""
    original = getattr(owner, method)
    setattr(owner, method, lambda *arguments: change(original(*arguments)))


def _require(condition: object, need: str) -> None:
    """Raise Unsupported if the model lacks what a fault is in, so that it would change nothing."""
    if not condition:
        raise Unsupported(f"this fault needs a model with {need}; plant another")


def _wrong_pooling(engine: Any) -> None:
    """Take the first token's hidden state, or the last one's where the first is right."""
    position = -1 if engine.pooling.mode == "cls" else 0
    engine.encoder.pooled = lambda states, length: states[:length][position]


def _no_normalisation(engine: Any) -> None:
    """Leave the embeddings at the length that pooling gave them."""
    _require(engine.pooling.normalised, "normalised embeddings")
    engine.encoder.pooling = replace(engine.pooling, normalised=False)


def _no_prefix(engine: Any) -> None:
    """Ignore the prefixes of the model's prompts."""
    _require(any(engine.pooling.prefixes.values()), "a prompt")
    blank_prefixes = dict.fromkeys(engine.pooling.prefixes, "")
    pooling = replace(engine.pooling, prefixes=blank_prefixes)
    engine.deployment = replace(engine.deployment, pooling=pooling)


def _pooled_padding(engine: Any) -> None:
    """Pool over the whole padded row."""
    _require(engine.pooling.mode != "cls", "pooling beyond its first token")
    pooled = engine.encoder.pooled
    engine.encoder.pooled = lambda states, _: pooled(states, len(states))


def _attended_padding(engine: Any) -> None:
    """Let every token attend to the padding."""
    _wrap(engine.encoder, "padded", lambda inputs: inputs | {"attention_mask": None})


def _no_token_types(engine: Any) -> None:
    """Give the document the query's token type."""
    _require("token_type_ids" in engine.tokenizer.raw.model_input_names, "token types")
    _wrap(engine.encoder, "padded", lambda inputs: inputs | {"token_type_ids": None})


def _wrong_activation(engine: Any) -> None:
    """Apply a sigmoid to scores that should be logits, or leave out the one that is due."""
    engine.encoder.pooling = replace(engine.pooling, sigmoid=not engine.pooling.sigmoid)


def _cut_left(engine: Any) -> None:
    """Cut a long input at its start."""
    engine.tokenizer.raw.truncation_side = "left"


def _reordered(engine: Any) -> None:
    """Return a batch's vectors in reverse order."""
    _wrap(engine.encoder, "run", lambda vectors: vectors[::-1])


def _scaled_matrix(engine: Any) -> None:
    """Scale one matrix in the middle of the model by 1.25, as a wrong quantisation scale would."""
    matrices = [weight for weight in engine.encoder.model.parameters() if weight.ndim == 2]
    matrices[len(matrices) // 2].mul_(1.25)


_SHARED = {
    "attended-padding": _attended_padding,
    "cut-left": _cut_left,
    "reordered": _reordered,
    "scaled-matrix": _scaled_matrix,
}
# The faults for each kind of model, by the name that the option `fault` takes.
FAULTS = {
    EMBEDDING: {
        "wrong-pooling": _wrong_pooling,
        "no-normalisation": _no_normalisation,
        "no-prefix": _no_prefix,
        "pooled-padding": _pooled_padding,
        **_SHARED,
    },
    RERANK: {"no-token-types": _no_token_types, "wrong-activation": _wrong_activation, **_SHARED},
}


def plant(name: str, engine: Any) -> None:
    """Damage an `EmbeddedPooling` engine, for good, with the fault of this name."""
    faults = FAULTS[engine.pooling.kind]
    check.one_of("fault", name, faults)
    faults[name](engine)
