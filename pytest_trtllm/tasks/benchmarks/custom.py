"""The `custom` suite: a user's own rows of prompts, and functions that score the outputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from ...core.errors import ConfigError
from ...core.frozen import digest, thaw
from ...core.generation import GenerationOutput, Request, checked_prompt
from ...core.sampling import SamplingConfig
from ...formats.tables import read_table
from ...formats.text import prefix_errors
from ...gates.paired import Budget, Metric
from .. import prompted
from ..task import Context
from . import scorers
from .corpus import CorpusTask
from .records import SamplesByIndex
from .scored import Engine, Item
from .scorers import CorpusScorer, Scorer, Scorers

_PROMPT_KEYS = ("prompt", "messages")
_SYSTEM_KEYS = ("system", "system_prompt")
_TEMPLATE_KEYS = ("tools", "chat_template_kwargs")
# A row may have any key for its scorer. Whoever wrote one of these probably meant it for the
# request, so a notice says that it is not sent.
_UNSENT_KEYS = (
    "context", "input", "response_format", "lora_request", "max_tokens", "max_new_tokens",
    "max_completion_tokens", "temperature", "top_p", "top_k", "stop", "seed", "tool_choice",
)  # fmt: skip
# What a broken engine typically writes.
_BROKEN_OUTPUTS = ("", "!!!!!!!!")


class Benchmark(CorpusTask):
    """A scored task made of the user's own rows and scoring functions.

    Each of `rows` has a `prompt` or chat `messages`, and whatever else `scorer` needs. A row's
    `system` text opens its chat.

    `scorer(text, row)` returns right or wrong, or a number from 0 to 1. The built-in "exact",
    "starts_with", "contains", "number" and "rouge1" compare the text with the row's `answer`.
    `corpus_scorer(texts, rows)` returns one such number for all outputs. Each may also be a list of
    scorers, or a mapping from the metrics' names to them.
    """

    def __init__(
        self,
        rows: Sequence[Mapping[str, Any]],
        scorer: Scorers = None,
        *,
        corpus_scorer: Scorers = None,
        max_new_tokens: int = 64,
        stop_words: Sequence[str] = (),
        budget: Budget = None,
        name: str = "custom",
    ) -> None:
        super().__init__(name, budget)
        if not isinstance(rows, list | tuple) or not rows:
            raise ConfigError(f"rows is {rows!r:.60}; give a list of at least one row")
        row_scorers = scorers.by_metric_name(scorer)
        self.corpus_scorers = scorers.by_metric_name(corpus_scorer, "corpus score")
        _check_scorers(row_scorers, self.corpus_scorers)
        built_in_names = [value for value in row_scorers.values() if not callable(value)]
        self.scorers = {
            metric: value if callable(value) else scorers.built_in(value)
            for metric, value in row_scorers.items()
        }
        self.judged = len(self.scorers) + len(self.corpus_scorers)
        sampling = SamplingConfig(max_new_tokens=max_new_tokens, stop_words=stop_words)
        # "number" compares values, but the other built-in scorers see "4" and "4.0" as unequal.
        if any(built_in_name != "number" for built_in_name in built_in_names):
            rows = [scorers.with_whole_numbers(row) for row in rows]
        if unsent := [key for key in _UNSENT_KEYS if any(_has_value(row, key) for row in rows)]:
            self.notices = [
                f"only the scorer gets these keys, and not the model: {', '.join(unsent)}"
            ]
        items = []
        for index, row in enumerate(rows):
            with prefix_errors(f"row {index}"):
                items.append(_item_of(index, row, sampling))
                # Scoring an empty text shows an unusable answer before any model is loaded.
                for built_in_name in built_in_names:
                    scorers.built_in(built_in_name)("", row)
        self.items = items

    @staticmethod
    def from_file(path: prompted.PathLike, scorer: Scorers = None, **settings: Any) -> Benchmark:
        """Return a benchmark of the rows in a table file, such as JSON Lines or CSV.

        `settings` are the constructor's keywords. By default the task is named after the file.
        """
        json_columns = ["messages", *_TEMPLATE_KEYS]
        # A built-in scorer takes a list of answers. The user's own gets each cell as it is written.
        if not all(map(callable, scorers.by_metric_name(scorer).values())):
            json_columns.append("answer")
        rows = [row for _, row in read_table(Path(path), _PROMPT_KEYS, json_columns)]
        with prefix_errors(path):
            return Benchmark(rows, scorer, **{"name": f"custom-{Path(path).stem}", **settings})

    def prepare(self, context: Context) -> None:
        """Define a metric for each scorer, whose worst score is what a broken engine would get."""
        self.metrics = [
            *(Metric(name, self._worst_mean(scorer)) for name, scorer in self.scorers.items()),
            *(
                Metric(name, _broken_engine_points(partial(self._score_uniform_corpus, scorer)))
                for name, scorer in self.corpus_scorers.items()
            ),
        ]
        if self.corpus_scorers:
            self.totals = [
                *(None for _ in self.scorers),
                *(partial(self._score_corpus, scorer) for scorer in self.corpus_scorers.values()),
            ]

    def identity(self) -> Mapping[str, Any]:
        """Return what the reference depends on: the rows, the settings and the scorers' source."""
        functions = [*self.scorers.values(), *self.corpus_scorers.values()]
        sources = [scorers.fingerprint(function) for function in functions]
        return {**super().identity(), "scorer": sources if len(sources) > 1 else sources[0]}

    def score(self, item: Item, output: GenerationOutput) -> Sequence[float]:
        """Return the points that each per-row scorer gives to one output's text."""
        return [self._score_text(scorer, item, output.text) for scorer in self.scorers.values()]

    def run(
        self, engine: Engine, start: int = 0, end: int | None = None, dtype: str | None = None
    ) -> SamplesByIndex:
        """Generate and score the items from `start` to `end`, and return the samples by index.

        With a corpus scorer, all items run whatever the range, and each sample is a part of them.
        """
        if not self.totals:
            return super().run(engine, start, end, dtype)
        outputs = list(self.outputs(engine, [item.request for item in self.items], dtype=dtype))
        scores_by_item = map(self.score, self.items, outputs)
        values_by_metric: list[Sequence[Any]] = list(zip(*scores_by_item, strict=True))
        corpus = [(output.text, item) for output, item in zip(outputs, self.items, strict=True)]
        values_by_metric += [corpus for _ in self.corpus_scorers]
        tokens = [len(output.token_ids) for output in outputs]
        return self.samples_of_parts(values_by_metric, tokens)

    def _score_text(self, scorer: Scorer, item: Item, text: str) -> float:
        """Return the points, from 0 to 100, that a scorer gives to a text as one item's output."""
        subject = f"the scorer of {self.name}, on row {item.id} and the output {text!r:.60},"
        return scorers.points(subject, scorer, text, thaw(item.target))

    def _score_corpus(self, scorer: CorpusScorer, corpus: list[tuple[str, Item]]) -> float:
        """Return the points, from 0 to 100, that a corpus scorer gives to texts and their items."""
        texts = [text for text, _ in corpus]
        rows = [thaw(item.target) for _, item in corpus]
        return scorers.points(f"the corpus scorer of {self.name}", scorer, texts, rows)

    def _score_uniform_corpus(self, scorer: CorpusScorer, text: str) -> float:
        """Return the points that a corpus scorer gives if every item's output is the same text."""
        return self._score_corpus(scorer, [(text, item) for item in self.items])

    def _worst_mean(self, scorer: Scorer) -> float:
        """Return the mean points that a per-row scorer gives to empty or meaningless outputs."""
        return fmean(
            _broken_engine_points(partial(self._score_text, scorer, item)) for item in self.items
        )


