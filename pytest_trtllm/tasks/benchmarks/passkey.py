"""Passkey retrieval: five digits hidden in filler. The prompt is InfiniteBench's (MIT)."""

from __future__ import annotations

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from ...core.generation import GenerationOutput, Request
from ...core.sampling import SamplingConfig
from ...core.validation import Checked, Count
from ...gates.paired import Budget, Metric
from ..task import Context, at_least
from .scored import Item, ScoredTask

_OPENING = (
    "There is an important info hidden inside a lot of irrelevant text. Find it and memorize it. "
    "I will quiz you about the important information.\n\n"
)
_FILLER = (
    "The grass is green. The sky is blue. The sun is yellow. Here we go. There and back again.\n"
)
_QUESTION = "\n\nWhat is the pass key?\n\nThe pass key is"
_KEYS_PER_DEPTH = 5
# Upper estimates in tokens, as no tokenizer is at hand before the engine loads.
_PER_LINE, _BESIDE_FILLER = 27, 90
_USUAL_LENGTH = 8192


@dataclass(eq=False)
class Passkey(ScoredTask, Checked):
    """Keys lie evenly from the first of `lines` of filler to the last.

    With `step` they lie as in TensorRT-LLM's test: five at the start, five `step` lines on...
    """

    name = "passkey"
    metrics = (Metric("accuracy"),)
    step = 0

    samples: Annotated[int, at_least(2)] = 40
    lines: int | None = None
    max_new_tokens: Count = 50
    budget: Budget = None

    def prepare(self, context: Context) -> None:
        length = min(context.deployment.shape.max_positions or _USUAL_LENGTH, _USUAL_LENGTH)
        fitting = max(length - _BESIDE_FILLER - self.max_new_tokens, 0) // _PER_LINE
        lines = fitting if self.lines is None else self.lines
        generator, sampling = random.Random(0), SamplingConfig(max_new_tokens=self.max_new_tokens)
        self.items = items = []
        for index in range(self.samples):
            depth = index * lines // (self.samples - 1)
            if self.step:
                depth = min(index // _KEYS_PER_DEPTH * self.step, lines)
            key = "".join(str(generator.randint(0, 9)) for _ in range(5))
            needle = f"The pass key is {key}. Remember it. {key} is the pass key.\n"
            prompt = _OPENING + _FILLER * depth + needle + _FILLER * (lines - depth) + _QUESTION
            items.append(Item(f"{index}@line{depth}", Request(prompt, sampling), key))
        self.source = f"{self.samples} keys, each among {lines} lines of filler"

    def score(self, item: Item, output: GenerationOutput) -> Sequence[float]:
        return [100 * (re.findall("[0-9]+", output.text)[:1] == [item.target])]
