"""The parsed inputs of one drift check, which measuring, comparing and judging all read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from ...core.generation import Request
from ...core.llm import EngineInfo
from ...gates import distance
from ...store.references import Reference
from ..task import JudgeInputs
from .plan import Stage
from .reference import DriftBaseline, DriftReference

if TYPE_CHECKING:
    from .task import DriftTask


@dataclass(frozen=True)
class DriftCheck:
    """One drift task on one engine, with its reference and baseline parsed.

    `info` describes the engine, and `is_moe` says that the model is a mixture of experts.
    `requests` has one request for each path of the reference. `alpha` is the probability of a
    false alarm that the stages share. `inputs` are the runner's, which the task's hooks are given.
    """

    task: DriftTask
    info: EngineInfo
    is_moe: bool
    inputs: JudgeInputs
    requests: Sequence[Request]
    reference: DriftReference
    baseline: DriftBaseline | None
    alpha: float

    @cached_property
    def stages(self) -> list[Stage]:
        """The stages in which the task sends its requests to this engine."""
        return self.task.stages(self.info, self.inputs)

    @property
    def dtype(self) -> str:
        """The engine's least precise float type, whose noise floor applies."""
        return self.info.precision.lowest

    @property
    def evidence_level(self) -> str:
        """The level of evidence to judge at: the baseline's, or else the engine's strongest."""
        return self.baseline.evidence_level if self.baseline else evidence_level(self.info)


def evidence_level(info: EngineInfo, baseline: Reference | None = None) -> str:
    """Return the level of evidence at which a run is judged: "top-k", "chosen" or "tokens".

    That is the stored baseline's level if there is one, and else the strongest the engine gives.
    """
    if baseline:
        return str(baseline.facts["evidence"])
    return distance.evidence_level_for(info.best_logprobs(distance.TOP_K))
