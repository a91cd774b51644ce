"""MMLU as TensorRT-LLM asks it: five worked examples, then the model writes a letter."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ...core import validation as check
from ...core.errors import ConfigError
from ...core.generation import GenerationOutput, Request
from ...core.sampling import SamplingConfig
from ...core.validation import Checked, Count
from ...formats.mmlu import LETTERS, Question, question_of, read_questions
from ...formats.text import naming
from ...gates.paired import Budget, Metric
from ...store.datasets import Datasets
from ..task import Context
from .scored import Item, ScoredTask

_HUB = "cais/mmlu"
_SUBJECTS = 57


@dataclass(eq=False)
class Mmlu(ScoredTask, Checked):
    """Each subject gives an equal part of `samples`, rounded up, or all that it has."""

    name = "mmlu"
    metrics = (Metric("accuracy", worst=100 / len(LETTERS)),)

    samples: Count = 4096
    shots: int = 5
    subjects: Sequence[str] = ()
    budget: Budget = None

    def prepare(self, context: Context) -> None:
        tests = _split(context.datasets, "test")
        examples = _split(context.datasets, "dev") if self.shots else {}
        check.known_keys(self.subjects, tests, "subject")
        subjects = sorted(set(self.subjects or tests))
        each = math.ceil(self.samples / len(subjects))
        # One generator for all subjects, drawn from as `DataFrame.sample` does.
        generator = np.random.RandomState(0)
        self.items = items = []
        for subject in subjects:
            questions = tests[subject]
            opening = self._opening(subject, examples.get(subject, []))
            count = len(questions)
            for index in generator.permutation(count)[:each] if each < count else range(count):
                prompt = opening + _asked(questions[index])
                request = Request(prompt, SamplingConfig(max_new_tokens=2), max_prompt_tokens=4094)
                items.append(Item(f"{subject}/{index}", request, questions[index].letter))
        self.source = f"{len(items)} questions of MMLU, {self.shots}-shot"
        if len(subjects) != _SUBJECTS:
            self.caveat = f"{len(subjects)} of {_SUBJECTS} subjects"

    def _opening(self, subject: str, examples: Sequence[Question]) -> str:
        if len(examples) < self.shots:
            raise ConfigError(
                f"MMLU's dev split has {len(examples)} questions on {subject}; "
                f"add them, or lower shots ({self.shots})"
            )
        # The two spaces are MMLU's own, and stored scores were measured with them.
        topic = subject.replace("_", " ")
        header = f"The following are multiple choice questions (with answers) about  {topic}.\n\n"
        return header + "".join(f"{_asked(q)} {q.letter}\n\n" for q in examples[: self.shots])

    def score(self, item: Item, output: GenerationOutput) -> Sequence[float]:
        return [100 * output.text.strip().startswith(item.target)]


def _asked(question: Question) -> str:
    choices = map("{}. {}".format, LETTERS, question.choices)
    return "\n".join((question.text, *choices, "Answer:"))


def _split(datasets: Datasets, split: str) -> Mapping[str, Sequence[Question]]:
    """The questions by subject, from the original CSV files or the hub's layout."""
    folder = datasets.folder("mmlu", _HUB)
    suffix = f"_{split}.csv"
    if folder and (files := sorted(folder.glob(f"{split}/[!.]*{suffix}"))):
        return {path.name.removesuffix(suffix): read_questions(path) for path in files}
    columns = ("subject", "question", "choices", "answer")
    found = defaultdict(list)
    for index, row in enumerate(datasets.rows("mmlu", split, columns, hub=_HUB, config="all")):
        with naming(f"MMLU's {split} split, row {index}"):
            found[str(row["subject"])].append(question_of(row))
    return found
