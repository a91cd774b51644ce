"""Prompts of an exact length in any tokenizer, cut from one bundled text.

A reference stores that text's tokens once, and no prompt.
"""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import Any

from ...core.generation import Request
from ...core.llm import LLM, Oracle
from ...core.sampling import SamplingConfig
from ...formats.text import read_json_lines
from ...store.references import Reference
from ..task import DATA, common_length

_KEPT_TOKENS = 1024
_SHORTEST_SPAN, _LONGEST_SPAN = 8, 32


@dataclass(frozen=True)
class Item:
    """A prompt of `length` tokens, and `steps` to generate after it.

    Items with one `seed` are the same text, except at the positions in `altered`.
    """

    seed: str
    length: int
    steps: int
    altered: range = range(0)

    @property
    def total(self) -> int:
        return self.length + self.steps


@dataclass(frozen=True)
class Filler:
    """`first` and `last` are what the tokenizer puts around every text, such as a BOS."""

    tokens: Sequence[int]
    first: Sequence[int] = ()
    last: Sequence[int] = ()

    @classmethod
    def of(cls, oracle: Oracle | LLM) -> Filler:
        whole, other = oracle.encode(_text()), oracle.encode("7")
        first, last = common_length(whole, other), common_length(whole[::-1], other[::-1])
        end = len(whole) - last
        return cls(whole[first:end][:_KEPT_TOKENS], whole[:first], whole[end:])

    @classmethod
    def stored(cls, reference: Reference) -> Filler:
        return cls(**reference.facts["filler"])

    def request(self, item: Item) -> Request:
        tokens = list(islice(self._spans(item.seed), item.length))
        others = self._spans(f"{item.seed} {item.altered.start}")
        for at in item.altered:
            tokens[at] = next(token for token in others if token != tokens[at])
        body = tokens[len(self.first) : max(0, item.length - len(self.last))]
        sampling = SamplingConfig(max_new_tokens=item.steps, ignore_eos=True)
        return Request((*self.first, *body, *self.last), sampling)

    def _spans(self, seed: str) -> Iterator[int]:
        # Of all its methods, Python promises to keep only `random` the same.
        draw = random.Random(seed).random
        while True:
            length = _SHORTEST_SPAN + int(draw() * (_LONGEST_SPAN - _SHORTEST_SPAN))
            start = int(draw() * (len(self.tokens) - length))
            yield from self.tokens[start : start + length]


def identity_of(items: Sequence[Item]) -> Mapping[str, Any]:
    """The text, and which of its tokens go where."""
    places = Filler(range(_KEPT_TOKENS))
    return {
        "prompts": [_text(), *(places.request(item).prompt for item in items)],
        "sampling": [item.steps for item in items],
    }


@cache
def _text() -> str:
    return " ".join(row["article"] for _, row in read_json_lines(DATA / "summaries.jsonl"))
