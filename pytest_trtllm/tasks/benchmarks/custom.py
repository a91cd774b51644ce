"""A task of the user's own: rows with prompts, and a function that scores each output."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from contextlib import suppress
from numbers import Real
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from ...core.errors import ConfigError
from ...core.frozen import digest, thaw
from ...core.generation import GenerationOutput, Request, checked_prompt
from ...core.sampling import SamplingConfig
from ...formats.tables import read_table
from ...formats.text import naming
from ...gates.paired import Metric
from .. import prompted
from ..scored import Budget, Item, ScoredTask
from ..task import Context
from . import scorers
from .scorers import Scorer

_PROMPT_KEYS = ("prompt", "messages")
_SYSTEM_KEYS = ("system", "system_prompt")
_TEMPLATE_KEYS = ("tools", "chat_template_kwargs")
# A row may hold anything for its scorer, but whoever wrote one of these meant the request.
_UNSENT = (
    "context", "input", "response_format", "lora_request", "max_tokens", "max_new_tokens",
    "max_completion_tokens", "temperature", "top_p", "top_k", "stop", "seed", "tool_choice",
)  # fmt: skip


class Benchmark(ScoredTask):
    """Each of `rows` has a `prompt` or chat `messages`, and whatever else `scorer` needs.

    `scorer(text, row)` gives right or wrong, or a number from 0 to 1. The built-in "exact",
    "starts_with", "contains", "number" and "rouge1" compare with the row's `answer`. A row's
    `system` opens its chat.
    """

    def __init__(
        self,
        rows: Sequence[Mapping[str, Any]],
        scorer: str | Scorer,
        *,
        max_new_tokens: int = 64,
        stop_words: Sequence[str] = (),
        budget: Budget = None,
        name: str = "custom",
    ) -> None:
        super().__init__(name, budget)
        if not isinstance(rows, list | tuple) or not rows:
            raise ConfigError(f"rows is {rows!r:.60}; give a list of at least one row")
        self.scorer = scorer if callable(scorer) else scorers.built_in(scorer)
        sampling = SamplingConfig(max_new_tokens=max_new_tokens, stop_words=stop_words)
        if not callable(scorer):
            rows = [scorers.with_whole_numbers(scorer, row) for row in rows]
        if unsent := [key for key in _UNSENT if any(_has(row, key) for row in rows)]:
            self.notices = [
                f"only the scorer gets these keys, and not the model: {', '.join(unsent)}"
            ]
        self.items = items = []
        for index, row in enumerate(rows):
            with naming(f"row {index}"):
                items.append(_item(index, row, sampling))
                if not callable(scorer):
                    self.scorer("", row)  # A bad answer shows now, and not after a model's load.

    @staticmethod
    def from_file(path: prompted.PathLike, scorer: str | Scorer, **settings: Any) -> Benchmark:
        # The user's own scorer gets each cell as it is written.
        lists = ("messages", *_TEMPLATE_KEYS, *(() if callable(scorer) else ["answer"]))
        rows = [row for _, row in read_table(Path(path), _PROMPT_KEYS, lists)]
        with naming(path):
            return Benchmark(rows, scorer, **{"name": f"custom-{Path(path).stem}", **settings})

    def bind(self, context: Context) -> Benchmark:
        bound = copy.copy(self)
        bound.progress = context.progress
        bound.metrics = (Metric("score", fmean(map(self._unearned, self.items))),)
        return bound

    def _unearned(self, item: Item) -> float:
        """What a dead engine gets. A scorer that is content with it can fail nothing."""
        with suppress(ConfigError):
            return min(self._points(item, text) for text in ("", "!!!!!!!!"))
        return 0.0

    def identity(self) -> Mapping[str, Any]:
        return {**super().identity(), "scorer": scorers.fingerprint(self.scorer)}

    def score(self, item: Item, output: GenerationOutput) -> Sequence[float]:
        return [self._points(item, output.text)]

    def _points(self, item: Item, text: str) -> float:
        place = f"the scorer of {self.name}, on row {item.id} and the output {text!r:.60},"
        try:
            value: Any = self.scorer(text, thaw(item.target))
        except Exception as error:  # the user's function may raise anything
            raise ConfigError(f"{place} raised {error!r}; make it score any text") from error
        if not isinstance(value, Real | np.bool_) or not 0 <= float(value) <= 1:
            raise ConfigError(f"{place} gave {value!r:.40}; return True, False or 0 to 1")
        return 100 * float(value)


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
    scorer: str = "exact",
    max_new_tokens: int = 64,
    stop_words: Sequence[str] = (),
    budget: Budget = None,
) -> Benchmark:
    return Benchmark.from_file(
        prompted.anchored(base, "file", file),
        scorers.imported(scorer, base) if isinstance(scorer, str) and ":" in scorer else scorer,
        max_new_tokens=max_new_tokens,
        stop_words=stop_words,
        budget=budget,
    )
