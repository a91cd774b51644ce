"""Drift with adapters: requests sent in a fixed series of calls, each with its own adapter."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from statistics import fmean
from typing import Any

from ...core.generation import Prompt, Request
from ...core.llm import EngineInfo, Oracle
from ...core.sampling import OutputConfig, SamplingConfig
from ...core.spec import LLMSpec, LoraSlots
from ...gates import distance
from ...gates.drift.comparison import Comparison
from ...gates.drift.stages import Coverage
from ...store.references import Reference
from ..drift.driver import Stage
from ..drift.prompts import Drift
from ..oracle_paths import OraclePath
from ..task import Context, JudgeInputs, Recording, Rows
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

    def spec_for(self, spec: LLMSpec) -> LLMSpec:
        return with_room(spec, self.room)

    def prepare(self, context: Context) -> None:
        made = {source: source.adapter(context) for source in set(filter(None, self.sources))}
        self.spec = context.deployment.spec
        self.requests = [
            replace(request, adapter=made[source] if source else None)
            for request, source in zip(self.requests, self.sources, strict=True)
        ]
        super().prepare(context)

    def record(self, oracle: Oracle) -> Recording:
        recording = super().record(oracle)
        rows = [
            {**row, "effect": _effect(oracle, request, row)} if request.adapter else row
            for row, request in zip(recording.rows, self.requests, strict=True)
        ]
        return replace(recording, rows=rows)

    def labels(self, stage: Stage, index: int) -> tuple[str, str]:
        (name, _), source = super().labels(stage, index), self.sources[index]
        call = f" in call {self.calls[index] + 1}" if any(self.calls) else ""
        group = f"adapter {source.name}" if source else "the base model"
        return f"{name} with {group if source else 'no adapter'}{call}", group

    def stages(self, info: EngineInfo, reference: Reference) -> list[Stage]:
        calls = groupby(range(len(self.calls)), self.calls.__getitem__)
        return [Stage("", [list(indices) for _, indices in calls])]

    def obstacle(self, info: EngineInfo, inputs: JudgeInputs) -> str | None:
        if "adapter" not in info.features:
            return "the engine takes no adapters with these options"
        return super().obstacle(info, inputs)

    def slots(self, info: EngineInfo) -> Any:
        """How many adapters a batch can hold. A server's own word counts before the spec's."""
        return info.settings.get("max_loras") or (self.spec.lora and self.spec.lora.gpu)

    def situation(self, info: EngineInfo, run: Comparison) -> tuple[bool, str]:
        """Whether the run tested what this task is for, and how that is known."""
        slots = self.slots(info)
        kinds = len(set(self.sources))
        if (info.max_batch_size or kinds) < kinds or (slots or 2) < min(2, kinds - 1):
            step = f"raise max_batch_size or lora.gpu{info.flag('max_loras')}"
            return False, f"the adapters could not share a batch; {step}"
        return True, f"the base model and {kinds - 1} adapters were sent together"

    def coverage(
        self, info: EngineInfo, runs: Mapping[str, Comparison], reference: Reference
    ) -> Coverage:
        found = [self.situation(info, runs[""]), self._difference(reference.rows, runs[""])]
        missed = "; ".join(text for shown, text in found if not shown)
        return Coverage([text for shown, text in found if shown], missed)

    def _difference(self, rows: Rows, run: Comparison) -> tuple[bool, str]:
        """Matching an adapter's reference shows nothing if the base model would match it too."""
        effects: dict[str, list[float]] = {}
        drifts: dict[str, list[float]] = {}
        for source, row, one in zip(self.sources, rows, run.requests, strict=True):
            if source and not (isinstance(source, Seeded) and source.zero):
                effects.setdefault(source.name, []).append(row["effect"][run.evidence_level])
                drifts.setdefault(source.name, []).extend(s.drift for s in one.steps if s.counts)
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
    path = OraclePath.from_row(row, request)
    places = range(0, len(path.tokens), _PROBED)
    one, scored = SamplingConfig(max_new_tokens=1), OutputConfig(logprobs=distance.TOP_K)
    probes = [Request(path.prompt, one, scored, prefix=path.tokens[:at]) for at in places]
    steps = [
        (path.expected[at], output.token_ids[0], output.logprobs[0])
        for at, output in zip(places, oracle.generate(probes), strict=True)
    ]
    return {
        level: round(fmean(distance.drift(*step, level) for step in steps), 5)
        for level in distance.LEVELS
    }
