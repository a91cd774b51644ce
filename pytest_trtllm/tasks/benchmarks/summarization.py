"""The `summarization` and `cnn_dailymail` suites, which score summaries of articles by ROUGE."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from ...core import validation as check
from ...core.deployment import ModelShape
from ...core.errors import ConfigError
from ...core.generation import GenerationOutput, Request
from ...core.sampling import SamplingConfig
from ...core.validation import Checked, Count
from ...gates.paired import Budget, Metric
from ...store.datasets import checked_rows, shuffled_indices
from .. import prompted
from ..task import DATA, Context, Rows
from . import rouge
from .scored import Item, ScoredTask

COLUMNS = ("article", "highlights")
# CNN/DailyMail's splits by the id of their first article, as copies often pass one off as another.
_SPLITS = {
    "f001ec5c4704938247d27a44948eebb37ae98d01": "test",
    "a4942dd663020ca54575471657a0af38d82897d6": "validation",
}
_TEST_ARTICLES = 11490
_BUNDLED_FILES = ("summaries.jsonl", "more-summaries.jsonl")


def _check_rows(name: str, rows: Any) -> None:
    """Raise ConfigError unless each row is a mapping with `article` and `highlights` texts."""
    for index, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise ConfigError(f"row {index} is {row!r:.40}; give an article and its highlights")
        for column in COLUMNS:
            check.text(f"{column} of row {index}", row.get(column))


@dataclass(eq=False, kw_only=True)
class Summarization(ScoredTask, Checked):
    """The task of summarising articles. ROUGE-1 is judged, and three other kinds are reported.

    Each of `rows` has an `article`, and its `highlights` as the summary to compare with.
    `template` is the prompt, with "{article}" in it. By default it is TensorRT-LLM's for a
    decoder-only model, and the one that an encoder-decoder model was trained with.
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
        """Return the task for a table file with the columns `article` and `highlights`.

        `settings` are the constructor's keywords. By default the task is named after the file.
        """
        name = f"summarization-{Path(path).stem}"
        return Summarization(checked_rows(Path(path), COLUMNS), **{"name": name, **settings})

    def prepare(self, context: Context) -> None:
        """Build a request for each article, from the user's template or the model's usual one."""
        template = self.template or _usual_template(context.deployment.shape)
        self.items = [
            Item(str(row.get("id", index)), self._request(template, row), row["highlights"])
            for index, row in enumerate(self.rows)
        ]
        if not self.items:
            raise ConfigError(f"{self.name} has no articles; give at least one")

    def _request(self, template: str, row: Mapping[str, Any]) -> Request:
        """Return the request to summarise one row's article, tidied as TensorRT-LLM does."""
        prompt = template.replace("{article}", row["article"]).strip().replace(" n't", "n't")
        return Request(prompt, self.sampling, max_prompt_tokens=self.max_prompt_tokens)

    def score(self, item: Item, output: GenerationOutput) -> Sequence[float]:
        """Return the output's four kinds of ROUGE against the article's highlights, 0 to 100."""
        return rouge.rouge(item.target, output.text)


def _usual_template(shape: ModelShape) -> str:
    """Return the default prompt for summarising with this kind of model, with "{article}" in it."""
    if not shape.encoder_decoder:
        return "{article} TL;DR:"
    return "summarize: {article}" if "t5" in shape.model_type else "{article}"


@dataclass(eq=False)
class CnnDailyMail(Summarization):
    """The task of summarising `samples` articles of CNN/DailyMail, drawn as TensorRT-LLM does."""

    samples: Count = 512
    # The dataset decides these two, so users cannot set them.
    rows: Rows = field(default=(), init=False)
    name: str = field(default="cnn_dailymail", init=False)

    def prepare(self, context: Context) -> None:
        """Load the articles and build their requests. Note if they are not the full test split."""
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
        self.rows = [rows[index] for index in shuffled_indices(len(rows))[: self.samples]]
        super().prepare(context)


def articles(base: Path, file: str | None) -> tuple[list[dict[str, Any]], str]:
    """Return the articles in the user's `file`, or the bundled ones if None, and a name suffix.

    The suffix is for the task's name: "-" and the file's stem, or "" for the bundled articles.
    `file` is relative to `base`.
    """
    if path := prompted.optional_file_path(base, file):
        return checked_rows(path, COLUMNS), f"-{path.stem}"
    return [row for name in _BUNDLED_FILES for row in checked_rows(DATA / name, COLUMNS)], ""


def from_config(
    base: Path,
    *,
    file: str | None = None,
    template: str | None = None,
    max_prompt_tokens: int = 924,
    max_new_tokens: int = 40,
    budget: Budget = None,
) -> Summarization:
    """Return the `summarization` suite's task, on the articles in `file` or the bundled ones."""
    rows, suffix = articles(base, file)
    return Summarization(
        rows,
        template=template,
        max_prompt_tokens=max_prompt_tokens,
        max_new_tokens=max_new_tokens,
        budget=budget,
        name=f"summarization{suffix}",
    )
