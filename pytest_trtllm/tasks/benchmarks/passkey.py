"""The `passkey` suite: finding five digits in long filler. The prompt is InfiniteBench's (MIT)."""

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
_KEY_DIGITS = 5
_KEYS_PER_DEPTH = 5
# These are upper estimates, as no tokenizer is at hand before the engine loads.
_TOKENS_PER_LINE, _TOKENS_BESIDE_FILLER = 27, 90
# The longest sequence that the default number of lines fills, in tokens.
_MAX_DEFAULT_LENGTH = 8192


@dataclass(eq=False)
class Passkey(ScoredTask, Checked):
    """The task of repeating a five-digit key that is hidden among `lines` lines of filler.

    By default the filler fills the model's context, up to 8,192 tokens. The samples' keys are
    spread evenly from its first line to its last. If `step` is set, they lie as in TensorRT-LLM's
    test: five samples have theirs at the start, five have it `step` lines further on, and so on.
    """

    name = "passkey"
    metrics = (Metric("accuracy"),)
    step = 0

    samples: Annotated[int, at_least(2)] = 40
    lines: int | None = None
    max_new_tokens: Count = 50
    budget: Budget = None

    def prepare(self, context: Context) -> None:
        """Generate the prompts, each with a random key at its own depth in the filler."""
        lines = self.lines
        if lines is None:
            lines = self._lines_that_fit(context.deployment.shape.max_positions)
        generator = random.Random(0)
        sampling = SamplingConfig(max_new_tokens=self.max_new_tokens)
        items = []
        for index in range(self.samples):
            if self.step:
                depth = min(index // _KEYS_PER_DEPTH * self.step, lines)
            else:
                depth = index * lines // (self.samples - 1)
            key = "".join(str(generator.randint(0, 9)) for _ in range(_KEY_DIGITS))
            needle = f"The pass key is {key}. Remember it. {key} is the pass key.\n"
            prompt = _OPENING + _FILLER * depth + needle + _FILLER * (lines - depth) + _QUESTION
            items.append(Item(f"{index}@line{depth}", Request(prompt, sampling), key))
        self.items = items
        self.source = f"{self.samples} keys, each among {lines} lines of filler"

    def _lines_that_fit(self, max_positions: int | None) -> int:
        """Return how many filler lines fit in the model's context, or in 8,192 tokens if fewer."""
        length = min(max_positions or _MAX_DEFAULT_LENGTH, _MAX_DEFAULT_LENGTH)
        return max(length - _TOKENS_BESIDE_FILLER - self.max_new_tokens, 0) // _TOKENS_PER_LINE

    def score(self, item: Item, output: GenerationOutput) -> Sequence[float]:
        """Return [100] if the first number in the output is the key, and else [0]."""
        number = re.search("[0-9]+", output.text)
        return [100 if number and number[0] == item.target else 0]
