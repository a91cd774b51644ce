"""Having a task measure an engine, and then judge those measurements."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from ..core.llm import LLM
from ..core.verdict import HARD_FAILURE, INCONCLUSIVE, NOTICE, Finding, Verdict
from ..gates.rules import decide, of_kind
from ..tasks.task import BaselineCandidate, JudgeInputs, Measurements, Task


@dataclass(frozen=True)
class CheckRun:
    """A task's finished measurements of an engine, and what they are to be compared with.

    Nothing here calls the engine, so the same measurements can be judged against other inputs.
    """

    task: Task
    measured: Measurements
    inputs: JudgeInputs

    @cached_property
    def obstacle(self) -> str | None:
        """Why the task cannot run on this engine at all, or None if it can."""
        return self.task.obstacle(self.measured.info, self.inputs)

    @cached_property
    def findings(self) -> list[Finding]:
        """What the task's rules find in the measurements, followed by the task's notices.

        If the task could not run, one inconclusive finding takes the place of its rules'.
        """
        if self.obstacle:
            findings = [Finding(self.obstacle, self.measured.info.notes, INCONCLUSIVE, "obstacle")]
        else:
            findings = self.task.judge(self.measured, self.inputs)
        return [*findings, *(Finding(notice, kind=NOTICE) for notice in self.task.notices)]

    def verdict(self) -> Verdict:
        """Return the verdict that the task's own findings give, without the checker's additions."""
        return decide(self.task.gate, self.findings)

    def candidate(self) -> BaselineCandidate | None:
        """Return the measurements in the form of a baseline, or None if they cannot be one.

        They cannot if the task did not run, had a hard failure, or has no baselines.
        """
        if self.obstacle or of_kind(self.findings, HARD_FAILURE):
            return None
        return self.task.candidate(self.measured, self.inputs)


@dataclass(frozen=True)
class EarlyRun:
    """A run that another check needed before its own test began, with what it cost."""

    run: CheckRun
    tokens: int
    seconds: float


def examine(llm: LLM, task: Task, inputs: JudgeInputs) -> CheckRun:
    """Have the task measure the engine, and return the measurements ready to be judged.

    Nothing is sent to an engine that the task says it cannot run on.
    """
    unmeasured = CheckRun(task, Measurements.of(llm, inputs, None), inputs)
    if unmeasured.obstacle:
        return unmeasured
    output = task.measure(llm, inputs)
    return CheckRun(task, replace(unmeasured.measured, output=output), inputs)
