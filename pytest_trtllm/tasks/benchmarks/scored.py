"""Tasks that give each sample a score, for the paired gate."""

from __future__ import annotations

import math
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Any

from ...core import validation as check
from ...core.errors import EngineError
from ...core.frozen import digest, thaw
from ...core.generation import GenerationOutput, Request
from ...core.llm import LLM, EngineInfo, Oracle
from ...core.verdict import INCONCLUSIVE, NEEDS_REASON, REGRESSION, Finding
from ...gates import accepting, paired
from ...gates.paired import Budget, Metric
from ...gates.rules import deciding, fails, note, of_kind
from ...store.progress import progress_bar
from ...store.references import Reference
from ..drift import oracle_paths
from ..task import BaselineCandidate, JudgeInputs, Measurements, Recording, Rows, Task

_CHUNK = 128
_SMOOTH_MARGIN, _SMOOTH_LEAST = 2, 0.1
_Scored = dict[int, dict[str, Any]]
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
    """A subclass sets `items` in `prepare`. Of `metrics`, the first `judged` can fail.

    References hold ids, hashes and scores, and never a dataset's text. `source` says what the
    items are, and `caveat` how they differ from those behind published scores.
    """

    gate = "paired"
    metrics: Sequence[Metric]
    items: Sequence[Item] = ()
    source = ""
    caveat = ""
    judged = 1

    def __init__(self, name: str, budget: Budget) -> None:
        check.text("name", name)
        paired.check_budget("budget", budget)
        self.name, self.budget = name, budget

    @cached_property
    def against_original(self) -> bool:  # type: ignore[override]
        return self.budget is not None

    def score(self, item: Item, output: GenerationOutput) -> Sequence[float]:
        """One score a metric, in points."""
        raise NotImplementedError

    def identity(self) -> Mapping[str, Any]:
        return {
            **oracle_paths.identity_of([item.request for item in self.items]),
            "targets": [item.target for item in self.items],
            "metrics": [metric.name for metric in self.metrics],
        }

    def compares_lengths(self, info: EngineInfo, inputs: JudgeInputs) -> bool:
        return "token_ids" in info.features

    def remark(self, info: EngineInfo) -> str:
        """What every summary of this task ends with."""
        return self.caveat and f" ({self.caveat})"

    def means(self, rows: Rows) -> dict[str, float]:
        return {m.name: fmean(r["scores"][i] for r in rows) for i, m in enumerate(self.metrics)}

    def outputs(
        self, engine: Any, requests: Sequence[Request], done: int = 0, **how: Any
    ) -> Iterator[GenerationOutput]:
        """`how` may name the oracle's dtype. `done` items came before, for the progress bar."""
        total = max(len(self.items), len(requests))
        with progress_bar(self.progress, self.name, total, done) as bar:
            for at in range(0, len(requests), _CHUNK):
                yield from (chunk := engine.generate(list(requests[at : at + _CHUNK]), **how))
                bar.update(len(chunk))

    def run(self, engine: Any, start: int = 0, end: int | None = None, **how: Any) -> _Scored:
        """The rows of a stretch of the items' random order, by their index."""
        order = _order(len(self.items))[start:end]
        outputs = self.outputs(engine, [self.items[index].request for index in order], start, **how)
        rows = {
            index: row(self.items[index].id, self.score(self.items[index], out), len(out.token_ids))
            for index, out in zip(order, outputs, strict=True)
        }
        return dict(sorted(rows.items()))

    def record(self, oracle: Oracle) -> Recording:
        rows = self.run(oracle)
        if not self._finite(rows):
            raise EngineError(
                f"the float32 model's scores in {self.name} are NaN or infinite, so they cannot be "
                "a reference; check the model's weights"
            )
        for index, one in rows.items():
            one["hash"] = digest([self.items[index].request.prompt, self.items[index].target], 8)
        return self.record_floors(oracle, Reference([*rows.values()], {}, {}))

    def record_floors(self, oracle: Oracle, reference: Reference) -> Recording:
        rows, losses = reference.rows, {}
        for dtype in oracle.dtypes:
            run = dict(enumerate(rows)) if dtype == "float32" else self.run(oracle, dtype=dtype)
            for at in range(self.judged * self._finite(run)):
                loss = fmean(_column(rows, at)) - fmean(_column(run.values(), at))
                losses[self._loss_key(dtype, at)] = round(loss, 4)
        return Recording(rows, {"healthy_loss": losses, "source": self.source})

    def _loss_key(self, dtype: str, at: int) -> str:
        return f"{dtype} {self.metrics[at].name}" if at else dtype

    def _finite(self, rows: Mapping[int, Mapping[str, Any]]) -> bool:
        return all(math.isfinite(x) for one in rows.values() for x in one["scores"][: self.judged])

    def looks(self, inputs: JudgeInputs) -> list[tuple[int, float]]:
        return paired.looks(len(self.items), inputs.alpha, early=not inputs.accepting)

    def measure(self, llm: LLM, inputs: JudgeInputs) -> _Scored:  # type: ignore[override]
        """Score the items up to each look in turn, and stop once the verdict is settled."""
        rows: _Scored = {}
        for size, _ in self.looks(inputs):
            rows = dict(sorted({**rows, **self.run(llm, len(rows), size)}.items()))
            if size == len(self.items):
                break
            findings = self.judge(Measurements.of(llm, inputs, rows), inputs)
            if not deciding(findings).summary.startswith("only "):
                break
        return rows

    def rows_of(self, measured: Measurements) -> _Scored:
        return measured.output

    def _figures(
        self, done: _Scored, measured: Measurements, inputs: JudgeInputs, at: int
    ) -> dict[str, Any]:
        """All that the gate needs of one metric. A result keeps these, to be judged again."""
        stored = (inputs.baseline or inputs.reference).rows
        old, new = [stored[index] for index in done], list(done.values())
        columns: list[list[Any]] = [[one["id"] for one in new], _column(old, at), _column(new, at)]
        if not at and self.compares_lengths(measured.info, inputs):
            columns += [[one["tokens"] for one in side] for side in (old, new)]
        metric, score = self.metrics[at], fmean(_column(stored, at))
        losses = inputs.reference.facts["healthy_loss"]
        loss = losses.get(self._loss_key(measured.info.precision.lowest, at), 0.0)
        # Rounding shifts every sample of a smooth metric alike, and another engine's otherwise.
        usual = max(_SMOOTH_MARGIN * abs(loss), _SMOOTH_LEAST) if metric.smooth else max(loss, 0.0)
        return {
            **dict(zip(_COLUMNS, columns, strict=False)),
            "samples": len(stored),
            "score": score,
            "budget": usual if self.budget is None else metric.allowed(self.budget, score),
            "looks": [(size, alpha / self.judged) for size, alpha in self.looks(inputs)],
            "metric": thaw(metric),
        }

    def judge(self, measured: Measurements, inputs: JudgeInputs) -> list[Finding]:
        return self.judge_rows(measured.output, measured, inputs)

    def judge_rows(
        self, rows: _Scored, measured: Measurements, inputs: JudgeInputs
    ) -> list[Finding]:
        data, *others = (self._figures(rows, measured, inputs, at) for at in range(self.judged))
        data |= {"means": self.means([*rows.values()]), "others": others}
        precision = measured.info.precision
        done = f"{len(data['after'])} of {data['samples']} samples"
        if (findings := judge_looks(data)) is None:
            return [Finding(f"only {done} have run", kind=INCONCLUSIVE)]
        if not self._finite(rows):
            return findings
        if precision.quantized and not inputs.baseline and self.budget is None:
            # Without a budget, a loss is what quantising costs: it only takes a reason to accept.
            lost = [replace(one, kind=NEEDS_REASON) for one in of_kind(findings, REGRESSION)]
            unfounded = accepting.no_floor(precision, deciding(findings).summary)
            findings = [unfounded, *lost, *of_kind(findings, INCONCLUSIVE)]
        first, own = self.metrics[0], fmean(_column(inputs.reference.rows, 0))
        means = zip(self.metrics[1:], [*data["means"].values()][1:], strict=True)
        notes = note(
            f"stopped early, after {done}" * (len(data["after"]) < data["samples"]),
            ", ".join(f"{m.name} {m.spelled(mean)}" for m, mean in means if m.name != first.title),
            f"held against the accepted baseline; the float32 model has {first.spelled(own)}"
            if inputs.baseline
            else "held against the float32 model",
            "output lengths were not compared" * ("tokens_after" not in data),
            self.source,
            **data,
        )
        remark = self.remark(measured.info)
        return [*(replace(one, summary=one.summary + remark) for one in findings), notes]

    def candidate(self, measured: Measurements, inputs: JudgeInputs) -> BaselineCandidate:
        return BaselineCandidate(list(self.rows_of(measured).values()))


