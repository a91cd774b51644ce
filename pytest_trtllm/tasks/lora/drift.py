"""Drift with adapters: requests sent in a fixed series of calls, each with its own adapter."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from ...core.generation import Prompt, Request
from ...core.llm import LLM, Oracle
from ...core.sampling import OutputConfig, SamplingConfig
from ...core.spec import LLMSpec, LoraSlots
from ...core.verdict import INCONCLUSIVE, PASSED, Verdict
from ...gates import distance
from .. import anchoring
from ..anchoring import Walk
from ..drift import Drift
from ..task import Context, JudgeInputs, Judgement, Recording, Rows
from ..traces import OraclePath
from .sources import Seeded, Source, with_room

STEPS = 20
# The base model is asked at every so many steps of an adapter's path.
_PROBED = 4
# An engine that ignores an adapter is about as far from it as the base model is.
_NEARER = 2.0


@dataclass(frozen=True)
class Ask:
    """No `source` is the base model."""

    prompt: Prompt
    source: Source | None


class AdapterDrift(Drift):
    """Each of `calls` is one batch, and ends before the next begins."""

    # Faults of the KV cache's blocks are for other workloads.
    needs_crossings = False
    spec: LLMSpec

    def __init__(self, name: str, calls: Iterable[Iterable[Ask]], room: LoraSlots) -> None:
        numbered = [(number, ask) for number, call in enumerate(calls) for ask in call]
        super().__init__([ask.prompt for _, ask in numbered], max_new_tokens=STEPS, name=name)
        self.calls = [number for number, _ in numbered]
        self.sources = [ask.source for _, ask in numbered]
        self.room = room
        self.contents: list[str | None] = []
        self.walks: list[Walk] = []

    def spec_for(self, spec: LLMSpec) -> LLMSpec:
        return with_room(spec, self.room)

    def bind(self, context: Context) -> AdapterDrift:
        bound = copy.copy(self)
        made = {source: source.adapter(context) for source in set(filter(None, self.sources))}
        prints = {s: context.fingerprints.adapter(Path(one.path)) for s, one in made.items()}
        bound.spec = context.deployment.spec
        bound.contents = [prints[source] if source else None for source in self.sources]
        bound.requests = [
            replace(request, adapter=made[source] if source else None)
            for request, source in zip(self.requests, self.sources, strict=True)
        ]
        return bound

    def identity(self) -> Mapping[str, Any]:
        return {**super().identity(), "adapters": self.contents}

    def record(self, oracle: Oracle) -> Recording:
        recording = super().record(oracle)
        rows = [
            {**row, "effect": _effect(oracle, request, row)} if request.adapter else row
            for row, request in zip(recording.rows, self.requests, strict=True)
        ]
        return replace(recording, rows=rows)

    def request_name(self, index: int) -> str:
        source = self.sources[index]
        call = f" in call {self.calls[index] + 1}" if any(self.calls) else ""
        adapter = f"adapter {source.name}" if source else "no adapter"
        return f"{super().request_name(index)} with {adapter}{call}"

    def groups(self) -> list[str]:
        return [f"adapter {one.name}" if one else "the base model" for one in self.sources]

    def walk(self, llm: LLM, paths: Sequence[OraclePath], rounds: int) -> list[Walk]:
        walks = []
        for call in dict.fromkeys(self.calls):
            own = [index for index, number in enumerate(self.calls) if number == call]
            requests, traced = [self.requests[i] for i in own], [paths[i] for i in own]
            walks += anchoring.follow(llm, requests, traced, rounds)
        self.walks = self.walks or walks
        return walks

    def situation(self, llm: LLM) -> tuple[bool, str]:
        """Whether the run tested what this task is for, and how that is known."""
        slots = self.spec.lora and self.spec.lora.gpu
        kinds = len(set(self.sources))
        if (llm.info.max_batch_size or kinds) < kinds or (slots or 2) < min(2, kinds - 1):
            return False, "the adapters could not share a batch; raise max_batch_size or lora.gpu"
        return True, f"the base model and {kinds - 1} adapters were sent together"

    def run_and_judge(self, llm: LLM, inputs: JudgeInputs) -> Judgement:
        if "adapter" not in llm.info.features:
            reason = "the engine takes no adapters with these options"
            return Judgement(Verdict(INCONCLUSIVE, "drift", reason, details=llm.info.notes))
        run = copy.copy(self)
        judgement = Drift.run_and_judge(run, llm, inputs)
        verdict = judgement.verdict
        if verdict.status != PASSED:
            return judgement
        difference = run._difference(inputs.reference.rows, verdict.data["evidence"])
        findings = [run.situation(llm), difference]
        details = (*verdict.details, *(text for shown, text in findings if shown))
        verdict = replace(verdict, details=details)
        if doubts := [text for shown, text in findings if not shown]:
            verdict = replace(verdict, status=INCONCLUSIVE, summary="; ".join(doubts))
        return replace(judgement, verdict=verdict)

    def _difference(self, rows: Rows, level: str) -> tuple[bool, str]:
        """Matching an adapter's reference shows nothing if the base model would match it too."""
        effects: dict[str, list[float]] = {}
        drifts: dict[str, list[float]] = {}
        for index, (source, row) in enumerate(zip(self.sources, rows, strict=True)):
            if source and not (isinstance(source, Seeded) and source.zero):
                expected = OraclePath.from_row(row, self.requests[index]).expected
                effects.setdefault(source.name, []).append(row["effect"][level])
                drifts.setdefault(source.name, []).extend(
                    distance.drift(expected[seen.position], seen.token, seen.logprobs, level)
                    for seen in self.walks[index].seen
                    if seen.logprobs or level == "tokens"
                )
        times, name = min(
            (fmean(effect) / (fmean(drifts[name] or [1.0]) + distance.EPSILON), name)
            for name, effect in effects.items()
        )
        if times >= _NEARER:
            return True, f"at least {times:.1f}x nearer to each adapter than the base model is"
        return False, (
            f"the engine is only {times:.1f}x nearer to the adapter {name} than the base model "
            f"is, of {_NEARER:g}x needed, so it may be ignoring it; use prompts that the adapter "
            "was trained for, or a finer dtype"
        )


def _effect(oracle: Oracle, request: Request, row: Mapping[str, Any]) -> dict[str, float]:
    """The drift of an engine that ignored the adapter, at each level of evidence."""
    trace = OraclePath.from_row(row, request)
    places = range(0, len(trace.tokens), _PROBED)
    one, scored = SamplingConfig(max_new_tokens=1), OutputConfig(logprobs=distance.TOP_K)
    probes = [Request(trace.prompt, one, scored, prefix=trace.tokens[:at]) for at in places]
    steps = [
        (trace.expected[at], output.token_ids[0], output.logprobs[0])
        for at, output in zip(places, oracle.generate(probes), strict=True)
    ]
    return {
        level: round(fmean(distance.drift(*step, level) for step in steps), 5)
        for level in distance.LEVELS
    }
