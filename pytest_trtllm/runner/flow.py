"""Measure, judge, and measure more for as long as a finding asks for that."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ..core.deployment import Deployment
from ..core.llm import LLM
from ..core.precision import Precision
from ..core.verdict import HARD_FAILURE, INCONCLUSIVE, NOTICE, Finding, Verdict
from ..formats.quant_config import fewest_bits
from ..gates.rules import decide, deciding, of_kind
from ..store.references import Reference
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


def covered_by_own_oracle(deployment: Deployment) -> dict[str, Any]:
    """The facts of its reference: the formats that it stands for, and whether floors have some."""
    formats = deployment.spec.quantization, deployment.cache and deployment.cache_dtype
    return {"covers": list(filter(None, formats)), "simulated": deployment.is_rounded}


def beyond(reference: Reference, precision: Precision) -> Precision:
    """What is left of a precision that the reference does not stand for."""
    covers = reference.facts.get("covers", ())
    left = {n: None for n in ("quantization", "kv_cache_dtype") if getattr(precision, n) in covers}
    # Only the half floors are simulated, and float16 adds nothing to 8 bits.
    if reference.facts.get("simulated") and precision.dtype == "float32":
        return replace(precision, dtype="float16", **left)  # type: ignore[arg-type]
    return replace(precision, **left)  # type: ignore[arg-type]


def examine(llm: LLM, task: Task, inputs: JudgeInputs) -> Examination:
    info = replace(llm.info, precision=beyond(inputs.reference, llm.info.precision))
    weights = Path(llm.deployment.weights_dir)
    bits = fewest_bits(info.precision, weights if weights.is_dir() else None)
    found = Examination(task, Measurements(info, llm.deployment.shape, bits), inputs)
    while (repeat := deciding(found.findings).repeat) is not None:
        runs = {**found.measured.runs, repeat: task.measure(llm, inputs, repeat)}
        found = replace(found, measured=replace(found.measured, runs=runs))
    return found
