"""Measure, judge, and measure more for as long as a finding asks for that."""

from __future__ import annotations

import inspect
from dataclasses import dataclass, replace
from functools import cached_property

from ..core.llm import LLM
from ..core.verdict import HARD_FAILURE, INCONCLUSIVE, NOTICE, Finding, Verdict
from ..gates.rules import decide, deciding, of_kind
from ..tasks.task import BaselineCandidate, JudgeInputs, Measurements, Task


@dataclass(frozen=True)
class Examination:
    """Nothing here needs the engine any more."""

    task: Task
    measured: Measurements
    inputs: JudgeInputs

    @cached_property
    def findings(self) -> list[Finding]:
        task, info = self.task, self.measured.info
        if reason := task.obstacle(info, self.inputs):
            found = [Finding(reason, info.notes, INCONCLUSIVE, "obstacle")]
        elif not self.measured.runs:
            found = [Finding("nothing was measured", kind=INCONCLUSIVE, repeat="")]
        else:
            found = task.judge(self.measured, self.inputs)
        return [*found, *(Finding(notice, kind=NOTICE) for notice in task.notices)]

    def verdict(self) -> Verdict:
        return decide(self.task.gate, self.findings)

    def candidate(self) -> BaselineCandidate | None:
        sound = self.measured.runs and not of_kind(self.findings, HARD_FAILURE)
        return self.task.candidate(self.measured, self.inputs) if sound else None


def examine(llm: LLM, task: Task, inputs: JudgeInputs) -> Examination:
    found = Examination(task, replace(Measurements.of(llm, inputs, None), runs={}), inputs)
    if "repeat" not in inspect.signature(task.measure).parameters:
        if task.obstacle(found.measured.info, inputs):
            return found
        output = task.measure(llm, inputs)  # type: ignore[call-arg]
        return replace(found, measured=Measurements.of(llm, inputs, output))
    while (repeat := deciding(found.findings).repeat) is not None:
        runs = {**found.measured.runs, repeat: task.measure(llm, inputs, repeat)}
        found = replace(found, measured=replace(found.measured, runs=runs))
    return found
