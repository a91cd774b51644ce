"""The base class of every task that is judged by drift. Start reading a drift check here."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from ...core.deployment import Deployment
from ...core.llm import LLM, SEGMENTS, EngineInfo
from ...core.verdict import Finding
from ...gates import distance
from ..task import BaselineCandidate, Context, JudgeInputs, Measurements, Rows, Task
from . import identical, judging, own_noise, refitting, segments
from .check import DriftCheck, evidence_level
from .compare import StepFloors, baseline_requests, compare, stored_floors
from .comparison import StageComparison
from .measure import measure_with_retries, send_along_paths
from .plan import BlockPlan, Coverage, Stage
from .reference import DriftBaseline, DriftReference
from .rules import RULES
from .steps import DriftRun, MeasuredRequest

_Self = TypeVar("_Self", bound="DriftTask")


class DriftTask(Task):
    """A task that compares an engine's next-token probabilities with the oracle's, step by step.

    The runner calls `measure`, then `judge`, and `candidate` if it accepts the run as a baseline.
    A subclass supplies the requests, and may override the methods from `stages` on.
    """

    gate = "drift"
    rules = RULES
    # Whether a pass needs decodes that cross a KV cache block. A task that does not has conditions
    # of its own, in `coverage`. Such decodes are long, so their re-anchoring has a token budget.
    needs_crossings = False
    # Whether the reference has a noise floor for each single step, from several healthy runs.
    envelope = True
    # Whether the engine's own prefill stands in for the oracle.
    against_own_prefill = False
    # The share of the check's false-alarm probability that the drift rules may use.
    drift_alpha_share = 1.0
    # The model and configuration that the task was bound to.
    deployment: Deployment | None = None

    def bind(self: _Self, context: Context) -> _Self:
        """Return a prepared copy of the task that remembers the context's deployment."""
        bound = super().bind(context)
        bound.deployment = context.deployment
        return bound

    def obstacle(self, info: EngineInfo, inputs: JudgeInputs) -> str | None:
        """Return why the engine's outputs are too poor to be judged by drift, or None.

        It must report its token ids, and at least as many logprobs as its baseline had.
        """
        if "token_ids" not in info.features:
            return "the engine does not report which tokens it chose; use the similarity suite"
        available = evidence_level(info)
        needed = evidence_level(info, inputs.baseline)
        if needed not in distance.levels_within(available):
            return (
                f"the engine gives fewer logprobs ({available}) than its baseline had ({needed}); "
                "restore them, or accept a new baseline"
            )
        return None

    def set_up(self, measured: Measurements, inputs: JudgeInputs) -> DriftCheck:
        """Parse the reference and the baseline, and bundle them with the facts about the engine.

        Only those facts are read from `measured`, so it need not have an output yet.
        """
        requests = self.planned(inputs.reference)
        alpha = inputs.alpha * self.drift_alpha_share
        alpha -= segments.reserved_alpha(measured.info, alpha)
        return DriftCheck(
            task=self,
            info=measured.info,
            is_moe=measured.shape.is_moe,
            inputs=inputs,
            requests=requests,
            reference=DriftReference.parse(inputs.reference, requests),
            baseline=DriftBaseline.parse(inputs.baseline) if inputs.baseline else None,
            alpha=alpha - refitting.reserved_alpha(self, measured.info, alpha),
        )

    def measure(self, llm: LLM, inputs: JudgeInputs) -> DriftRun:
        """Send every stage's requests to the engine, and return the steps that it generated.

        A stage that fails only by an outlier is sent again. If KV cache blocks or recurrent chunks
        are larger than the task was planned for, a plan for that size may be measured too.
        """
        check = self.set_up(Measurements.of(llm, inputs, None), inputs)
        run = measure_with_retries(llm, check)
        return replace(run, refitted=refitting.measure(llm, check, run))

    def judge(self, measured: Measurements, inputs: JudgeInputs) -> list[Finding]:
        """Compare the measured steps with the reference, and return the drift rules' findings."""
        check = self.set_up(measured, inputs)
        findings = judging.judge_run(check, measured.output)
        findings = segments.with_segment_findings(check, measured.output, findings)
        return refitting.with_refitted_findings(check, measured.output, findings)

    def candidate(self, measured: Measurements, inputs: JudgeInputs) -> BaselineCandidate:
        """Return the run as it would be stored as a baseline, with any objections to that.

        Of a stage that was sent twice, the retry is stored.
        """
        check = self.set_up(measured, inputs)
        run: DriftRun = measured.output
        rows: list[Mapping[str, Any]] = []
        objections = []
        last_tries = {**run.stages, **run.retries}
        for stage in check.stages:
            comparison = compare(check, stage, last_tries[stage.name], run.texts)
            rows += self.baseline_rows(check, stage, comparison)
            objections += judging.objections(comparison, measured.bits)
        facts: dict[str, Any] = {"evidence": evidence_level(measured.info)}
        if facts["evidence"] != "tokens":
            facts[identical.FACT] = identical.checksums_of(last_tries)
        if SEGMENTS in measured.info.features:
            [requests] = last_tries.values()
            facts[segments.FACT] = list(map(segments.errors_of, requests))
        return BaselineCandidate(rows, facts, objections)

    # The hooks.

    def stages(self, info: EngineInfo, inputs: JudgeInputs) -> list[Stage]:
        """Return the stages in which to send the requests. By default, all are in one batch."""
        return [Stage("", [range(len(self.planned(inputs.reference)))])]

    @abstractmethod
    def labels(self, stage: Stage, index: int) -> tuple[str, str]:
        """Return the name by which messages refer to a request, and the name of its group.

        A group, such as one adapter's requests, may have a fault of its own. "" means no group.
        """

    def fits(self, info: EngineInfo, index: int) -> bool:
        """Return whether a request is short enough to be sent to the engine. By default it is."""
        return True

    def coverage(
        self, info: EngineInfo, comparisons: Mapping[str, StageComparison], inputs: JudgeInputs, /
    ) -> Coverage:
        """Return whether the run reached the situation that this task is meant to test.

        `comparisons` has each stage's first try, by name. By default there is no such condition.
        """
        return Coverage()

    def notes(self, info: EngineInfo) -> list[str]:
        """Return lines for the verdict on how the plan suits this engine. By default, none."""
        return []

    def block_plan(self) -> BlockPlan | None:
        """Return how the plan depends on the KV cache block size, or by default None."""
        return None

    def send(self, llm: LLM, check: DriftCheck, stage: Stage) -> Sequence[MeasuredRequest]:
        """Send one stage's requests, and return their steps along the oracle's paths."""
        return send_along_paths(llm, check, stage)

    def noise_floors(
        self, check: DriftCheck, stage: Stage, requests: Sequence[MeasuredRequest]
    ) -> list[StepFloors]:
        """Return the noise floors of each of a stage's requests, from the reference or baseline."""
        return stored_floors(check, stage)

    def with_own_noise(
        self, stage: Stage, comparison: StageComparison, first_tries: Mapping[str, StageComparison]
    ) -> StageComparison:
        """Return a stage's comparison with the engine's own noise, which may lower its margin.

        By default that is the drift of the stage's control, if it names one. `first_tries` has
        each stage's first try, by name.
        """
        if stage.control is None:
            return comparison
        return own_noise.against_stage(comparison, stage.control, first_tries[stage.control])

    def baseline_rows(self, check: DriftCheck, stage: Stage, comparison: StageComparison) -> Rows:
        """Return the rows that a baseline stores for one stage: each request's drift by step."""
        return [request.to_row() for request in baseline_requests(check, stage, comparison)]
