"""The `gsm8k` suite, run as TensorRT-LLM does: lm-evaluation-harness's task on shuffled splits."""

from __future__ import annotations

import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...core.errors import ConfigError
from ...core.generation import GenerationOutput, Request
from ...core.sampling import SamplingConfig
from ...core.validation import Checked, Count
from ...gates.paired import Budget, Metric
from ...store.datasets import Datasets, shuffled_indices
from ..task import Context
from .scored import Item, ScoredTask

_SPLIT_SIZES = {"train": 7473, "test": 1319}
_STOP_WORDS = ("Question:", "</s>", "<|im_end|>")
_MAX_PROMPT_TOKENS = 4096
_ANSWER_MARK = "#### "
# The harness's rules, quirks and all: an ellipsis after the answer counts as the last number.
_MARKED_NUMBER = re.compile(rf"{_ANSWER_MARK}(-?[0-9.,]+)")
_NUMBER = re.compile(r"-?[$0-9.,]{2,}|-?[0-9]+")


@dataclass(eq=False)
class Gsm8k(ScoredTask, Checked):
    """The task of solving GSM8K's arithmetic word problems, after `shots` worked examples.

    The output's last number is judged. The number that it marks with "####" is only reported.
    """

    name = "gsm8k"
    metrics = (Metric("flexible-extract"), Metric("strict-match"))

    samples: Count = _SPLIT_SIZES["test"]
    shots: int = 5
    max_new_tokens: Count = 256
    budget: Budget = None

    def prepare(self, context: Context) -> None:
        """Load the problems and build their few-shot prompts. Note if the data is not the usual."""
        tests = _load_split(context.datasets, "test", "samples", self.samples)
        train = _load_split(context.datasets, "train", "shots", self.shots) if self.shots else []
        sampling = SamplingConfig(max_new_tokens=self.max_new_tokens, stop_words=_STOP_WORDS)
        generator = random.Random(0)
        items = []
        for index, problem in tests[: self.samples]:
            examples = "".join(
                f"{_question_text(example)} {example['answer']}\n\n"
                for _, example in generator.sample(train, self.shots)
            )
            prompt = examples + _question_text(problem)
            request = Request(prompt, sampling, max_prompt_tokens=_MAX_PROMPT_TOKENS)
            _, _, result = problem["answer"].rpartition(_ANSWER_MARK)
            items.append(Item(str(index), request, _normalised(result)))
        self.items = items
        self.source = f"{self.samples} of {len(tests)} problems of GSM8K, {self.shots}-shot"
        usual_tests, usual_train = _SPLIT_SIZES["test"], _SPLIT_SIZES["train"]
        if len(tests) != usual_tests:
            self.caveat = f"a test split of {len(tests)} problems, not {usual_tests}"
        elif self.shots and len(train) != usual_train:
            self.caveat = f"examples from {len(train)} training problems, not {usual_train}"

    def score(self, item: Item, output: GenerationOutput) -> Sequence[float]:
        """Return 100 or 0 for the output's last number being right, and for its marked one."""
        numbers = _NUMBER.findall(output.text)
        marked = _MARKED_NUMBER.search(output.text)
        answers = (numbers[-1] if numbers else None, marked[1] if marked else None)
        return [100 if answer and _normalised(answer) == item.target else 0 for answer in answers]


def _question_text(problem: Mapping[str, Any]) -> str:
    """Return a problem as a prompt shows it: its question, and then "Answer:"."""
    return f"Question: {problem['question']}\nAnswer:"


def _normalised(number: str) -> str:
    """Return a number's text without spaces around it, commas, dollar signs or a final stop."""
    return number.strip().replace(",", "").replace("$", "").removesuffix(".")


def _load_split(
    datasets: Datasets, split: str, setting: str, needed: int
) -> list[tuple[int, Mapping[str, Any]]]:
    """Return all problems of a GSM8K split with their row numbers, in TensorRT-LLM's random order.

    Raise ConfigError if an answer has no marked result, or if there are fewer than `needed`, which
    is the value of the user's `setting`.
    """
    columns = ("question", "answer")
    rows = list(datasets.rows("gsm8k", split, columns, hub="openai/gsm8k", config="main"))
    if len(rows) < needed:
        raise ConfigError(f"GSM8K's {split} split has {len(rows)} rows; lower {setting} ({needed})")
    for index, row in enumerate(rows):
        if not isinstance(row["answer"], str) or not _MARKED_NUMBER.search(row["answer"]):
            raise ConfigError(
                f"GSM8K's {split} split, row {index}: the answer {row['answer']!r:.40} has no "
                f"result; end it with a line such as '{_ANSWER_MARK}18'"
            )
    return [(index, rows[index]) for index in shuffled_indices(len(rows))]
