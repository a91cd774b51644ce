"""Prompts of exact lengths in tokens, cut from one bundled text in a reproducible way."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import TypeVar

from ..core.generation import Request
from ..core.llm import LLM, Oracle
from ..core.sampling import SamplingConfig
from ..formats.text import read_json_lines
from ..store.references import Reference
from .task import DATA, common_length

# How many of the text's tokens a reference stores.
KEPT_TOKENS = 1024
# A prompt is a chain of spans of the text, each between these many tokens long.
_SHORTEST_SPAN, _LONGEST_SPAN = 8, 32
_Piece = TypeVar("_Piece", int, str)


@dataclass(frozen=True)
class Item:
    """The recipe for one request: a prompt of `length` tokens, and `steps` to generate after it.

    Items with one `seed` have the same text, except at the positions in `altered`.
    """

    seed: str
    length: int
    steps: int
    altered: range = range(0)

    @property
    def total(self) -> int:
        """The number of tokens in the prompt and its output together."""
        return self.length + self.steps


@dataclass(frozen=True)
class Filler:
    """The bundled text as one model's token ids, from which prompts are cut.

    `first` and `last` are the special tokens that the tokenizer puts around every text, such as a
    BOS. A reference stores these fields by their names.
    """

    tokens: Sequence[int]
    first: Sequence[int] = ()
    last: Sequence[int] = ()

    @classmethod
    def of(cls, model: Oracle | LLM) -> Filler:
        """Tokenise the bundled text for this model, and split off the special tokens around it."""
        return cls.encoded_by(model.encode)

    @classmethod
    def encoded_by(cls, encode: Callable[[str], Sequence[int]]) -> Filler:
        """Return the filler in the token ids that `encode` gives, special tokens included."""
        ids = encode(filler_text())
        # What an unrelated text begins and ends with too must be the tokenizer's own.
        unrelated_ids = encode("7")
        start = common_length(ids, unrelated_ids)
        end = len(ids) - common_length(ids[::-1], unrelated_ids[::-1])
        return cls(ids[start:end][:KEPT_TOKENS], ids[:start], ids[end:])

    @classmethod
    def stored(cls, reference: Reference) -> Filler:
        """Return the filler that a workload's reference stores."""
        return cls(**reference.facts["filler"])

    def request(self, item: Item) -> Request:
        """Return the item's greedy request, whose prompt has exactly `item.length` token ids."""
        tokens = list(islice(random_spans(self.tokens, item.seed), item.length))
        replacements = random_spans(self.tokens, f"{item.seed} {item.altered.start}")
        for position in item.altered:
            tokens[position] = next(token for token in replacements if token != tokens[position])
        body = tokens[len(self.first) : max(0, item.length - len(self.last))]
        sampling = SamplingConfig(max_new_tokens=item.steps, ignore_eos=True)
        return Request((*self.first, *body, *self.last), sampling)


def random_spans(pieces: Sequence[_Piece], seed: str) -> Iterator[_Piece]:
    """Yield a text's tokens or words without end, from random spans that the seed determines."""
    # Of all its methods, Python promises to keep only `random` the same.
    draw = random.Random(seed).random
    while True:
        length = _SHORTEST_SPAN + int(draw() * (_LONGEST_SPAN - _SHORTEST_SPAN))
        start = int(draw() * (len(pieces) - length))
        yield from pieces[start : start + length]


@cache
def filler_text() -> str:
    """Return the text that prompts are cut from: the bundled articles, joined by spaces."""
    return " ".join(row["article"] for _, row in read_json_lines(DATA / "summaries.jsonl"))
