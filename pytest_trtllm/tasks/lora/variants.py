"""Drift checks with LoRA adapters, in the situations in which engines mix adapters up."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, cycle, groupby
from statistics import fmean
from typing import Any

from ...core.capabilities import Capabilities
from ...core.generation import GenerationOutput, Request
from ...core.llm import EngineInfo, Oracle
from ...core.sampling import OutputConfig, SamplingConfig
from ...core.spec import LLMSpec, LoraSlots
from ...formats.prompts import PromptRow
from ...gates import distance
from ..drift.comparison import StageComparison
from ..drift.oracle_paths import OraclePath
from ..drift.plan import Coverage, Stage
from ..drift.prompts import Drift
from ..task import Context, JudgeInputs, Recording
from .sources import RANK, SLOTS, AdapterSource, SeededAdapter, with_slots

STEPS = 20
# Of different ranks, and so of different scales.
SEEDED_PAIR = (SeededAdapter("A", 1), SeededAdapter("B", 2, RANK // 2))
# The base model is compared with an adapter at every so many steps of the adapter's output.
_EFFECT_STRIDE = 4
# The base model must be this many times as far from an adapter's reference as the engine is. An
# engine that ignores the adapter is about as far as the base model.
_MIN_EFFECT_RATIO = 2.0
# Longer than two blocks of a KV cache in any tokenizer.
_PREFIX = (
    "The ferry to the island leaves twice a day in summer and once a day in winter, if the wind "
    "allows. It carries the post, the milk, a few cars and whoever has business on the other "
    "side. The crossing takes fifty minutes, and the captain, who has made it for thirty years, "
    "still writes each one down in a green notebook with the time, the tide and the weather.\n\n"
)
# The adapters of each batch. Adapter 5 comes back from host memory, and 0, 1 and 2 from disk.
_EVICTION_BATCHES = ((0, 1), (2, 3), (4, 5), (0, 1), (5, 2))


@dataclass(frozen=True)
class AdapterPrompt:
    """A prompt, and the adapter to run it with. A `source` of None is the base model."""

    row: PromptRow
    source: AdapterSource | None


@dataclass(frozen=True)
class Precondition:
    """Whether a run met a condition without which a pass would mean nothing, and the evidence."""

    is_met: bool
    evidence: str


class AdapterDrift(Drift):
    """A drift check whose requests use LoRA adapters.

    Each of `batches` ends before the next begins. `slots` is the room for adapters that the engine
    gets, unless the user has set their own.
    """

    # Faults of the KV cache's blocks are for other workloads.
    needs_crossings = False
    # Naming a wrong adapter sends prompts as token ids.
    takes_files = False

    def __init__(
        self, name: str, batches: Iterable[Iterable[AdapterPrompt]], slots: LoraSlots
    ) -> None:
        numbered = [(number, prompt) for number, batch in enumerate(batches) for prompt in batch]
        super().__init__([prompt.row for _, prompt in numbered], max_new_tokens=STEPS, name=name)
        # These two have an entry for each request.
        self.batch_numbers = [number for number, _ in numbered]
        self.sources = [prompt.source for _, prompt in numbered]
        self.slots = slots

    def spec_for(self, spec: LLMSpec) -> LLMSpec:
        """Return the user's spec with this task's LoRA slots, unless it has suitable ones."""
        return with_slots(spec, self.slots)

    def prepare(self, context: Context) -> None:
        """Find or generate each adapter's files, and attach them to the requests."""
        adapters = {source: source.resolve(context) for source in set(self.sources) if source}
        self.spec = context.deployment.spec
        self.requests = [
            replace(request, adapter=adapters[source] if source else None)
            for request, source in zip(self.requests, self.sources, strict=True)
        ]
        super().prepare(context)

    def record(self, oracle: Oracle) -> Recording:
        """Record a drift reference, adding how far the base model is from each adapter's output."""
        recording = super().record(oracle)
        rows = list(recording.rows)
        paths = {
            index: OraclePath.from_row(rows[index], request)
            for index, request in enumerate(self.requests)
            if request.adapter
        }
        # One call lets the oracle batch them. Paths that begin alike have requests in common.
        requests = list(dict.fromkeys(chain.from_iterable(map(_base_requests, paths.values()))))
        base_outputs = dict(zip(requests, oracle.generate(requests), strict=True))
        for index, path in paths.items():
            rows[index] = {**rows[index], "effect": _adapter_effect(path, base_outputs)}
        return replace(recording, rows=rows)

    def labels(self, stage: Stage, index: int) -> tuple[str, str]:
        """Return a request's name, with its adapter and batch, and its adapter as its group."""
        name, _ = super().labels(stage, index)
        source = self.sources[index]
        if source:
            name, group = f"{name} with adapter {source.name}", f"adapter {source.name}"
        else:
            name, group = f"{name} with no adapter", "the base model"
        if max(self.batch_numbers) > 0:
            name += f" in call {self.batch_numbers[index] + 1}"
        return name, group

    def stages(self, info: EngineInfo, inputs: JudgeInputs) -> list[Stage]:
        """Return a single stage, which sends this task's batches one after another."""
        batches = groupby(range(len(self.batch_numbers)), self.batch_numbers.__getitem__)
        return [Stage("", [list(indices) for _, indices in batches])]

    def obstacle(self, info: EngineInfo, inputs: JudgeInputs) -> str | None:
        """Return a message if the engine takes no adapters, or cannot be judged by drift."""
        if "adapter" not in info.features:
            return "the engine takes no adapters with these options"
        return super().obstacle(info, inputs)

    def coverage(
        self, info: EngineInfo, comparisons: Mapping[str, StageComparison], inputs: JudgeInputs
    ) -> Coverage:
        """Return whether the run reached this variant's situation, with adapters that matter."""
        comparison = comparisons[""]
        effects = [row.get("effect", {}) for row in inputs.reference.rows]
        conditions = [self.situation(info, comparison), self._adapters_matter(effects, comparison)]
        met = [condition.evidence for condition in conditions if condition.is_met]
        missed = [condition.evidence for condition in conditions if not condition.is_met]
        return Coverage(met, "; ".join(missed))

    @abstractmethod
    def situation(self, info: EngineInfo, comparison: StageComparison) -> Precondition:
        """Return whether the run put the engine into the situation that this variant tests."""

    def _adapters_matter(
        self, effects: Sequence[Mapping[str, float]], comparison: StageComparison
    ) -> Precondition:
        """Return whether the engine fits each adapter's reference far better than the base model.

        Matching a reference shows nothing if the base model would match it too. `effects` has the
        base model's drift from it for each request, by level of evidence.
        """
        base_drifts: dict[str, list[float]] = {}
        engine_drifts: dict[str, list[float]] = {}
        for source, effect, request in zip(self.sources, effects, comparison.requests, strict=True):
            if source is None or (isinstance(source, SeededAdapter) and source.zero):
                continue
            base_drifts.setdefault(source.name, []).append(effect[comparison.evidence_level])
            counted = [step.drift for step in request.steps if step.counts]
            engine_drifts.setdefault(source.name, []).extend(counted)
        ratio, name = min(
            (fmean(drifts) / (fmean(engine_drifts[name] or [1.0]) + distance.EPSILON), name)
            for name, drifts in base_drifts.items()
        )
        if ratio >= _MIN_EFFECT_RATIO:
            evidence = f"at least {ratio:.1f}x nearer to each adapter than the base model is"
            return Precondition(True, evidence)
        return Precondition(
            False,
            f"the engine is only {ratio:.1f}x nearer to the adapter {name} than the base model "
            f"is, of {_MIN_EFFECT_RATIO:g}x needed, so it may be ignoring it; use prompts that the "
            "adapter was trained for, or a finer dtype",
        )


