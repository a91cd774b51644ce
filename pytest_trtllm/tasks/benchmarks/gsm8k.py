"""GSM8K as TensorRT-LLM runs it, which is lm-evaluation-harness's task on shuffled splits."""

from __future__ import annotations

import random
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ...core import validation as check
from ...core.errors import ConfigError
from ...core.generation import GenerationOutput, Request
from ...core.sampling import SamplingConfig
from ...gates.paired import Budget, Metric
from ...store.datasets import Datasets, shuffled
from ..scored import Item, ScoredTask
from ..task import Context

_SIZES = {"train": 7473, "test": 1319}
_STOP_WORDS = ("Question:", "</s>", "<|im_end|>")
_MARK = "#### "
# The harness's rules, quirks and all: an ellipsis after the answer counts as the last number.
_MARKED = re.compile(rf"{_MARK}(-?[0-9.,]+)")
_NUMBER = re.compile(r"-?[$0-9.,]{2,}|-?[0-9]+")


class Gsm8k(ScoredTask):
    """The output's last number is judged. The one that it marks as its answer is reported."""

    metrics = (Metric("flexible-extract"), Metric("strict-match"))

    def __init__(
        self,
        samples: int = _SIZES["test"],
        shots: int = 5,
        max_new_tokens: int = 256,
        budget: Budget = None,
    ) -> None:
        super().__init__("gsm8k", budget)
        check.whole("samples", samples, 1)
        check.whole("shots", shots)
        self.samples = samples
        self.shots = shots
        self.sampling = SamplingConfig(max_new_tokens=max_new_tokens, stop_words=_STOP_WORDS)

    def prepare(self, context: Context) -> None:
        tests = _split(context.datasets, "test", "samples", self.samples)
        train = _split(context.datasets, "train", "shots", self.shots) if self.shots else []
        generator = random.Random(0)
        self.items = items = []
        for index, row in tests[: self.samples]:
            examples = [example for _, example in generator.sample(train, self.shots)]
            prompt = "".join(f"{_asked(e)} {e['answer']}\n\n" for e in examples) + _asked(row)
            request = Request(prompt, self.sampling, max_prompt_tokens=4096)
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
