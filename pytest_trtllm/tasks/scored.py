"""Tasks that give each sample a score, for the paired gate."""

from __future__ import annotations

import math
import random
import re
from abc import abstractmethod
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any, TextIO

from tqdm import tqdm

from ..core import validation as check
from ..core.errors import ConfigError, EngineError
from ..core.frozen import digest, thaw
from ..core.generation import GenerationOutput, Request
from ..core.llm import LLM, Oracle
from ..core.verdict import REGRESSION, Verdict
from ..gates import paired
from ..gates.paired import Metric
from . import traces
from .task import Context, JudgeInputs, Judgement, Recording, Rows, Task, needs_baseline

# Points, a percentage of the reference's score such as "1%", or None for a healthy run's loss.
Budget = float | str | None
Generate = Callable[[list[Request]], list[GenerationOutput]]

_CHUNK = 128
_COLUMNS = ("names", "before", "after", "tokens_before", "tokens_after")
# A damaged results.json may claim any number.
_MOST_SAMPLES = 10_000_000


@dataclass(frozen=True)
class Item:
    """`target` is whatever `score` needs, in plain JSON values."""

    id: str
    request: Request
    target: Any

    def with_sampling(self, **changes: Any) -> Item:
        sampling = replace(self.request.sampling, **changes)
        return replace(self, request=replace(self.request, sampling=sampling))


class ScoredTask(Task):
    """A subclass sets `items` in `bind`. The first of `metrics` is judged, the others reported.

    References hold ids, hashes and scores, and never a dataset's text. `source` says what the
    items are, and `caveat` how they differ from those behind published scores.
    """

    metrics: Sequence[Metric]
    items: Sequence[Item] = ()
    source = ""
    caveat = ""
    progress: TextIO | None = None

    def __init__(self, name: str, budget: Budget) -> None:
        check.text("name", name)
        check_budget("budget", budget)
        self.name = name
        self.budget = budget

    @abstractmethod
    def bind(self, context: Context) -> ScoredTask: ...

    @abstractmethod
    def score(self, item: Item, output: GenerationOutput) -> Sequence[float]:
        """One score a metric, in points."""

    def identity(self) -> Mapping[str, Any]:
        return {
            **traces.identity_of([item.request for item in self.items]),
            "targets": [item.target for item in self.items],
            "metrics": [metric.name for metric in self.metrics],
        }

    def allowance(self, score: float, healthy_loss: float) -> float:
        """The budget in points, below a mean of `score`."""
        return max(healthy_loss, 0.0) if self.budget is None else points(self.budget, score)

    def compares_lengths(self, llm: LLM, inputs: JudgeInputs) -> bool:
        return "token_ids" in llm.info.features

    def means(self, rows: Rows) -> dict[str, float]:
        return {m.name: fmean(r["scores"][i] for r in rows) for i, m in enumerate(self.metrics)}

    def run(self, generate: Generate) -> list[dict[str, Any]]:
        """Every item's row."""
        (rows,) = self._stages(generate, [len(self.items)])
        return list(rows.values())

    def _stages(
        self, generate: Generate, sizes: Sequence[int]
    ) -> Generator[dict[int, dict[str, Any]], None, None]:
        """The rows so far by their item's index, each time that there are one of `sizes`."""
        order = _order(len(self.items))
        rows: dict[int, dict[str, Any]] = {}
        bar = tqdm(
            desc=self.name, total=len(order), file=self.progress, delay=10, leave=False,
            disable=self.progress is None,
        )  # fmt: skip
        with bar:
            for size in sizes:
                while chunk := order[len(rows) : min(len(rows) + _CHUNK, size)]:
                    outputs = generate([self.items[index].request for index in chunk])
                    for index, output in zip(chunk, outputs, strict=True):
                        rows[index] = self._row(self.items[index], output)
                    bar.update(len(chunk))
                yield dict(sorted(rows.items()))

    def _row(self, item: Item, output: GenerationOutput) -> dict[str, Any]:
        scores = [round(float(score), 4) for score in self.score(item, output)]
        return {"id": item.id, "scores": scores, "tokens": len(output.token_ids)}

    def record(self, oracle: Oracle) -> Recording:
        rows = self.run(oracle.generate)
        if not _finite(rows):
            raise EngineError(
                f"the oracle's scores in {self.name} are NaN or infinite, so they cannot be a "
                "reference; check the model's weights"
            )
        losses = {}
        for dtype in oracle.dtypes:
            run = rows if dtype == "float32" else self.run(partial(oracle.generate, dtype=dtype))
            if _finite(run):
                losses[dtype] = round(fmean(_first(rows)) - fmean(_first(run)), 4)
        for row, item in zip(rows, self.items, strict=True):
            row["hash"] = digest([item.request.prompt, item.target], 8)
        return Recording(rows, {"healthy_loss": losses, "source": self.source})

    def run_and_judge(self, llm: LLM, inputs: JudgeInputs) -> Judgement:
        precision = llm.info.precision
        stored = (inputs.baseline or inputs.reference).rows
        loss = inputs.reference.facts["healthy_loss"].get(precision.lowest, 0.0)
        score = fmean(_first(stored))
        budget = self.allowance(score, loss)
        lengths = self.compares_lengths(llm, inputs)
        unfounded = bool(precision.quantized) and not inputs.baseline and self.budget is None
        looks = paired.looks(len(stored), inputs.alpha, early=not inputs.accepting)
        with closing(self._stages(llm.generate, [size for size, _ in looks])) as stages:
            for (_, alpha), done in zip(looks, stages, strict=True):
                rows = list(done.values())
                pairs = _pairs([stored[i] for i in done], rows, lengths)
                verdict = _look(pairs, self.metrics[0], budget, alpha)
                if verdict.status == REGRESSION:
                    break
        excess = verdict.summary if verdict.status == REGRESSION else None
        if not _finite(rows):
            return Judgement(verdict)
        if unfounded:
            verdict = replace(needs_baseline("paired", precision), details=[verdict.summary])
        whole, means = len(rows) == len(stored), self.means(rows)
        details = [
            *verdict.details,
            not whole and f"stopped early, after {len(rows)} of {len(stored)} samples",
            ", ".join(f"{name} {mean:.2f}" for name, mean in means.items()),
            inputs.baseline and f"the oracle scores {fmean(_first(inputs.reference.rows)):.2f}",
            not lengths and "output lengths were not compared",
            self.source,
        ]
        plan = {
            "samples": len(stored),
            "score": score,
            "looks": looks,
            "metric": thaw(self.metrics[0]),
        }
        verdict = replace(
            verdict,
            summary=verdict.summary + (self.caveat and f" ({self.caveat})"),
            details=[line for line in details if isinstance(line, str) and line],
            data={**pairs, **verdict.data, **plan, "means": means},
        )
        return Judgement(verdict, Recording(rows) if whole else None, excess)