def _base_requests(path: OraclePath) -> list[Request]:
    """Return requests for the base model's next token, at every few steps of an adapter's path."""
    positions = range(0, len(path.tokens), _EFFECT_STRIDE)
    one_token, top_k = SamplingConfig(max_new_tokens=1), OutputConfig(logprobs=distance.TOP_K)
    return [Request(path.prompt, one_token, top_k, prefix=path.tokens[:n]) for n in positions]


def _adapter_effect(
    path: OraclePath, base_outputs: Mapping[Request, GenerationOutput]
) -> dict[str, float]:
    """Return the mean drift of the base model from an adapter's output, by level of evidence.

    That is the drift of an engine that ignored the adapter. `base_outputs` has the output of each
    of the path's `_base_requests`.
    """
    outputs = {len(request.prefix): base_outputs[request] for request in _base_requests(path)}
    effect = {}
    for level in distance.LEVELS:
        drifts = [
            distance.drift(path.expected[position], output.token_ids[0], output.logprobs[0], level)
            for position, output in outputs.items()
        ]
        effect[level] = round(fmean(drifts), 5)
    return effect


class Mixed(AdapterDrift):
    """Sends each prompt with the base model and with every adapter, all in one batch.

    Neighbouring rows of the batch never have the same adapter.
    """

    def __init__(
        self,
        prompts: Sequence[PromptRow],
        sources: Sequence[AdapterSource],
        slots: LoraSlots,
        name: str = "lora-mixed",
    ) -> None:
        batch = [AdapterPrompt(row, source) for row in prompts for source in (None, *sources)]
        super().__init__(name, [batch], slots)

    def situation(self, info: EngineInfo, comparison: StageComparison) -> Precondition:
        """Return whether the engine's batch size and LoRA slots let the adapters share a batch."""
        # What a server reports counts before the spec.
        gpu_slots: Any = info.settings.get("max_loras")
        if not gpu_slots and self.spec.lora:
            gpu_slots = self.spec.lora.gpu
        adapters = len(set(self.sources)) - 1
        batch_is_too_small = info.max_batch_size and info.max_batch_size < adapters + 1
        has_too_few_slots = gpu_slots and gpu_slots < min(2, adapters)
        if batch_is_too_small or has_too_few_slots:
            advice = f"raise max_batch_size or lora.gpu{info.flag('max_loras')}"
            return Precondition(False, f"the adapters could not share a batch; {advice}")
        return Precondition(True, f"the base model and {adapters} adapters were sent together")


