"""Comparing a stage's measured steps with the reference: their drift, noise floors and bias."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from ...core.generation import Logprobs
from ...core.probes import PROBES
from ...gates import distance
from ...gates.outliers import ROUTING_FLIP_MARGIN
from . import original, original_weights, sharing
from .check import DriftCheck
from .comparison import StageComparison, StoredGaps
from .direction import Array, Direction, Residuals, residuals_of
from .oracle_paths import OraclePath
from .plan import Stage
from .reference import BaselineRequest
from .resolution import HIGH_FLOOR
from .rules import CROSSINGS
from .steps import ComparedRequest, MeasuredRequest, MeasuredStep, Step

# The direction of the drift is a fourth test beside the three of its size, which keep this share.
_SIZE_TESTS_SHARE = 0.75
# A small stage needs only one crossing of a KV cache block for this many requests.
_REQUESTS_PER_CROSSING = 4


@dataclass(frozen=True)
class StepFloors:
    """One request's noise floors, by step.

    `floor` is at the check's level of evidence, or is the baseline's drift, with None where the
    baseline did not reach the step. `noise` is the floor by top-k logprobs.
    """

    floor: Sequence[float | None]
    noise: Sequence[float | None]


def compare(
    check: DriftCheck, stage: Stage, measured: Sequence[MeasuredRequest], texts: Mapping[int, str]
) -> StageComparison:
    """Return all that the drift rules need to know about one stage's measured requests.

    Each step gets its drift and its noise floor, and the errors are fitted to the reference's
    fault signatures. `texts` spells token ids for messages.
    """
    task, reference = check.task, check.reference
    floors = task.noise_floors(check, stage, measured)
    requests = [
        _compared_request(check, stage, index, request, step_floors)
        for index, request, step_floors in zip(stage.indices, measured, floors, strict=True)
    ]
    direction = fit_signatures(check, measured) if stage.tests_decoder else None

    alpha = check.alpha / len(check.stages)
    original_alpha = 0.0
    if reference.original_logprobs is not None:
        original_alpha = original.ALPHA_SHARE * alpha
    alpha -= original_alpha
    if direction:
        alpha *= _SIZE_TESTS_SHARE

    crossings_needed = 0
    if task.needs_crossings and stage.tests_decoder:
        crossings_needed = min(CROSSINGS, max(1, len(requests) // _REQUESTS_PER_CROSSING))
    # Routing flips are recorded for all requests or for none, so one request shows which.
    knows_routing_flips = any(
        reference.signatures.routing_flip_drift(index, check.dtype) for index in stage.indices[-1:]
    )
    return StageComparison(
        requests,
        check.info.precision,
        check.evidence_level,
        alpha,
        has_floor=check.dtype in reference.floor_dtypes,
        has_baseline=check.baseline is not None,
        against_own_prefill=task.against_own_prefill,
        envelope=task.envelope and check.baseline is None,
        is_control=any(other.control == stage.name for other in check.stages),
        texts=texts,
        has_logged_prompts=task.request_log is not None,
        crossings_needed=crossings_needed,
        block_size_known=check.info.block_size_known,
        is_moe=check.is_moe and not knows_routing_flips,
        direction=direction,
        original_alpha=original_alpha,
        gaps=_stored_gaps(check),
    )


def stored_floors(check: DriftCheck, stage: Stage) -> list[StepFloors]:
    """Return the noise floors of a stage's requests, as the reference and baseline store them.

    A baseline's drift replaces the reference's floor. A dtype without floors gets zeros.
    """
    level, skipped = check.evidence_level, stage.prefilled_steps
    accepted = check.baseline.of_stage(stage.name) if check.baseline else []
    floors = []
    for place, index in enumerate(stage.indices):
        path = check.reference.paths[index]
        floor = _floor_or_zeros(path, check.dtype, level)[skipped:]
        noise = _floor_or_zeros(path, check.dtype, "top-k")[skipped:]
        if check.baseline:
            floor = accepted[place].drift[level]
        floors.append(StepFloors(floor, noise))
    return floors


def _floor_or_zeros(path: OraclePath, dtype: str, level: str) -> Sequence[float | None]:
    """Return the path's noise floor at each step, or zeros if it has none for the dtype."""
    return path.floor(dtype, level) if path.floors.get(dtype) else [0.0] * len(path.tokens)


def _compared_request(
    check: DriftCheck, stage: Stage, index: int, request: MeasuredRequest, floors: StepFloors
) -> ComparedRequest:
    """Return the task's request number `index` with its name, and each step's drift and floor."""
    reference, level, skipped = check.reference, check.evidence_level, stage.prefilled_steps
    flip_drifts = (reference.signatures.routing_flip_drift(index, check.dtype) or [])[skipped:]
    originals: Sequence[Logprobs] = ()
    if reference.original_logprobs is not None:
        originals = reference.original_logprobs[index][skipped:]

    steps = []
    for step in request.steps:
        drift = step_drift(step, level)
        floor, noise = floors.floor[step.position], floors.noise[step.position]
        original_drift = None
        if originals:
            original_drift = step_drift(replace(step, expected=originals[step.position]), level)
        compared = Step(
            **vars(step),
            drift=drift or 0.0,
            floor=floor or 0.0,
            noise=max(noise or 0.0, floor or 0.0),
            counts=floor is not None and drift is not None,
            routing_allowance=ROUTING_FLIP_MARGIN * flip_drifts[step.position]
            if flip_drifts
            else 0.0,
            original_drift=original_drift or 0.0,
        )
        steps.append(compared)
    name, group = check.task.labels(stage, index)
    return replace(ComparedRequest(**vars(request)), steps=steps, name=name, group=group)


