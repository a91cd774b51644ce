"""GSM8K as TensorRT-LLM runs it, which is lm-evaluation-harness's task on shuffled splits."""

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
from ...store.datasets import Datasets, shuffled
from ..task import Context
from .scored import Item, ScoredTask

_SIZES = {"train": 7473, "test": 1319}
_STOP_WORDS = ("Question:", "</s>", "<|im_end|>")
_MARK = "#### "
# The harness's rules, quirks and all: an ellipsis after the answer counts as the last number.
_MARKED = re.compile(rf"{_MARK}(-?[0-9.,]+)")
_NUMBER = re.compile(r"-?[$0-9.,]{2,}|-?[0-9]+")


@dataclass(eq=False)
class Gsm8k(ScoredTask, Checked):
    """The output's last number is judged. The one that it marks as its answer is reported."""

    name = "gsm8k"
    metrics = (Metric("flexible-extract"), Metric("strict-match"))

    samples: Count = _SIZES["test"]
    shots: int = 5
    max_new_tokens: Count = 256
    budget: Budget = None

    def prepare(self, context: Context) -> None:
        tests = _split(context.datasets, "test", "samples", self.samples)
        train = _split(context.datasets, "train", "shots", self.shots) if self.shots else []
        sampling = SamplingConfig(max_new_tokens=self.max_new_tokens, stop_words=_STOP_WORDS)
        generator = random.Random(0)
        self.items = items = []
        for index, row in tests[: self.samples]:
            examples = [example for _, example in generator.sample(train, self.shots)]
            prompt = "".join(f"{_asked(e)} {e['answer']}\n\n" for e in examples) + _asked(row)
            request = Request(prompt, sampling, max_prompt_tokens=4096)
            items.append(Item(str(index), request, _plain(row["answer"].rpartition(_MARK)[2])))
        self.source = f"{self.samples} of {len(tests)} problems of GSM8K, {self.shots}-shot"
        if len(tests) != _SIZES["test"]:
            self.caveat = f"a test split of {len(tests)} problems, not {_SIZES['test']}"
        elif self.shots and len(train) != _SIZES["train"]:
            self.caveat = f"examples from {len(train)} training problems, not {_SIZES['train']}"

    def score(self, item: Item, output: GenerationOutput) -> Sequence[float]:
        found = (_NUMBER.findall(output.text)[-1:], _MARKED.findall(output.text)[:1])
        return [100 * any(_plain(number) == item.target for number in one) for one in found]


def _asked(row: Mapping[str, Any]) -> str:
    return f"Question: {row['question']}\nAnswer:"


def _plain(number: str) -> str:
    return number.strip().replace(",", "").replace("$", "").removesuffix(".")


def _split(
    datasets: Datasets, split: str, setting: str, least: int
) -> list[tuple[int, Mapping[str, Any]]]:
    columns = ("question", "answer")
    rows = list(datasets.rows("gsm8k", split, columns, hub="openai/gsm8k", config="main"))
    if len(rows) < least:
        raise ConfigError(f"GSM8K's {split} split has {len(rows)} rows; lower {setting} ({least})")
    for index, row in enumerate(rows):
        if not isinstance(row["answer"], str) or not _MARKED.search(row["answer"]):
            raise ConfigError(
                f"GSM8K's {split} split, row {index}: the answer {row['answer']!r:.40} has no "
                f"result; end it with a line such as '{_MARK}18'"
            )
    return [(index, rows[index]) for index in shuffled(len(rows))]
