"""Workloads: plans whose prompts are cut from one bundled text, to exact lengths in tokens.

A reference stores that text's tokens once, and no prompt.
"""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import Any

from ...core.frozen import thaw
from ...core.generation import Request
from ...core.llm import LLM, EngineInfo, Oracle
from ...core.sampling import SamplingConfig
from ...core.verdict import Finding
from ...formats.text import read_json_lines
from ...gates.distance import LEVELS
from ...gates.rules import note
from ...store.references import Reference
from ..drift import oracle_paths
from ..drift.driver import DriftTask, Stage
from ..task import DATA, JudgeInputs, Measurements, Recording, common_length
from . import length_boundaries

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


@cache
def _text() -> str:
    return " ".join(row["article"] for _, row in read_json_lines(DATA / "summaries.jsonl"))


class Workload(DriftTask):
    """A subclass sets `items` in `prepare`."""

    items: Sequence[Item] = ()
    levels: Sequence[str] = LEVELS

    def identity(self) -> Mapping[str, Any]:
        """The text, and which of its tokens go where."""
        places = Filler(range(_KEPT_TOKENS))
        return {
            "prompts": [_text(), *(places.request(item).prompt for item in self.items)],
            "sampling": [item.steps for item in self.items],
        }

    def record(self, oracle: Oracle) -> Recording:
        text = Filler.of(oracle)
        requests = oracle_paths.within_features(oracle.info, map(text.request, self.items))
        recording = oracle_paths.record(oracle, requests, self.levels)
        return Recording(recording.rows, {**recording.facts, "filler": thaw(text)})

    def planned(self, reference: Reference) -> list[Request]:
        return list(map(Filler.stored(reference).request, self.items))

    def labels(self, stage: Stage, index: int) -> tuple[str, str]:
        return f"request {index} ({self.items[index].length + stage.given} tokens)", ""

    def fits(self, info: EngineInfo, index: int) -> bool:
        return length_boundaries.fits(info, self.items[index].total)

    def obstacle(self, info: EngineInfo, inputs: JudgeInputs) -> str | None:
        if not {"token_ids", "prefix"} <= set(info.features):
            return "the engine does not take and give token ids; use the similarity suite"
        return super().obstacle(info, inputs)

    def judge(self, measured: Measurements, inputs: JudgeInputs) -> list[Finding]:
        unfit = sum(not length_boundaries.fits(measured.info, item.total) for item in self.items)
        line = f"{unfit} of {len(self.items)} requests are too long for the engine, and not sent"
        return [*super().judge(measured, inputs), note(line if unfit else "")]
