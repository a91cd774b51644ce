"""Tasks that give each sample a score, for the paired gate."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any, TextIO

from tqdm import tqdm

from ..core import validation as check
from ..core.frozen import digest
from ..core.generation import GenerationOutput, Request
from ..core.llm import LLM, Oracle
from ..core.verdict import REGRESSION
from ..gates import paired
from ..gates.paired import Metric
from . import traces
from .task import Judgement, Recording, Standard, Task, needs_baseline

_CHUNK = 64


@dataclass(frozen=True)
class Item:
    """`target` is whatever `score` needs, in plain JSON values."""

    id: str
    request: Request
    target: Any


class ScoredTask(Task):
    """A subclass sets `items` in `bind`. The first of `metrics` is judged, the others reported.

    References hold ids, hashes and scores, and never a dataset's text.
    """

    metrics: Sequence[Metric]
    items: Sequence[Item] = ()
    source = ""
    progress: TextIO | None = None

    def __init__(self, name: str, budget: float | None) -> None:
        check.text("name", name)
        check.number("budget", budget, 0, optional=True)
        self.name = name
        self.budget = budget

    @abstractmethod
    def score(self, item: Item, output: GenerationOutput) -> Sequence[float]:
        """One score a metric, in points."""

    def identity(self) -> Mapping[str, Any]:
        return {
            **traces.identity_of([item.request for item in self.items]),
            "targets": [item.target for item in self.items],
            "metrics": [metric.name for metric in self.metrics],
        }

    def _run(
        self, generate: Callable[[list[Request]], list[GenerationOutput]]
    ) -> list[dict[str, Any]]:
        rows = []
        bar = tqdm(
            desc=self.name, total=len(self.items), file=self.progress, delay=10, leave=False,
            disable=self.progress is None,
        )  # fmt: skip
        with bar:
            for start in range(0, len(self.items), _CHUNK):
                items = self.items[start : start + _CHUNK]
                for item, out in zip(items, generate([i.request for i in items]), strict=True):
                    scores = [round(float(score), 4) for score in self.score(item, out)]
                    rows.append({"id": item.id, "scores": scores, "tokens": len(out.token_ids)})
                bar.update(len(items))
        return rows

    def record(self, oracle: Oracle) -> Recording:
        rows = self._run(oracle.generate)
        losses = {}
        for dtype in oracle.dtypes:
            run = rows if dtype == "float32" else self._run(partial(oracle.generate, dtype=dtype))
            losses[dtype] = round(fmean(_first(rows)) - fmean(_first(run)), 4)
        for row, item in zip(rows, self.items, strict=True):
            row["hash"] = digest([item.request.prompt, item.target], 8)
        return Recording(rows, {"healthy_loss": losses, "source": self.source})

    def judge(self, llm: LLM, standard: Standard) -> Judgement:
        precision = llm.info.precision
        loss = standard.reference.facts["healthy_loss"].get(precision.lowest)
        budget = max(loss or 0.0, 0.0) if self.budget is None else self.budget
        before = (standard.baseline or standard.reference).rows
        rows = self._run(llm.generate)
        alpha = standard.alpha / 2
        verdict = paired.judge(_first(before), _first(rows), self.metrics[0], budget, alpha)
        if verdict.status != REGRESSION and "token_ids" in llm.info.features:
            lengths = ([row["tokens"] for row in side] for side in (before, rows))
            verdict = paired.judge_lengths(next(lengths), next(lengths), alpha) or verdict
        excess = verdict.summary if verdict.status == REGRESSION else None
        if precision.quantized and not standard.baseline and self.budget is None:
            verdict = replace(needs_baseline("paired", precision), details=[verdict.summary])
        means = {m.name: fmean(r["scores"][i] for r in rows) for i, m in enumerate(self.metrics)}
        details = [
            *verdict.details,
            ", ".join(f"{name} {mean:.2f}" for name, mean in means.items()),
        ]
        if standard.baseline:
            details.append(f"the oracle scores {fmean(_first(standard.reference.rows)):.2f}")
        details += filter(None, [self.source])
        verdict = replace(verdict, details=details, data={**verdict.data, "means": means})
        return Judgement(verdict, Recording(rows), excess)


def _first(rows: Sequence[Mapping[str, Any]]) -> list[float]:
    return [row["scores"][0] for row in rows]
