"""Drift with adapters, in the situations in which engines mix them up."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import cycle, groupby
from statistics import fmean
from typing import Any

from ...core.capabilities import Capabilities
from ...core.generation import Request
from ...core.llm import EngineInfo, Oracle
from ...core.sampling import OutputConfig, SamplingConfig
from ...core.spec import LLMSpec, LoraSlots
from ...formats.prompts import PromptRow
from ...gates import distance
from ..drift.comparison import Comparison
from ..drift.driver import Coverage, Runs, Stage
from ..drift.oracle_paths import OraclePath
from ..drift.prompts import Drift
from ..task import Context, JudgeInputs, Recording, Rows
from .sources import RANK, SLOTS, Seeded, Source, with_room

# A prompt and its adapter. None is the base model.
Ask = tuple[PromptRow, Source | None]
STEPS = 20
# The base model is asked at every so many steps of an adapter's path.
_PROBED = 4
# An engine that ignores an adapter is about as far from it as the base model is.
_NEARER = 2.0
# Of different ranks, and so of different scales.
PAIR = (Seeded("A", 1), Seeded("B", 2, RANK // 2))
# Longer than two blocks of a KV cache in any tokenizer.
_PREFIX = (
    "The ferry to the island leaves twice a day in summer and once a day in winter, if the wind "
    "allows. It carries the post, the milk, a few cars and whoever has business on the other "
    "side. The crossing takes fifty minutes, and the captain, who has made it for thirty years, "
    "still writes each one down in a green notebook with the time, the tide and the weather.\n\n"
)
# Adapter 5 comes back from host memory, and 0, 1 and 2 from disk.
_VISITS = ((0, 1), (2, 3), (4, 5), (0, 1), (5, 2))


class AdapterDrift(Drift):
    """Each of `calls` is one batch, and ends before the next begins."""

    # Faults of the KV cache's blocks are for other workloads.
    needs_crossings = False

    def __init__(self, name: str, calls: Iterable[Iterable[Ask]], room: LoraSlots) -> None:
        asked = [(number, *ask) for number, call in enumerate(calls) for ask in call]
        self.calls, prompts, self.sources = zip(*asked, strict=True)
        super().__init__(prompts, max_new_tokens=STEPS, name=name)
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

    def stages(self, info: EngineInfo, inputs: JudgeInputs) -> list[Stage]:
        calls = groupby(range(len(self.calls)), self.calls.__getitem__)
        return [Stage("", [list(indices) for _, indices in calls])]

    def obstacle(self, info: EngineInfo, inputs: JudgeInputs) -> str | None:
        if "adapter" not in info.features:
            return "the engine takes no adapters with these options"
        return super().obstacle(info, inputs)

    def situation(self, info: EngineInfo, run: Comparison) -> tuple[bool, str]:
        """Whether the run tested what this task is for, and how that is known."""
        # A server's own word counts before the spec's.
        slots: Any = info.settings.get("max_loras") or (self.spec.lora and self.spec.lora.gpu)
        kinds = len(set(self.sources))
        if (info.max_batch_size or kinds) < kinds or (slots or 2) < min(2, kinds - 1):
            step = f"raise max_batch_size or lora.gpu{info.flag('max_loras')}"
            return False, f"the adapters could not share a batch; {step}"
        return True, f"the base model and {kinds - 1} adapters were sent together"

    def coverage(self, info: EngineInfo, runs: Runs, inputs: JudgeInputs) -> Coverage:
        found = [self.situation(info, runs[""]), self._difference(inputs.reference.rows, runs[""])]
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


def together(prompts: Sequence[PromptRow], sources: Sequence[Source]) -> list[list[Ask]]:
    """One call, in which neighbouring rows never have the same adapter."""
    return [[(prompt, source) for prompt in prompts for source in (None, *sources)]]


def nemo(prompts: Sequence[PromptRow]) -> AdapterDrift:
    """The archive of zeros must leave the base model as it is."""
    sources = [Seeded("random", 3, source="nemo"), Seeded("zero", 4, source="nemo", zero=True)]
    return AdapterDrift("lora-nemo", together(prompts, sources), replace(SLOTS, source="nemo"))


class Switching(AdapterDrift):
    """The same prompts with the base model, each adapter in turn, and the first one again."""

    def __init__(
        self, prompts: Sequence[PromptRow], sources: Sequence[Source], room: LoraSlots
    ) -> None:
        prompts = [
            replace(row, prompt=_PREFIX + row.prompt) if isinstance(row.prompt, str) else row
            for row in prompts
        ]
        order = (None, *sources, sources[0])
        super().__init__("lora-switching", [[(p, one) for p in prompts] for one in order], room)

    def situation(self, info: EngineInfo, run: Comparison) -> tuple[bool, str]:
        pairs = zip(self.calls, run.requests, strict=True)
        cached = [one.cached_tokens for call, one in pairs if call == self.calls[-1]]
        if reused := sum(filter(None, cached)):
            return True, f"the adapter that came back reused {reused} tokens of the prefix cache"
        if None in cached:
            return True, "the engine does not tell of a prefix cache, so one may not be tested"
        return True, "the engine reused no prefix, so its prefix cache was not tested"


class Eviction(AdapterDrift):
    """Two adapters a call, as an engine cannot evict those of a request that is still running."""

    def __init__(self, prompts: Sequence[PromptRow]) -> None:
        # Other prompts on each visit, or a prefix cache would spare the adapter most of its work.
        supply = cycle(prompts)
        calls = [
            [(next(supply), Seeded(str(number), 10 + number)) for number in visit * 2]
            for visit in _VISITS
        ]
        super().__init__("lora-eviction", calls, SLOTS)

    def spec_for(self, spec: LLMSpec) -> LLMSpec:
        return with_room(spec, self.room, exactly=True)

    def situation(self, info: EngineInfo, run: Comparison) -> tuple[bool, str]:
        count = len(set(self.sources))
        slots: Any = info.settings.get("max_loras")
        if slots:
            told = f"{count} adapters went through the server's {slots} slots"
            fitted = f"{told}, so none was evicted; give it fewer{info.flag('max_loras')}"
            return (True, told) if slots < count else (False, fitted)
        if Capabilities.of(self.spec).is_server:
            return False, (
                "the server does not report its adapter slots, so nothing shows that an adapter "
                "was evicted; to go without this check, set variants: [mixed, switching]"
            )
        return True, (
            f"{count} adapters of full rank went through {self.room.gpu} GPU and "
            f"{self.room.cpu} CPU slots; engines do not report their evictions"
        )


class Fused(AdapterDrift):
    """Each rank needs its own rows from every part of a fused matrix. The oracle has one rank."""

    def __init__(self, prompts: Sequence[PromptRow]) -> None:
        sources = [replace(source, fused=True) for source in PAIR]
        super().__init__("lora-fused", together(prompts, sources), SLOTS)

    def spec_for(self, spec: LLMSpec) -> LLMSpec:
        return replace(super().spec_for(spec), tp=max(spec.tp, 2))

    def situation(self, info: EngineInfo, run: Comparison) -> tuple[bool, str]:
        return True, f"the fused modules ran at tp={self.spec.tp}, against an unsharded oracle"
