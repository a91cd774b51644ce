"""Reading a user's texts for an embedding model or a reranker, from a prompts file or a log."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core import validation as check
from ..core.errors import ConfigError
from ..core.pooling import EMBEDDING, RERANK
from . import traffic
from .prompts import LARGE, SAMPLES, LogLine, read_records
from .sample import covering_sample
from .tables import check_characters
from .text import prefix_errors

# The keys that may have a row's text, or a list of texts. `input` and `documents` are the routes'.
_TEXT_KEYS = ("documents", "document", "input", "texts", "text", "prompt")
_ROUTES = {EMBEDDING: ("embeddings", "embedding", "embed"), RERANK: ("rerank",)}
# These keys say nothing about what the model computes.
_LABELS = {"id", "model", "user", "encoding_format", "top_n", "return_documents"}


@dataclass(frozen=True)
class PoolingInput:
    """One text from the `line` of a user's file, with its `query` or the name of its prefix."""

    text: str
    query: str | None
    prompt_name: str | None
    line: LogLine


@dataclass(frozen=True)
class PoolingInputs:
    """The texts of a file, and notices that say what of the file was left out."""

    inputs: Sequence[PoolingInput]
    notices: Sequence[str]


def read_inputs(path: Path, kind: str, samples: int | str | None) -> PoolingInputs:
    """Return the texts that a file has for a model of this kind.

    `samples` is how many to keep in a reproducible sample, or "all". With None, only a large file
    is sampled.
    """
    if samples != "all":
        check.whole("samples", samples, 2, optional=True)
    inputs: list[PoolingInput] = []
    unread: dict[str, None] = {}
    other_requests = 0
    for number, record in read_records(path)[0]:
        line = LogLine(path, number)
        with prefix_errors(f"{path.parent / str(line)}"):
            row = traffic.normalised(record) if isinstance(record, dict) else {"text": record}
            route, body = traffic.route_and_body(row)
            if route and "/v1/" in route and route.rpartition("/")[2] not in _ROUTES[kind]:
                other_requests += 1
                continue
            inputs += _row_inputs(body, kind, line)
            used_key = "query" if kind == RERANK else "prompt_name"
            unread |= dict.fromkeys(sorted(body.keys() - {*_TEXT_KEYS, *_LABELS, used_key}))
    notices = []
    if unread:
        notices.append(f"these keys of the prompts are not used here: {', '.join(unread)}")
    if other_requests:
        notices.append(f"{other_requests:,} entries of {path.name} are for other routes")
    count = SAMPLES if samples is None and len(inputs) > LARGE else samples
    if isinstance(count, int) and count < len(inputs):
        notices.append(
            f"the texts are a seeded sample of {count} of the file's {len(inputs)}, which covers "
            "their lengths; the setting samples takes another number, or all"
        )
        lengths = [len(entry.text) for entry in inputs]
        chosen = covering_sample(lengths, [{entry.prompt_name} for entry in inputs], count)
        inputs = [inputs[index] for index in chosen]
    return PoolingInputs(inputs, notices)


def _row_inputs(row: Mapping[str, Any], kind: str, line: LogLine) -> list[PoolingInput]:
    """Return one input for each text of a row. An error names keys, and never quotes a value."""
    keys = [key for key in _TEXT_KEYS if key in row]
    if len(keys) != 1:
        raise ConfigError(
            f"the keys are {list(row)!r:.200}; give the text, or a list of texts, under exactly "
            f"one of {', '.join(_TEXT_KEYS)}"
        )
    texts = row[keys[0]] if isinstance(row[keys[0]], list) else [row[keys[0]]]
    query = row.get("query") if kind == RERANK else None
    prompt_name = row.get("prompt_name") if kind == EMBEDDING else None
    if not all(isinstance(text, str) and text.strip() for text in texts):
        raise ConfigError(f"{keys[0]} has something else than text; give non-empty strings")
    if kind == RERANK and not isinstance(query, str):
        raise ConfigError('a reranker needs a query; write {"query": ..., "documents": [...]}')
    check_characters([texts, query])
    name = None if prompt_name is None else str(prompt_name)
    return [PoolingInput(text, query, name, line) for text in texts]