class Nemo(Mixed):
    """Mixes the base model with two adapters in NeMo's format: a random one, and one of zeros.

    The one of zeros must leave the base model as it is.
    """

    def __init__(self, prompts: Sequence[PromptRow]) -> None:
        sources = [
            SeededAdapter("random", 3, source="nemo"),
            SeededAdapter("zero", 4, source="nemo", zero=True),
        ]
        super().__init__(prompts, sources, replace(SLOTS, source="nemo"), "lora-nemo")


class Fused(Mixed):
    """Mixes adapters for fused modules, such as QKV, under tensor parallelism.

    Each rank needs its own rows from every part of a fused matrix. The oracle is not sharded.
    """

    def __init__(self, prompts: Sequence[PromptRow]) -> None:
        sources = [replace(source, fused=True) for source in SEEDED_PAIR]
        super().__init__(prompts, sources, SLOTS, "lora-fused")

    def spec_for(self, spec: LLMSpec) -> LLMSpec:
        """Return the user's spec with LoRA slots, and a tensor-parallel size of at least two."""
        return replace(super().spec_for(spec), tp=max(spec.tp, 2))

    def situation(self, info: EngineInfo, comparison: StageComparison) -> Precondition:
        """Return that the situation was reached, as this task's engine is always sharded."""
        evidence = f"the fused modules ran at tp={self.spec.tp}, against an unsharded oracle"
        return Precondition(True, evidence)


class Switching(AdapterDrift):
    """Sends the same prompts with the base model, each adapter in turn, and the first one again.

    Text prompts get a long prefix, so that a prefix cache which ignores the adapter shows.
    """

    def __init__(
        self, prompts: Sequence[PromptRow], sources: Sequence[AdapterSource], slots: LoraSlots
    ) -> None:
        rows = [
            replace(row, prompt=_PREFIX + row.prompt) if isinstance(row.prompt, str) else row
            for row in prompts
        ]
        order = (None, *sources, sources[0])
        batches = [[AdapterPrompt(row, source) for row in rows] for source in order]
        super().__init__("lora-switching", batches, slots)

    def situation(self, info: EngineInfo, comparison: StageComparison) -> Precondition:
        """Return that the situation was reached, and whether the last batch hit a prefix cache."""
        cached_tokens = [
            request.cached_tokens
            for number, request in zip(self.batch_numbers, comparison.requests, strict=True)
            if number == self.batch_numbers[-1]
        ]
        reused = sum(count or 0 for count in cached_tokens)
        if reused:
            evidence = f"the adapter that came back reused {reused} tokens of the prefix cache"
        elif None in cached_tokens:
            evidence = "the engine does not report prefix cache hits, so a cache may not be tested"
        else:
            evidence = "the engine reused no prefix, so its prefix cache was not tested"
        return Precondition(True, evidence)


class Eviction(AdapterDrift):
    """Cycles more adapters through the engine than it has slots for, and brings some back.

    Each batch has two adapters, as an engine cannot evict those of a request that is still running.
    """

    def __init__(self, prompts: Sequence[PromptRow]) -> None:
        # Other prompts on each visit, or a prefix cache would spare the adapter most of its work.
        rows = cycle(prompts)
        batches = [
            [AdapterPrompt(next(rows), SeededAdapter(str(n), seed=10 + n)) for n in numbers * 2]
            for numbers in _EVICTION_BATCHES
        ]
        super().__init__("lora-eviction", batches, SLOTS)

    def spec_for(self, spec: LLMSpec) -> LLMSpec:
        """Return the user's spec with this task's few LoRA slots, even if it has its own."""
        return with_slots(spec, self.slots, exactly=True)

    def situation(self, info: EngineInfo, comparison: StageComparison) -> Precondition:
        """Return whether the engine is known to have had fewer LoRA slots than adapters."""
        adapters = len(set(self.sources))
        server_slots: Any = info.settings.get("max_loras")
        if server_slots:
            evidence = f"{adapters} adapters went through the server's {server_slots} slots"
            if server_slots < adapters:
                return Precondition(True, evidence)
            advice = f"give it fewer{info.flag('max_loras')}"
            return Precondition(False, f"{evidence}, so none was evicted; {advice}")
        if Capabilities.of(self.spec).is_server:
            return Precondition(
                False,
                "the server does not report its adapter slots, so nothing shows that an adapter "
                "was evicted; to go without this check, set variants: [mixed, switching]",
            )
        return Precondition(
            True,
            f"{adapters} adapters of full rank went through {self.slots.gpu} GPU and "
            f"{self.slots.cpu} CPU slots; engines do not report their evictions",
        )