def row(name: str, scores: Iterable[float], tokens: int) -> dict[str, Any]:
    return {"id": name, "scores": [round(float(score), 4) for score in scores], "tokens": tokens}


def judge_looks(data: Mapping[str, Any], budget: Budget = None) -> list[Finding] | None:
    """Takes each look in turn, up to one that fails. None if that needs more samples.

    Any metric can fail, and the first must be able to. `budget` replaces the stored ones.
    """
    order, count = _order(min(data["samples"], _MOST_SAMPLES)), len(data["after"])
    places = {index: place for place, index in enumerate(sorted(order[:count]))}
    findings = None
    for size, alpha in data["looks"]:
        if size > count:
            return None
        seen = sorted(places[index] for index in order[:size])
        first, *rest = (_look(one, seen, alpha, budget) for one in (data, *data.get("others", ())))
        if fails(findings := [*first, *(one for each in rest if fails(each) for one in each)]):
            break
    return findings


def _look(data: Mapping[str, Any], seen: list[int], alpha: float, budget: Budget) -> list[Finding]:
    names, before, after, *lengths = ([data[c][at] for at in seen] for c in _COLUMNS if c in data)
    metric = Metric(**data["metric"])
    allowed = data["budget"] if budget is None else metric.allowed(budget, data["score"])
    return paired.judge(paired.Look(before, after, metric, allowed, alpha, names, lengths))


def _order(count: int) -> list[int]:
    order = list(range(count))
    if len(paired.looks(count, 1)) > 1:
        # Files are often sorted by subject or length, and an early look needs a fair sample.
        random.Random(0).shuffle(order)
    return order


def _column(rows: Iterable[Mapping[str, Any]], at: int) -> list[float]:
    return [one["scores"][at] for one in rows]
