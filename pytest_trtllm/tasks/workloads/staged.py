"""Workloads that put requests to the engine in several stages, each judged for drift on its own.

So a fault of one stage is not diluted by the others, and a request that is sent twice is never
counted as two pieces of evidence.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...core.frozen import thaw
from ...core.generation import Request
from ...core.llm import LLM, EngineInfo, Oracle
from ...core.verdict import INCONCLUSIVE, PASSED, REGRESSION, Verdict
from ...gates import drift as gate
from ...gates.patterns import EVERYWHERE
from .. import anchoring, traces
from ..anchoring import Walk
from ..comparison import Comparison
from ..drift import ACCEPT_ROUNDS, ROUNDS
from ..task import JudgeInputs, Judgement, Recording, Task
from ..traces import OraclePath
from . import filler, length_boundaries
from .filler import Filler, Item

_WORST_FIRST = (REGRESSION, INCONCLUSIVE, PASSED)

Follow = Callable[[LLM, Sequence[Request], Sequence[OraclePath], int], list[Walk]]


@dataclass(frozen=True)
class Stage:
    """`items` index the workload's. The first `given` of the oracle's tokens join each prompt.

    `sign` is what it points to if this stage fails while one with no sign passes.
    """

    name: str
    items: Sequence[int]
    follow: Follow = anchoring.follow
    given: int = 0
    sign: str = ""


@dataclass(frozen=True)
class Reach:
    """How far a run got into its situation. `missed` is why it cannot pass."""

    notes: Sequence[str]
    missed: str | None = None


class Workload(Task):
    """A subclass sets `items` in `bind`."""

    items: Sequence[Item] = ()

    @abstractmethod
    def stages(self, info: EngineInfo, text: Filler) -> Sequence[Stage]: ...

    @abstractmethod
    def reach(self, info: EngineInfo, walks: Mapping[str, Sequence[Walk]], first: Verdict) -> Reach:
        """From each stage's walks, and the first stage's verdict."""

    def obstacle(self, info: EngineInfo) -> str | None:
        """Why there is no use in running this on the engine at all."""
        return None

    def identity(self) -> Mapping[str, Any]:
        return filler.identity_of(self.items)

    def record(self, oracle: Oracle) -> Recording:
        text = Filler.of(oracle)
        requests = [text.request(item) for item in self.items]
        recording = traces.record(oracle, within_features(oracle.info, requests))
        return Recording(recording.rows, {**recording.facts, "filler": thaw(text)})

    def run_and_judge(self, llm: LLM, inputs: JudgeInputs) -> Judgement:
        info = llm.info
        reason = self.obstacle(info)
        if not {"token_ids", "prefix"} <= set(info.features):
            reason = "the engine does not take and give token ids; use the similarity suite"
        if reason:
            return Judgement(Verdict(INCONCLUSIVE, "drift", reason, details=info.notes))
        text = Filler(**inputs.reference.facts["filler"])
        stages = self.stages(info, text)
        share = replace(inputs, alpha=inputs.alpha / len(stages))
        judgements, walks = {}, {}
        for stage in stages:
            judgements[stage.name], walks[stage.name] = self._stage(llm, share, text, stage)
        reach = self.reach(info, walks, judgements[stages[0].name].verdict)
        unfit = sum(not length_boundaries.fits(info, item.total) for item in self.items)
        if unfit:
            note = (
                f"{unfit} of {len(self.items)} requests are too long for the engine, and not sent"
            )
            reach = replace(reach, notes=(*reach.notes, note))
        return _combined(judgements, reach, {stage.name: stage.sign for stage in stages})

    def _stage(
        self, llm: LLM, inputs: JudgeInputs, text: Filler, stage: Stage
    ) -> tuple[Judgement, Sequence[Walk]]:
        items = [self.items[index] for index in stage.items]
        requests = [text.request(item) for item in items]
        paths = [
            _after(OraclePath.from_row(inputs.reference.rows[index], request), stage.given)
            for index, request in zip(stage.items, requests, strict=True)
        ]
        sent = [at for at, item in enumerate(items) if length_boundaries.fits(llm.info, item.total)]
        rounds = ACCEPT_ROUNDS if inputs.accepting else ROUNDS
        runs: list[list[Walk]] = []

        def walk() -> list[Walk]:
            found = stage.follow(llm, [requests[i] for i in sent], [paths[i] for i in sent], rounds)
            placed = dict(zip(sent, found, strict=True))
            runs.append([placed.get(at, Walk()) for at in range(len(items))])
            return runs[-1]

        if baseline := inputs.baseline:
            rows = [row for row in baseline.rows if row["stage"] == stage.name]
            inputs = replace(inputs, baseline=replace(baseline, rows=rows) if rows else None)
        names = [
            f"request {index} ({len(path.prompt)} tokens)"
            for index, path in zip(stage.items, paths, strict=True)
        ]
        judgement = Comparison(llm, inputs, paths, names, needs_crossings=False).judge(walk)
        return judgement, runs[0] if runs else [Walk() for _ in items]


def within_features(info: EngineInfo, requests: Sequence[Request]) -> list[Request]:
    """Where an engine cannot go on past the end token, requests may end at it."""
    going_on = "ignore_eos" in info.features
    return [replace(r, sampling=replace(r.sampling, ignore_eos=going_on)) for r in requests]


def _after(path: OraclePath, given: int) -> OraclePath:
    floors = {
        dtype: {level: steps[given:] for level, steps in levels.items()}
        for dtype, levels in path.floors.items()
    }
    prompt = (*path.prompt, *path.tokens[:given])
    return OraclePath(prompt, path.tokens[given:], path.expected[given:], floors)


def _combined(
    judgements: Mapping[str, Judgement], reach: Reach, signs: Mapping[str, str]
) -> Judgement:
    """The worst stage's verdict, with the others' figures beside it."""
    verdicts = {name: judgement.verdict for name, judgement in judgements.items()}
    name, worst = min(
        verdicts.items(), key=lambda pair: (_WORST_FIRST.index(pair[1].status), -_near(pair[1]))
    )
    healthy = [n for n, verdict in verdicts.items() if verdict.status == PASSED]
    if worst.status == REGRESSION and signs[name] and not all(map(signs.get, healthy)):
        worst = gate.pointing(worst, signs[name])
    elif worst.data.get("pattern") == EVERYWHERE and (sign := max(signs.values())):
        # No stage is there to show that plain requests are right.
        causes = sign.partition(": ")[2]
        worst = gate.pointing(worst, f"all through this workload; if `drift` passes: {causes}")
    summary, overview = worst.summary, []
    if len(verdicts) > 1:
        summary = f"{name}: {summary}"
        overview = [f"by stage: {', '.join(f'{n} {_figure(v)}' for n, v in verdicts.items())}"]
    stages = {
        n: {"status": v.status, "measured": v.measured, "limit": v.limit}
        | {key: v.data[key] for key in gate.LIMITED if key in v.data}
        for n, v in verdicts.items()
    }
    verdict = replace(
        worst,
        summary=summary,
        details=(*worst.details, *overview, *reach.notes),
        data={**worst.data, "stages": stages},
    )
    if reach.missed and verdict.status != REGRESSION:
        details = (summary, *verdict.details)
        return Judgement(Verdict(INCONCLUSIVE, "drift", reach.missed, details=details))
    baselines = {n: j.baseline for n, j in judgements.items() if j.baseline}
    if len(baselines) < len(judgements):
        return Judgement(verdict)
    rows = [{**row, "stage": n} for n, baseline in baselines.items() for row in baseline.rows]
    excess = next((f"{n}: {j.excess}" for n, j in judgements.items() if j.excess), None)
    return Judgement(verdict, Recording(rows, baselines[name].facts), excess)


def _near(verdict: Verdict) -> float:
    return (verdict.measured or 0.0) / (verdict.limit or 1.0)


def _figure(verdict: Verdict) -> str:
    if verdict.measured is None:
        return f"({verdict.status})"
    return f"{verdict.measured:.2f}x" + ("" if verdict.status == PASSED else f" ({verdict.status})")
