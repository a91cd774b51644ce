"""Judging an engine that rounds less than its export declares by the finer floor that fits it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ...core.statistics.rounding import FittingFloor
from ...core.verdict import NOTICE, Finding
from ...gates import floors
from ...gates.rules import note
from . import finer_floors
from .check import DriftCheck
from .compare import step_drift, stored_floors
from .plan import Stage
from .reference import DriftReference
from .steps import DriftRun, MeasuredRequest, mean

# The share of a check's false-alarm probability that the choice of a floor takes.
_ALPHA_SHARE = 0.1
_NOT_RECORDED = Finding(
    "the drift is far under the simulated noise floor, so the engine does not round as declared "
    "and faults could hide; run once with --trtllm-record, which adds the floor that fits and "
    "keeps the baselines",
    kind=NOTICE,
)


def with_fitting_floor(check: DriftCheck, run: DriftRun) -> tuple[DriftCheck, list[Finding]]:
    """Return the check with the noise floor that fits the engine's drift, and findings that say so.

    Only a simulated floor is ever replaced. The choice rests on the task's plainest stage, so a
    fault in batching or in the cache cannot pass for coarser rounding. Tokens alone differ too
    rarely to choose by.
    """
    reference = check.reference
    is_simulated = reference.is_simulated and check.dtype in reference.floor_dtypes
    if not is_simulated or not reference.paths or check.evidence_level == "tokens":
        return check, []
    stage = next(stage for stage in check.stages if stage.control is None)
    alpha = _ALPHA_SHARE * check.alpha
    checks: dict[tuple[str, ...], DriftCheck] = {(): replace(check, alpha=check.alpha - alpha)}
    for omitted, finer in finer_floors.variants_of(check.inputs.reference, check.dtype).items():
        checks[omitted] = replace(checks[()], reference=DriftReference.parse(finer, check.requests))

    request_drifts = _mean_drifts(check, stage, run)
    request_floors = {omitted: _mean_floors(checks[omitted], stage, run) for omitted in checks}
    if finer_floors.are_missing(check.task, check.inputs.reference) and len(checks) == 1:
        is_far_under = floors.is_far_under(request_drifts, request_floors[()], alpha)
        return check, [_NOT_RECORDED] if is_far_under else []
    omitted = floors.fitting_floor(request_drifts, request_floors, alpha)
    if not omitted:
        return checks[()], []

    stats = FittingFloor(omitted=omitted, simulated_floor=mean(request_floors[()]))
    summary = (
        f"the engine does not seem to quantise its {' and '.join(omitted)} as declared: it drifts "
        f"by {mean(request_drifts):.2g}, far under the simulated noise floor of "
        f"{stats.simulated_floor:.2g}. It is judged by the floor without that rounding, "
        f"{mean(request_floors[omitted]):.2g}"
    )
    return checks[omitted], [Finding(summary, kind=NOTICE), note(**stats.to_data())]


def _mean_drifts(check: DriftCheck, stage: Stage, run: DriftRun) -> list[float]:
    """Return the mean drift from the oracle of each of a stage's requests that has steps.

    Where a baseline drifts further, its drift is given: the floor must cover both runs' rounding.
    """
    drifts = []
    for request, stored in zip(run.stages[stage.name], stored_floors(check, stage), strict=True):
        if request.steps:
            drift = mean([step_drift(step, check.evidence_level) or 0.0 for step in request.steps])
            drifts.append(
                max(drift, _mean_over(request, stored.floor)) if check.baseline else drift
            )
    return drifts


def _mean_floors(check: DriftCheck, stage: Stage, run: DriftRun) -> list[float]:
    """Return the reference's mean noise floor for each of a stage's requests that has steps."""
    level, skipped = check.evidence_level, stage.prefilled_steps
    return [
        _mean_over(request, check.reference.paths[index].floor(check.dtype, level)[skipped:])
        for index, request in zip(stage.indices, run.stages[stage.name], strict=True)
        if request.steps
    ]


def _mean_over(request: MeasuredRequest, by_position: Sequence[float | None]) -> float:
    """Return the mean of stored drifts over the steps that a request has reached."""
    return mean([by_position[step.position] or 0.0 for step in request.steps])
