"""Summaries scored by ROUGE: the user's own, a bundled set, and CNN/DailyMail."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from ...core import validation as check
from ...core.errors import ConfigError
from ...core.generation import GenerationOutput, Request
from ...core.sampling import SamplingConfig
from ...core.validation import Checked, Count
from ...gates.paired import Budget, Metric
from ...store.datasets import checked_rows, shuffled
from .. import prompted
from ..task import DATA, Context, Rows
from . import rouge
from .scored import Item, ScoredTask

COLUMNS = ("article", "highlights")
# CNN/DailyMail's splits by their first article, as copies often pass one off as another.
_SPLITS = {
    "f001ec5c4704938247d27a44948eebb37ae98d01": "test",
    "a4942dd663020ca54575471657a0af38d82897d6": "validation",
}
_TEST_ARTICLES = 11490
# The first release had only these of the bundled articles, too few to see a gross loss.
FIRST_ARTICLES = 24


def _check_rows(name: str, rows: Any) -> None:
    for index, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise ConfigError(f"row {index} is {row!r:.40}; give an article and its highlights")
        for column in COLUMNS:
            check.text(f"{column} of row {index}", row.get(column))


@dataclass(eq=False, kw_only=True)
class Summarization(ScoredTask, Checked):
    """Each of `rows` has an `article` and its `highlights`. ROUGE-1 is judged.

    `template` holds "{article}". By default it is TensorRT-LLM's for a decoder-only model, and
    the one that an encoder-decoder model was trained with.
    """

    metrics = tuple(Metric(kind) for kind in rouge.KINDS)

    rows: Annotated[Rows, _check_rows] = field(default=(), kw_only=False)
    template: str | None = None
    max_prompt_tokens: Count = 924
    max_new_tokens: Count = 100
    budget: Budget = None
    name: str = "summarization"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.template and "{article}" not in self.template:
            raise ConfigError(f"the template {self.template!r} lacks {{article}}; put it in")
        self.sampling = SamplingConfig(max_new_tokens=self.max_new_tokens)

    @staticmethod
    def from_file(path: prompted.PathLike, **settings: Any) -> Summarization:
        name = f"summarization-{Path(path).stem}"
        return Summarization(checked_rows(Path(path), COLUMNS), **{"name": name, **settings})

    def with_earlier(self) -> Summarization:
        self.earlier = earlier = copy.copy(self)
        earlier.rows, earlier.outdated = self.rows[:FIRST_ARTICLES], True
        earlier.notices = [f"--trtllm-record moves it from {FIRST_ARTICLES} articles to all"]
        return self

    def prepare(self, context: Context) -> None:
        shape = context.deployment.shape
        usual = "summarize: {article}" if "t5" in shape.model_type else "{article}"
        template = self.template or (usual if shape.encoder_decoder else "{article} TL;DR:")
        self.items = [
            Item(str(row.get("id", index)), self._request(template, row), row["highlights"])
            for index, row in enumerate(self.rows)
        ]
        if not self.items:
            raise ConfigError(f"{self.name} has no articles; give at least one")

    def _request(self, template: str, row: Mapping[str, Any]) -> Request:
        prompt = template.replace("{article}", row["article"]).strip().replace(" n't", "n't")
        return Request(prompt, self.sampling, max_prompt_tokens=self.max_prompt_tokens)

    def score(self, item: Item, output: GenerationOutput) -> Sequence[float]:
        return rouge.rouge(item.target, output.text)


@dataclass(eq=False)
class CnnDailyMail(Summarization):
    samples: Count = 512
    # These are no settings.
    rows: Rows = field(default=(), init=False)
    name: str = field(default="cnn_dailymail", init=False)

    def prepare(self, context: Context) -> None:
        rows = context.datasets.rows(
            "cnn_dailymail", "test", ("id", *COLUMNS), hub="abisee/cnn_dailymail", config="3.0.0",
            also=["ccdv/cnn_dailymail"],
        )  # fmt: skip
        if len(rows) < self.samples:
            raise ConfigError(f"cnn_dailymail has {len(rows)} rows; lower samples ({self.samples})")
        split = _SPLITS.get(str(rows[0]["id"]), "unknown")
        self.source = f"{self.samples} of {len(rows)} articles of CNN/DailyMail's {split} split"
        if split != "test":
            self.caveat = f"{split} split, not the test split"
        elif len(rows) != _TEST_ARTICLES:
            self.caveat = "a part of the test split"
        self.rows = [rows[index] for index in shuffled(len(rows))[: self.samples]]
        super().prepare(context)


def articles(base: Path, file: str | None) -> tuple[list[dict[str, Any]], str]:
    """The rows of the setting `file`, or ours; and what that adds to a task's name."""
    if path := prompted.own_file(base, file):
        return checked_rows(path, COLUMNS), f"-{path.stem}"
    names = ("summaries.jsonl", "more-summaries.jsonl")
    return [row for name in names for row in checked_rows(DATA / name, COLUMNS)], ""


def from_config(
    base: Path,
    *,
    file: str | None = None,
    template: str | None = None,
    max_prompt_tokens: int = 924,
    max_new_tokens: int = 40,
    budget: Budget = None,
) -> Summarization:
    rows, own = articles(base, file)
    lengths = {"max_prompt_tokens": max_prompt_tokens, "max_new_tokens": max_new_tokens}
    name = f"summarization{own}"
    task = Summarization(rows, template=template, budget=budget, name=name, **lengths)
    return task
