"""A task of the user's own: rows with prompts, and a function that scores each output."""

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
from ...formats.text import naming
from ...gates.paired import Budget, Metric
from .. import prompted
from ..task import Context
from . import scorers
from .corpus import CorpusTask
from .scored import Item
from .scorers import Scorer, Scorers

_PROMPT_KEYS = ("prompt", "messages")
_SYSTEM_KEYS = ("system", "system_prompt")
_TEMPLATE_KEYS = ("tools", "chat_template_kwargs")
# A row may hold anything for its scorer, but whoever wrote one of these meant the request.
_UNSENT = (
    "context", "input", "response_format", "lora_request", "max_tokens", "max_new_tokens",
    "max_completion_tokens", "temperature", "top_p", "top_k", "stop", "seed", "tool_choice",
)  # fmt: skip


class Benchmark(CorpusTask):
    """Each of `rows` has a `prompt` or chat `messages`, and whatever else `scorer` needs.

    `scorer(text, row)` gives right or wrong, or a number from 0 to 1. The built-in "exact",
    "starts_with", "contains", "number" and "rouge1" compare with the row's `answer`.
    `corpus_scorer(texts, rows)` gives one such number for all. Each may be a list, or a mapping
    from the metrics' names. A row's `system` opens its chat.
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
        given, self.of_corpus = scorers.named(scorer), scorers.named(corpus_scorer, "corpus score")
        if not (given or self.of_corpus) or given.keys() & self.of_corpus.keys():
            raise ConfigError("give a scorer or a corpus_scorer, each under a name of its own")
        if words := [one for one in self.of_corpus.values() if not callable(one)]:
            raise ConfigError(f"corpus_scorer is {words[0]!r:.60}; give a function of all texts")
        ours = [one for one in given.values() if not callable(one)]
        self.scorers = {n: s if callable(s) else scorers.built_in(s) for n, s in given.items()}
        self.judged = len(given) + len(self.of_corpus)
        sampling = SamplingConfig(max_new_tokens=max_new_tokens, stop_words=stop_words)
        if set(ours) - {"number"}:
            rows = list(map(scorers.with_whole_numbers, rows))
        if unsent := [key for key in _UNSENT if any(_has(row, key) for row in rows)]:
            self.notices = [
                f"only the scorer gets these keys, and not the model: {', '.join(unsent)}"
            ]
        self.items = items = []
        for index, row in enumerate(rows):
            with naming(f"row {index}"):
                items.append(_item(index, row, sampling))
                for one in ours:
                    scorers.built_in(one)("", row)  # A bad answer shows before a model's load.

    @staticmethod
    def from_file(path: prompted.PathLike, scorer: Scorers = None, **settings: Any) -> Benchmark:
        # The user's own scorer gets each cell as it is written.
        own = all(map(callable, scorers.named(scorer).values()))
        lists = ("messages", *_TEMPLATE_KEYS, *(() if own else ["answer"]))
        rows = [row for _, row in read_table(Path(path), _PROMPT_KEYS, lists)]
        with naming(path):
            return Benchmark(rows, scorer, **{"name": f"custom-{Path(path).stem}", **settings})

    def prepare(self, context: Context) -> None:
        totals = [partial(self._of_all, scorer) for scorer in self.of_corpus.values()]
        self.totals = [*[None] * len(self.scorers), *totals] if totals else ()
        worst = [
            fmean(_unearned(partial(self._of_one, scorer, item)) for item in self.items)
            for scorer in self.scorers.values()
        ]
        worst += [_unearned(partial(self._all_alike, total)) for total in totals]
        self.metrics = list(map(Metric, [*self.scorers, *self.of_corpus], worst))

    def identity(self) -> Mapping[str, Any]:
        prints = list(map(scorers.fingerprint, [*self.scorers.values(), *self.of_corpus.values()]))
        return {**super().identity(), "scorer": prints if prints[1:] else prints[0]}

    def score(self, item: Item, output: GenerationOutput) -> Sequence[float]:
        return [self._of_one(scorer, item, output.text) for scorer in self.scorers.values()]

    def run(self, engine: Any, start: int = 0, end: int | None = None, **how: Any) -> Any:
        if not self.totals:
            return super().run(engine, start, end, **how)
        outputs = list(self.outputs(engine, [item.request for item in self.items], **how))
        own = zip(*map(self.score, self.items, outputs), strict=True)
        texts = [(out.text, item) for out, item in zip(outputs, self.items, strict=True)]
        tokens = [len(out.token_ids) for out in outputs]
        return self.pooled([*own, *[texts] * len(self.of_corpus)], tokens)

    def _of_one(self, scorer: Scorer, item: Item, text: str) -> float:
        place = f"the scorer of {self.name}, on row {item.id} and the output {text!r:.60},"
        return scorers.points(place, scorer, text, thaw(item.target))

    def _of_all(self, scorer: Any, pairs: list[tuple[str, Item]]) -> float:
        texts, rows = [text for text, _ in pairs], [thaw(item.target) for _, item in pairs]
        return scorers.points(f"the corpus scorer of {self.name}", scorer, texts, rows)

    def _all_alike(self, total: Callable[[Any], float], text: str) -> float:
        return total([(text, item) for item in self.items])


def _unearned(points: Callable[[str], float]) -> float:
    """What a dead engine gets. A scorer that is content with it can fail nothing."""
    with suppress(ConfigError):
        return min(map(points, ("", "!!!!!!!!")))
    return 0.0


def _item(index: int, row: Any, sampling: SamplingConfig) -> Item:
    keys = [key for key in _PROMPT_KEYS if isinstance(row, Mapping) and key in row]
    if len(keys) != 1:
        raise ConfigError(f"it is {row!r:.60}; give a mapping with either prompt or messages")
    try:
        digest(row)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{error}; give only values that JSON can hold") from None
    prompt = checked_prompt(row[keys[0]])
    for system in (row[key] for key in _SYSTEM_KEYS if _has(row, key)):
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        prompt = checked_prompt([{"role": "system", "content": system}, *turns])
    template = {key: row[key] for key in _TEMPLATE_KEYS if _has(row, key)}
    return Item(str(row.get("id", index)), Request(prompt, sampling, **template), thaw(row))


def _has(row: Any, key: str) -> bool:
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
    return Benchmark.from_file(
        prompted.anchored(base, "file", file),
        "exact" if scorer is corpus_scorer is None else scorers.loaded(scorer, base),
        corpus_scorer=scorers.loaded(corpus_scorer, base),
        max_new_tokens=max_new_tokens,
        stop_words=stop_words,
        budget=budget,
    )
