"""Tasks that give each sample a score, for the paired gate."""

from __future__ import annotations

import math
import random
import re
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any, TextIO

from tqdm import tqdm

from ..core import validation as check
from ..core.errors import ConfigError, EngineError
from ..core.frozen import digest, thaw
from ..core.generation import GenerationOutput, Request
from ..core.llm import LLM, EngineInfo, Oracle
from ..core.measurements import Measurements
from ..core.verdict import INCONCLUSIVE, NEEDS_REASON, REGRESSION, Finding
from ..gates import accepting, paired
from ..gates.paired import Metric
from ..gates.rules import deciding, fails, note, of_kind
from . import oracle_paths
from .task import BaselineCandidate, Context, JudgeInputs, Recording, Rows, Task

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

    gate = "paired"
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
        self.against_original = budget is not None

    @abstractmethod
    def bind(self, context: Context) -> ScoredTask: ...

    @abstractmethod
    def score(self, item: Item, output: GenerationOutput) -> Sequence[float]:
        """One score a metric, in points."""

    def identity(self) -> Mapping[str, Any]:
        return {
            **oracle_paths.identity_of([item.request for item in self.items]),
            "targets": [item.target for item in self.items],
            "metrics": [metric.name for metric in self.metrics],
        }

    def allowance(self, score: float, healthy_loss: float) -> float:
        """The budget in points, below a mean of `score`."""
        return max(healthy_loss, 0.0) if self.budget is None else points(self.budget, score)

    def compares_lengths(self, info: EngineInfo, inputs: JudgeInputs) -> bool:
        return "token_ids" in info.features

    def remark(self, info: EngineInfo) -> str:
        """What every summary of this task ends with."""
        return self.caveat and f" ({self.caveat})"

    def means(self, rows: Rows) -> dict[str, float]:
        return {m.name: fmean(r["scores"][i] for r in rows) for i, m in enumerate(self.metrics)}

    def run(
        self, generate: Generate, start: int = 0, end: int | None = None
    ) -> list[dict[str, Any]]:
        """The rows of a stretch of the items' random order, in the items' own order."""
        order, rows = _order(len(self.items))[start:end], dict[int, dict[str, Any]]()
        bar = tqdm(
            desc=self.name, total=len(self.items), initial=start, file=self.progress, delay=10,
            leave=False, disable=self.progress is None,
        )  # fmt: skip
        with bar:
            while chunk := order[len(rows) : len(rows) + _CHUNK]:
                outputs = generate([self.items[index].request for index in chunk])
                for index, output in zip(chunk, outputs, strict=True):
                    rows[index] = self._row(self.items[index], output)
                bar.update(len(chunk))
        return [rows[index] for index in sorted(rows)]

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

    def _looks(self, inputs: JudgeInputs) -> list[tuple[int, float]]:
        return paired.looks(len(self.items), inputs.alpha, early=not inputs.accepting)

    def measure(self, llm: LLM, inputs: JudgeInputs, repeat: str) -> dict[int, dict[str, Any]]:
        """By their index, the rows from one look up to the next, whose number is `repeat`."""
        start, end = [0, *(size for size, _ in self._looks(inputs))][int(repeat or 0) :][:2]
        indices = sorted(_order(len(self.items))[start:end])
        return dict(zip(indices, self.run(llm.generate, start, end), strict=True))

    def rows_of(self, measured: Measurements) -> dict[int, dict[str, Any]]:
        return dict(sorted(pair for run in measured.runs.values() for pair in run.items()))

    def _figures(self, measured: Measurements, inputs: JudgeInputs) -> dict[str, Any]:
        """All that the gate needs. A result keeps these, to be judged again."""
        stored, done = (inputs.baseline or inputs.reference).rows, self.rows_of(measured)
        old, new = [stored[index] for index in done], list(done.values())
        columns: list[list[Any]] = [[row["id"] for row in new], _first(old), _first(new)]
        if self.compares_lengths(measured.info, inputs):
            columns += [[row["tokens"] for row in side] for side in (old, new)]
        loss = inputs.reference.facts["healthy_loss"].get(measured.info.precision.lowest, 0.0)
        return {
            **dict(zip(_COLUMNS, columns, strict=False)),
            "samples": len(stored),
            "score": fmean(_first(stored)),
            "budget": self.allowance(fmean(_first(stored)), loss),
            "looks": self._looks(inputs),
            "metric": thaw(self.metrics[0]),
            "means": self.means(new),
        }

    def judge(self, measured: Measurements, inputs: JudgeInputs) -> list[Finding]:
        data, precision = self._figures(measured, inputs), measured.info.precision
        done = f"{len(data['after'])} of {data['samples']} samples"
        if (findings := judge_looks(data)) is None:
            return [
                Finding(f"only {done} have run", (), INCONCLUSIVE, repeat=str(len(measured.runs)))
            ]
        if not all(map(math.isfinite, data["after"])):
            return findings
        if precision.quantized and not inputs.baseline and self.budget is None:
            # Without a budget, a loss is what quantising costs: it only takes a reason to accept.
            lost = [replace(one, kind=NEEDS_REASON) for one in of_kind(findings, REGRESSION)]
            unfounded = accepting.no_floor(precision, deciding(findings).summary)
            findings = [unfounded, *lost, *of_kind(findings, INCONCLUSIVE)]
        notes = note(
            f"stopped early, after {done}" * (len(data["after"]) < data["samples"]),
            ", ".join(f"{name} {mean:.2f}" for name, mean in data["means"].items()),
            f"the oracle scores {fmean(_first(inputs.reference.rows)):.2f}" * bool(inputs.baseline),
            "output lengths were not compared" * ("tokens_after" not in data),
            self.source,
            **data,
        )
        remark = self.remark(measured.info)
        return [*(replace(one, summary=one.summary + remark) for one in findings), notes]

    def candidate(self, measured: Measurements, inputs: JudgeInputs) -> BaselineCandidate:
        return BaselineCandidate(list(self.rows_of(measured).values()))


def check_budget(name: str, budget: Budget) -> None:
    if not isinstance(budget, str):
        check.number(name, budget, 0, optional=True)
    elif not re.fullmatch(r"[0-9]{1,2}(\.[0-9]+)? ?%", budget):
        raise ConfigError(f'{name} is {budget!r}; give points, or a percentage such as "1%"')


def points(budget: float | str, score: float) -> float:
    return score * float(budget[:-1]) / 100 if isinstance(budget, str) else budget


def judge_looks(data: Mapping[str, Any]) -> list[Finding] | None:
    """Takes each look in turn, up to one that fails. None if that needs more samples."""
    order, count = _order(min(data["samples"], _MOST_SAMPLES)), len(data["after"])
    places = {index: place for place, index in enumerate(sorted(order[:count]))}
    metric, findings = Metric(**data["metric"]), None
    for size, alpha in data["looks"]:
        if size > count:
            return None
        seen = sorted(places[index] for index in order[:size])
        names, before, after, *lengths = (
            [data[c][at] for at in seen] for c in _COLUMNS if c in data
        )
        look = paired.Look(before, after, metric, data["budget"], alpha, names, lengths)
        if fails(findings := paired.judge(look)):
            break
    return findings


def _order(count: int) -> list[int]:
    order = list(range(count))
    if len(paired.looks(count, 1)) > 1:
        # Files are often sorted by subject or length, and an early look needs a fair sample.
        random.Random(0).shuffle(order)
    return order


def _first(rows: Rows) -> list[float]:
    return [row["scores"][0] for row in rows]


def _finite(rows: Rows) -> bool:
    return all(map(math.isfinite, _first(rows)))
