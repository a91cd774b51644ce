"""The one driver of the drift gate. A task gives it a plan: requests, sent in stages.

Each stage is judged on its own. So a fault of one is not diluted by the others, and a request that
is sent twice is never counted as two pieces of evidence.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from ...core.deployment import Deployment
from ...core.generation import Logprobs, Request
from ...core.llm import LLM, EngineInfo
from ...core.verdict import INCONCLUSIVE, NOTICE, Finding
from ...gates import distance
from ...gates.outliers import REROUTED
from ...gates.rules import note
from ...store.references import Reference
from ..task import BaselineCandidate, Context, JudgeInputs, Measurements, Rows, Task
from . import judging, original, original_weights, signatures
from .anchoring import decode_with_reanchoring
from .comparison import Comparison, StoredGaps
from .direction import packed
from .explanation import most_moved
from .oracle_paths import OraclePath, pack_drift, unpack_drift
from .rules import CROSSINGS, RULES
from .steps import ComparedRequest, MeasuredRequest, MeasuredStep, Step, ratio

ROUNDS = 4
# A baseline must cover the steps that later runs will reach.
ACCEPT_ROUNDS = 4 * ROUNDS
# Late rounds buy few steps for many tokens, so a check stops at the larger of these.
TOKENS, _SPARE = 1000, 1.15
# By position, a request's floor and its noise.
Floors = tuple[Sequence[float | None], Sequence[float | None]]
Runs = Mapping[str, Comparison]
_Self = TypeVar("_Self", bound="DriftTask")
_ACCEPTED = "held against the accepted baseline"
_BASELINE_WITHOUT_LOGPROBS = Finding(
    "the baseline was accepted without logprobs, so only tokens were compared although the engine "
    "now gives logprobs; to use them, run a version that you trust with --trtllm-accept",
    kind=NOTICE,
)
_BASELINE_WITHOUT_DIRECTION = Finding(
    "the baseline was accepted before its reference had signatures, so small faults can be neither "
    "seen nor named; run a version that you trust with --trtllm-accept",
    kind=NOTICE,
)


@dataclass(frozen=True)
class Stage:
    """Each of `batches` indexes requests that are sent together, and ends before the next begins.

    The first `given` of the oracle's tokens join each prompt. `ballast` only takes up room. `sign`
    is what it points to if this stage fails while one with no sign passes.
    """

    name: str
    batches: Sequence[Sequence[int]]
    given: int = 0
    sign: str = ""
    ballast: Sequence[Request] = ()

    @property
    def indices(self) -> list[int]:
        return [index for batch in self.batches for index in batch]


@dataclass(frozen=True)
class Run:
    """The requests by stage, and the text of each token that a message may name."""

    stages: Mapping[str, Sequence[MeasuredRequest]]
    texts: Mapping[int, str]


@dataclass(frozen=True)
class Coverage:
    """How far a run got into its situation. `missed` is why it cannot pass."""

    notes: Sequence[str] = ()
    missed: str | None = None

    def around(self, findings: Sequence[Finding]) -> list[Finding]:
        missed = [Finding(self.missed, kind=INCONCLUSIVE, rule="coverage")] if self.missed else []
        return [*missed, *findings, note(*self.notes)]


class DriftTask(Task):
    """Unless it `needs_crossings`, a task's `coverage` has conditions of its own for a pass."""

    gate = "drift"
    rules = RULES
    needs_crossings = False
    # Whether the reference has a floor for each single step.
    envelope = True
    # Whether the engine's own prefill stands in for the oracle.
    against_own_prefill = False
    # What the task was bound to.
    deployment: Deployment | None = None

    def bind(self: _Self, context: Context) -> _Self:
        bound = super().bind(context)
        bound.deployment = context.deployment
        return bound

    def stages(self, info: EngineInfo, inputs: JudgeInputs) -> list[Stage]:
        return [Stage("", [range(len(self.planned(inputs.reference)))])]

    @abstractmethod
    def labels(self, stage: Stage, index: int) -> tuple[str, str]:
        """A request's name, and what it shares with some others if a fault may be of that alone."""

    def fits(self, info: EngineInfo, index: int) -> bool:
        return True

    def coverage(self, info: EngineInfo, runs: Runs, inputs: JudgeInputs) -> Coverage:
        return Coverage()

    def obstacle(self, info: EngineInfo, inputs: JudgeInputs) -> str | None:
        if "token_ids" not in info.features:
            return "the engine does not tell which tokens it chose; use the similarity suite"
        given, needed = evidence_level(info), evidence_level(info, inputs.baseline)
        if needed not in distance.levels_within(given):
            return (
                f"the engine gives fewer logprobs ({given}) than its baseline had ({needed}); "
                "restore them, or accept a new baseline"
            )
        return None

    def measure(self, llm: LLM, inputs: JudgeInputs, repeat: str) -> Run:
        plan = [s for s in self.stages(llm.info, inputs) if repeat in ("", _again(s))]
        found = {stage.name: self.send(llm, stage, inputs) for stage in plan}
        steps = (step for requests in found.values() for one in requests for step in one.steps)
        tokens = {token for s in steps for token in (s.wanted, s.token, most_moved(s))}
        return Run(found, llm.token_texts(tokens))

    def send(self, llm: LLM, stage: Stage, inputs: JudgeInputs) -> Sequence[MeasuredRequest]:
        planned, rows = self.planned(inputs.reference), inputs.reference.rows
        rounds = ACCEPT_ROUNDS if inputs.accepting else ROUNDS
        limited = self.needs_crossings and not inputs.accepting
        probed = bool(inputs.reference.signatures.get("numbers"))
        found: dict[int, MeasuredRequest] = {}
        for batch in stage.batches:
            sent = [index for index in batch if self.fits(llm.info, index)]
            paths = [OraclePath.from_row(rows[i], planned[i]).after(stage.given) for i in sent]
            steps, asked = sum(len(path.tokens) for path in paths), [planned[i] for i in sent]
            budget = max(TOKENS, round(_SPARE * steps)) if limited else None
            each = decode_with_reanchoring(llm, asked, paths, rounds, budget, stage.ballast, probed)
            found |= dict(zip(sent, each, strict=True))
        return [found.get(index, MeasuredRequest()) for index in stage.indices]

    def judge(self, measured: Measurements, inputs: JudgeInputs) -> list[Finding]:
        info, plan = measured.info, self.stages(measured.info, inputs)
        inputs = replace(inputs, alpha=inputs.alpha / len(plan))
        runs = {stage.name: self.compared(measured, stage, inputs) for stage in plan}
        findings = {s.name: self._judge_stage(measured, s, runs[s.name], inputs) for s in plan}
        combined = judging.combined(findings, {stage.name: stage.sign for stage in plan})
        weak = note(*info.notes) if evidence_level(info) != "top-k" else note()
        return [*self.coverage(info, runs, inputs).around(combined), weak]

    def _judge_stage(
        self, measured: Measurements, stage: Stage, first: Comparison, inputs: JudgeInputs
    ) -> list[Finding]:
        again = _again(stage)
        second = self.compared(measured, stage, inputs, again) if again in measured.runs else None
        found = judging.judge(first, second, self.rules)
        found = [replace(one, repeat=one.repeat and again) for one in found]
        if not inputs.baseline:
            return found
        # The oracle never moves, so small accepted steps stay visible as a sum.
        plain = self.compared(measured, stage, replace(inputs, baseline=None))
        total = f"{ratio(plain.steps):.2f}x what {plain.precision.lowest} rounding explains"
        found.append(note(_ACCEPTED + f"; in all, {total}" * plain.has_floor))
        if first.evidence_level == "tokens" and plain.evidence_level != "tokens":
            found.append(_BASELINE_WITHOUT_LOGPROBS)
        elif first.gaps.baseline_residuals:
            found.append(_BASELINE_WITHOUT_DIRECTION)
        return found

    def floors(
        self, info: EngineInfo, stage: Stage, run: Run, inputs: JudgeInputs
    ) -> Iterator[Floors]:
        """For each of the stage's requests."""
        level, accepted = evidence_level(info, inputs.baseline), inputs.baseline
        own = [r for r in accepted.rows if r.get("stage", "") == stage.name] if accepted else []
        for at, row in enumerate(inputs.reference.rows[index] for index in stage.indices):
            unknown = dict.fromkeys(distance.LEVELS, [0] * len(row["ids"]))
            levels = row["floors"].get(info.precision.lowest) or unknown
            floor, noise = (levels[name][stage.given :] for name in (level, "top-k"))
            yield unpack_drift(own[at]["drift"][level] if accepted else floor), unpack_drift(noise)

    def compared(
        self, measured: Measurements, stage: Stage, inputs: JudgeInputs, repeat: str = ""
    ) -> Comparison:
        info, run = measured.info, measured.runs[repeat]
        dtype, level = info.precision.lowest, evidence_level(info, inputs.baseline)
        requests, tipped = [], None
        floors = self.floors(info, stage, run, inputs)
        for index, one, own in zip(stage.indices, run.stages[stage.name], floors, strict=True):
            tipped = signatures.rerouted(inputs.reference, index, dtype)
            steps = [_step(step, level, own, (tipped or [])[stage.given :]) for step in one.steps]
            if originals := original_weights.logprobs(inputs.reference, index)[stage.given :]:
                steps = [_with_original(step, originals[step.position], level) for step in steps]
            name, group = self.labels(stage, index)
            requests.append(ComparedRequest(**vars(one) | {"steps": steps}, name=name, group=group))
        direction = signatures.direction(requests, inputs, dtype, level, self)
        original_alpha = 0.0
        if original_weights.are_recorded(inputs.reference):
            original_alpha = original.ALPHA_SHARE * inputs.alpha
        return Comparison(
            requests,
            info.precision,
            level,
            # The direction is a fourth test beside the three of the size.
            (inputs.alpha - original_alpha) * (0.75 if direction else 1),
            has_floor=all(dtype in row["floors"] for row in inputs.reference.rows),
            has_baseline=inputs.baseline is not None,
            against_own_prefill=self.against_own_prefill,
            envelope=self.envelope and inputs.baseline is None,
            texts=run.texts,
            crossings=min(CROSSINGS, max(1, len(requests) // 4)) * self.needs_crossings,
            block_size_known=info.block_size_known,
            is_moe=measured.shape.is_moe and not tipped,
            direction=direction,
            original_alpha=original_alpha,
            gaps=self._stored_gaps(measured, inputs),
        )

    def _stored_gaps(self, measured: Measurements, inputs: JudgeInputs) -> StoredGaps:
        """Return what the reference and the baseline lack that this check could have used."""
        reference, baseline = inputs.reference, inputs.baseline
        if self.against_own_prefill:
            return StoredGaps()
        is_unsigned = signatures.lack_dtype(reference, measured.info.precision.lowest)
        uses_direction = self.probed and evidence_level(measured.info, baseline) != "tokens"
        has_probes = bool(reference.signatures.get("numbers"))
        is_simulated = bool(reference.facts.get("simulated"))
        lacks_residuals = baseline is not None and "residual" not in baseline.rows[0]
        lacks_original = self.deployment is not None and original_weights.are_missing(
            self, reference, self.deployment
        )
        return StoredGaps(
            signatures=uses_direction and is_unsigned,
            baseline_residuals=uses_direction and has_probes and lacks_residuals,
            near_ties=measured.shape.is_moe and is_unsigned and not is_simulated,
            # Without simulated rounding in the floor, the size of the drift shows the original.
            original=lacks_original and is_simulated,
        )

    def candidate(self, measured: Measurements, inputs: JudgeInputs) -> BaselineCandidate:
        rows, objections = list[Any](), []
        for stage in self.stages(measured.info, inputs):
            latest = _again(stage) if _again(stage) in measured.runs else ""
            run = self.compared(measured, stage, inputs, latest)
            rows += self.baseline_rows(stage, run, inputs)
            objections += judging.objections(run, measured.bits)
        return BaselineCandidate(rows, {"evidence": evidence_level(measured.info)}, objections)

    def baseline_rows(self, stage: Stage, run: Comparison, inputs: JudgeInputs) -> Rows:
        rows = []
        for at, (index, one) in enumerate(zip(stage.indices, run.requests, strict=True)):
            unreached = len(inputs.reference.rows[index]["ids"]) - stage.given - len(one.steps)
            drifts = {
                level: pack_drift([_drift(step, level) for step in one.steps] + [None] * unreached)
                for level in distance.levels_within(run.evidence_level)
            }
            row: dict[str, Any] = {"drift": drifts, **({"stage": stage.name} if stage.name else {})}
            if run.direction:
                row["residual"] = packed(run.direction.residuals.values[at])
            rows.append(row)
        return rows


def evidence_level(info: EngineInfo, baseline: Reference | None = None) -> str:
    """A run is judged at its baseline's."""
    own = distance.level_of(info.best_logprobs(distance.TOP_K))
    return baseline.facts["evidence"] if baseline else own


def _again(stage: Stage) -> str:
    return f"{stage.name} again"


def _drift(step: MeasuredStep, level: str) -> float | None:
    known = level == "tokens" or (step.actual and distance.is_finite(step.actual, step.token))
    if not known or not step.expected:
        return None
    return distance.drift(step.expected, step.token, step.actual, level)


def _with_original(step: Step, expected: Logprobs, level: str) -> Step:
    """Return the step with its drift from `expected`, the logprobs of an export's original."""
    return replace(step, original_drift=_drift(replace(step, expected=expected), level) or 0.0)


def _step(step: MeasuredStep, level: str, floors: Floors, tipped: Sequence[float]) -> Step:
    drift, (floor, noise) = _drift(step, level), (each[step.position] for each in floors)
    return Step(
        **vars(step),
        drift=drift or 0.0,
        floor=floor or 0.0,
        noise=max(noise or 0.0, floor or 0.0),
        counts=floor is not None and drift is not None,
        rerouted=REROUTED * tipped[step.position] if tipped else 0.0,
    )
