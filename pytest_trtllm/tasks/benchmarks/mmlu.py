"""The `mmlu` suite, as TensorRT-LLM asks it: worked examples, then the model writes a letter."""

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
from ...formats.text import prefix_errors
from ...gates.paired import Budget, Metric
from ...store.datasets import Datasets
from ..task import Context
from .scored import Item, ScoredTask

_HUB = "cais/mmlu"
_ALL_SUBJECTS = 57
_MAX_PROMPT_TOKENS, _MAX_NEW_TOKENS = 4094, 2


@dataclass(eq=False)
class Mmlu(ScoredTask, Checked):
    """The task of answering MMLU's multiple-choice questions, after `shots` worked examples.

    Each of `subjects`, by default all, gives an equal share of `samples`, rounded up. A subject
    with fewer questions gives all that it has.
    """

    name = "mmlu"
    metrics = (Metric("accuracy", worst=100 / len(LETTERS)),)

    samples: Count = 4096
    shots: int = 5
    subjects: Sequence[str] = ()
    budget: Budget = None

    def prepare(self, context: Context) -> None:
        """Draw each subject's questions as TensorRT-LLM does, and build their few-shot prompts."""
        tests = _load_split(context.datasets, "test")
        examples = _load_split(context.datasets, "dev") if self.shots else {}
        check.known_keys(self.subjects, tests, "subject")
        subjects = sorted(set(self.subjects or tests))
        per_subject = math.ceil(self.samples / len(subjects))
        sampling = SamplingConfig(max_new_tokens=_MAX_NEW_TOKENS)
        # One generator serves all subjects, and is drawn from as `DataFrame.sample` does.
        generator = np.random.RandomState(0)
        items = []
        for subject in subjects:
            questions = tests[subject]
            opening = self._few_shot_opening(subject, examples.get(subject, []))
            drawn = list(range(len(questions)))
            if per_subject < len(questions):
                drawn = generator.permutation(len(questions))[:per_subject].tolist()
            for index in drawn:
                prompt = opening + _question_text(questions[index])
                request = Request(prompt, sampling, max_prompt_tokens=_MAX_PROMPT_TOKENS)
                items.append(Item(f"{subject}/{index}", request, questions[index].letter))
        self.items = items
        self.source = f"{len(items)} questions of MMLU, {self.shots}-shot"
        if len(subjects) != _ALL_SUBJECTS:
            self.caveat = f"{len(subjects)} of {_ALL_SUBJECTS} subjects"

    def _few_shot_opening(self, subject: str, examples: Sequence[Question]) -> str:
        """Return the start of each prompt on a subject: a header, and `shots` answered examples."""
        if len(examples) < self.shots:
            raise ConfigError(
                f"MMLU's dev split has {len(examples)} questions on {subject}; "
                f"add them, or lower shots ({self.shots})"
            )
        topic = subject.replace("_", " ")
        # The two spaces are MMLU's own, and stored scores were measured with them.
        header = f"The following are multiple choice questions (with answers) about  {topic}.\n\n"
        return header + "".join(
            f"{_question_text(example)} {example.letter}\n\n" for example in examples[: self.shots]
        )

    def score(self, item: Item, output: GenerationOutput) -> Sequence[float]:
        """Return [100] if the output starts with the right choice's letter, and else [0]."""
        return [100 if output.text.strip().startswith(item.target) else 0]


def _question_text(question: Question) -> str:
    """Return a question as a prompt shows it: its text, its lettered choices, and "Answer:"."""
    choices = map("{}. {}".format, LETTERS, question.choices)
    return "\n".join((question.text, *choices, "Answer:"))


def _load_split(datasets: Datasets, split: str) -> Mapping[str, Sequence[Question]]:
    """Return a split's questions by subject, from MMLU's original CSV files or the hub's rows."""
    folder = datasets.folder("mmlu", _HUB)
    suffix = f"_{split}.csv"
    if folder and (files := sorted(folder.glob(f"{split}/[!.]*{suffix}"))):
        return {path.name.removesuffix(suffix): read_questions(path) for path in files}
    columns = ("subject", "question", "choices", "answer")
    questions = defaultdict(list)
    for index, row in enumerate(datasets.rows("mmlu", split, columns, hub=_HUB, config="all")):
        with prefix_errors(f"MMLU's {split} split, row {index}"):
            questions[str(row["subject"])].append(question_of(row))
    return questions