def step_drift(step: MeasuredStep, level: str) -> float | None:
    """Return a step's drift from its expected logprobs, at this level of evidence.

    Return None if the logprobs that the level needs are missing or are not finite.
    """
    if not step.expected:
        return None
    if level != "tokens" and not (step.actual and distance.is_finite(step.actual, step.token)):
        return None
    return distance.drift(step.expected, step.token, step.actual, level)


def fit_signatures(check: DriftCheck, measured: Sequence[MeasuredRequest]) -> Direction | None:
    """Fit the engine's signed logprob errors to each fault signature of the reference.

    `measured` has the task's first requests, in order. A baseline's errors are subtracted first.
    Return None if there are no logprobs, no signatures for the dtype, or no baseline's errors.
    """
    paths, signatures, baseline = check.reference.paths, check.reference.signatures, check.baseline
    # `dropped` has an entry, if only an empty one, for each dtype that the signatures cover.
    covers_dtype = check.dtype in signatures.dropped
    if check.evidence_level == "tokens" or not covers_dtype:
        return None
    if baseline and not baseline.has_residuals:
        return None

    # Any further requests belong to another stage, and count as not reached.
    measured = [*measured, *(MeasuredRequest() for _ in paths[len(measured) :])]
    errors = []
    for index, (path, request) in enumerate(zip(paths, measured, strict=True)):
        error = residuals_of(path.expected, [step.actual for step in request.steps])
        if baseline and request.steps:
            error = error - baseline.requests[index].residuals
        errors.append(error)
    expected = [path.expected for path in paths]
    rounded_runs = 2 if baseline else 1
    residuals = signatures.with_noise(
        errors, expected, check.dtype, check.evidence_level, rounded_runs
    )
    residuals = _with_dependence(residuals, paths)

    dropped = list(signatures.dropped[check.dtype])
    floors = (floor or 0.0 for path in paths for floor in path.floor(check.dtype, "top-k"))
    if fmean(floors) > HIGH_FLOOR:
        # Rounding this coarse has systematic biases, and another engine's are not the floor's.
        dropped = list(signatures.model_values)
    fits = {}
    for name in signatures.model_values:
        if name in dropped:
            continue
        signature = signatures.of_probe(name, errors)
        if PROBES[name].decode:
            _zero_after_reanchoring(signature, measured)
        if fit := residuals.fit(signature):
            fits[name] = fit
    return Direction(residuals, fits, signatures.model_values, dropped)


def _with_dependence(residuals: Residuals, paths: Sequence[OraclePath]) -> Residuals:
    """Return the residuals with what their requests have in common: prefixes and phrases."""
    phrases = sharing.phrase_labels([[*path.prompt[-1:], *path.tokens] for path in paths])
    steps = [len(path.tokens) for path in paths]
    shared = sharing.shared_context([path.prompt for path in paths], steps)
    return replace(residuals, shared_context=shared, phrases=phrases)


def _zero_after_reanchoring(
    signature: Sequence[Array], measured: Sequence[MeasuredRequest]
) -> None:
    """Zero each request's signature in place from its second prefill on, which ends the fault."""
    for changes, request in zip(signature, measured, strict=True):
        later_prefills = [step.position for step in request.steps[1:] if step.phase == "prefill"]
        if later_prefills:
            changes[later_prefills[0] :] = 0


def _stored_gaps(check: DriftCheck) -> StoredGaps:
    """Return what the reference and the baseline lack that this check could have used."""
    task, reference, baseline = check.task, check.reference, check.baseline
    if task.against_own_prefill:
        return StoredGaps()
    is_unsigned = check.dtype in reference.unsigned_dtypes
    uses_direction = task.probed and check.evidence_level != "tokens"
    lacks_residuals = baseline is not None and not baseline.has_residuals
    lacks_original = task.deployment is not None and original_weights.are_missing(
        task, check.inputs.reference, task.deployment
    )
    return StoredGaps(
        signatures=uses_direction and is_unsigned,
        baseline_residuals=uses_direction and reference.signatures.has_probes and lacks_residuals,
        near_ties=check.is_moe and is_unsigned and not reference.is_simulated,
        # Without simulated rounding in the floor, the size of the drift shows the original.
        original=lacks_original and reference.is_simulated,
    )


def baseline_requests(
    check: DriftCheck, stage: Stage, comparison: StageComparison
) -> list[BaselineRequest]:
    """Return a stage's requests as a baseline keeps them: their drift by step, and signed errors.

    The drift is given at the comparison's level of evidence and at each weaker one.
    """
    requests = []
    for place, (index, request) in enumerate(zip(stage.indices, comparison.requests, strict=True)):
        planned_steps = len(check.reference.paths[index].tokens) - stage.prefilled_steps
        unreached = [None] * (planned_steps - len(request.steps))
        drift = {
            level: [*(step_drift(step, level) for step in request.steps), *unreached]
            for level in distance.levels_within(comparison.evidence_level)
        }
        residuals = comparison.direction.residuals.values[place] if comparison.direction else None
        requests.append(BaselineRequest(stage.name, drift, residuals))
    return requests