def check_budget(name: str, budget: Budget) -> None:
    if not isinstance(budget, str):
        check.number(name, budget, 0, optional=True)
    elif not re.fullmatch(r"[0-9]{1,2}(\.[0-9]+)? ?%", budget):
        raise ConfigError(f'{name} is {budget!r}; give points, or a percentage such as "1%"')


def points(budget: float | str, score: float) -> float:
    return score * float(budget[:-1]) / 100 if isinstance(budget, str) else budget


def judge_again(verdict: Verdict, *, budget: float | None = None) -> Verdict | None:
    """Takes the looks that a run with `budget` would. None if that needs samples that never ran."""
    data, metric = verdict.data, Metric(**verdict.data["metric"])
    budget = data["budget"] if budget is None else budget
    order, count = _order(min(data["samples"], _MOST_SAMPLES)), len(data["after"])
    places = {index: place for place, index in enumerate(sorted(order[:count]))}
    again = None
    for size, alpha in data["looks"]:
        if size > count:
            return None
        seen = sorted(places[index] for index in order[:size])
        pairs = {key: [data[key][at] for at in seen] for key in _COLUMNS if key in data}
        again = _look(pairs, metric, budget, alpha)
        if again.status == REGRESSION:
            break
    return again and replace(again, data={**data, "budget": budget})


def _order(count: int) -> list[int]:
    order = list(range(count))
    if len(paired.looks(count, 1)) > 1:
        # Files are often sorted by subject or length, and an early look needs a fair sample.
        random.Random(0).shuffle(order)
    return order


def _pairs(old: Rows, new: Rows, lengths: bool) -> dict[str, list[Any]]:
    columns = [[row["id"] for row in new], _first(old), _first(new)]
    columns += [[row["tokens"] for row in side] for side in (old, new) if lengths]
    return dict(zip(_COLUMNS, columns, strict=False))


def _look(pairs: Mapping[str, list[Any]], metric: Metric, budget: float, alpha: float) -> Verdict:
    for_scores, for_lengths = paired.shares(alpha)
    names, before, after = (pairs[key] for key in _COLUMNS[:3])
    verdict = paired.judge(before, after, metric, budget, for_scores, names)
    if verdict.status == REGRESSION or "tokens_after" not in pairs:
        return verdict
    lengths = pairs["tokens_before"], pairs["tokens_after"]
    return paired.judge_lengths(*lengths, for_lengths) or verdict


def _first(rows: Rows) -> list[float]:
    return [row["scores"][0] for row in rows]


def _finite(rows: Rows) -> bool:
    return all(map(math.isfinite, _first(rows)))