def _check_scorers(row_scorers: Mapping[str, Any], corpus_scorers: Mapping[str, Any]) -> None:
    """Raise ConfigError if there is no scorer, two share a name, or a corpus one is no function."""
    if not (row_scorers or corpus_scorers) or row_scorers.keys() & corpus_scorers.keys():
        raise ConfigError("give a scorer or a corpus_scorer, each under a name of its own")
    for scorer in corpus_scorers.values():
        if not callable(scorer):
            raise ConfigError(f"corpus_scorer is {scorer!r:.60}; give a function of all texts")


def _broken_engine_points(points_for: Callable[[str], float]) -> float:
    """Return the lower of the points for an empty text and a meaningless one, or 0 on an error.

    A scorer that gives those full marks can fail nothing, which makes its check inconclusive.
    """
    with suppress(ConfigError):
        return min(map(points_for, _BROKEN_OUTPUTS))
    return 0.0


def _item_of(index: int, row: Any, sampling: SamplingConfig) -> Item:
    """Return the item for one of the user's rows, whose target is the whole row.

    Its id is the row's `id`, or else `index`. Raise ConfigError if the row is unusable.
    """
    prompt_keys = [key for key in _PROMPT_KEYS if isinstance(row, Mapping) and key in row]
    if len(prompt_keys) != 1:
        raise ConfigError(f"it is {row!r:.60}; give a mapping with either prompt or messages")
    try:
        digest(row)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{error}; give only values that JSON can hold") from None
    prompt = checked_prompt(row[prompt_keys[0]])
    for key in _SYSTEM_KEYS:
        if _has_value(row, key):
            turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            prompt = checked_prompt([{"role": "system", "content": row[key]}, *turns])
    template = {key: row[key] for key in _TEMPLATE_KEYS if _has_value(row, key)}
    return Item(str(row.get("id", index)), Request(prompt, sampling, **template), thaw(row))


def _has_value(row: Any, key: str) -> bool:
    """Return whether a row is a mapping with a value under the key that is not None or empty."""
    return isinstance(row, Mapping) and row.get(key) not in (None, "", [], {})


def from_config(
    base: Path,
    *,
    file: str | None = None,
    scorer: Scorers = None,
    corpus_scorer: Scorers = None,
    max_new_tokens: int = 64,
    stop_words: Sequence[str] = (),
    budget: Budget = None,
) -> Benchmark:
    """Return the `custom` suite's task for a config's settings. With no scorer, it uses "exact".

    `file`, and the modules of scorers named as `module:function`, are looked for in `base`.
    """
    if scorer is None and corpus_scorer is None:
        scorer = "exact"
    return Benchmark.from_file(
        prompted.setting_path(base, "file", file),
        scorers.loaded(scorer, base),
        corpus_scorer=scorers.loaded(corpus_scorer, base),
        max_new_tokens=max_new_tokens,
        stop_words=stop_words,
        budget=budget,
    )
