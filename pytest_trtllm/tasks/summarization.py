"""Summaries scored by ROUGE: the user's own, a bundled set, and CNN/DailyMail."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..core import validation as check
from ..core.errors import ConfigError
from ..core.generation import GenerationOutput, Request
from ..core.sampling import SamplingConfig
from ..gates.paired import Budget, Metric
from ..store.datasets import checked_rows, shuffled
from . import prompted, rouge
from .scored import Item, ScoredTask
from .task import DATA, Context

COLUMNS = ("article", "highlights")
# CNN/DailyMail's splits by their first article, as copies often pass one off as another.
_SPLITS = {
    "f001ec5c4704938247d27a44948eebb37ae98d01": "test",
    "a4942dd663020ca54575471657a0af38d82897d6": "validation",
}
_TEST_ARTICLES = 11490
# The first release had only these of the bundled articles, too few to see a gross loss.
FIRST_ARTICLES = 24


class Summarization(ScoredTask):
    """Each of `rows` has an `article` and its `highlights`. ROUGE-1 is judged.

    `template` holds "{article}". By default it is TensorRT-LLM's for a decoder-only model, and
    the one that an encoder-decoder model was trained with.
    """

    metrics = tuple(Metric(kind) for kind in rouge.KINDS)

    def __init__(
        self,
        rows: Sequence[Mapping[str, Any]] = (),
        *,
        template: str | None = None,
        max_prompt_tokens: int = 924,
        max_new_tokens: int = 100,
        budget: Budget = None,
        name: str = "summarization",
    ) -> None:
        super().__init__(name, budget)
        if template is not None and "{article}" not in str(template):
            raise ConfigError(f"the template {template!r} lacks {{article}}; put it in")
        check.whole("max_prompt_tokens", max_prompt_tokens, 1)
        for index, row in enumerate(rows):
            if not isinstance(row, Mapping):
                raise ConfigError(f"row {index} is {row!r:.40}; give an article and its highlights")
            for column in COLUMNS:
                check.text(f"{column} of row {index}", row.get(column))
        self.rows = rows
        self.template = template
        self.max_prompt_tokens = max_prompt_tokens
        self.sampling = SamplingConfig(max_new_tokens=max_new_tokens)

    @staticmethod
    def from_file(path: prompted.PathLike, **settings: Any) -> Summarization:
        name = f"summarization-{Path(path).stem}"
        return Summarization(checked_rows(Path(path), COLUMNS), **{"name": name, **settings})

    def with_earlier(self) -> Summarization:
        self.earlier = earlier = copy.copy(self)
        earlier.rows, earlier.outdated = self.rows[:FIRST_ARTICLES], True
        earlier.notices = [f"--trtllm-record moves it from {FIRST_ARTICLES} articles to all"]
        return self

    def load(self, context: Context) -> Sequence[Mapping[str, Any]]:
        return self.rows

    def prepare(self, context: Context) -> None:
        shape = context.deployment.shape
        usual = "summarize: {article}" if "t5" in shape.model_type else "{article}"
        template = self.template or (usual if shape.encoder_decoder else "{article} TL;DR:")
        self.items = [
            Item(str(row.get("id", index)), self._request(template, row), row["highlights"])
            for index, row in enumerate(self.load(context))
        ]
        if not self.items:
            raise ConfigError(f"{self.name} has no articles; give at least one")

    def _request(self, template: str, row: Mapping[str, Any]) -> Request:
        prompt = template.replace("{article}", row["article"]).strip().replace(" n't", "n't")
        return Request(prompt, self.sampling, max_prompt_tokens=self.max_prompt_tokens)

    def score(self, item: Item, output: GenerationOutput) -> Sequence[float]:
        return rouge.rouge(item.target, output.text)


class CnnDailyMail(Summarization):
    def __init__(
        self,
        samples: int = 512,
        template: str | None = None,
        max_prompt_tokens: int = 924,
        max_new_tokens: int = 100,
        budget: Budget = None,
    ) -> None:
        lengths: Any = {"max_prompt_tokens": max_prompt_tokens, "max_new_tokens": max_new_tokens}
        super().__init__(template=template, budget=budget, name="cnn_dailymail", **lengths)
        check.whole("samples", samples, 1)
        self.samples = samples

    def load(self, context: Context) -> Sequence[Mapping[str, Any]]:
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
        return [rows[index] for index in shuffled(len(rows))[: self.samples]]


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
    task = Summarization(
        rows, template=template, budget=budget, name=f"summarization{own}", **lengths
    )
    return task if own else task.with_earlier()
