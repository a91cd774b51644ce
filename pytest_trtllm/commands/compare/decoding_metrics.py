"""Compares two runs on their drift, their beam searches and their speculative decoding."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, geometric_mean

from ...core.statistics.decoding import BeamStats, SpeculationStats
from ...core.statistics.drift import DriftStages, DriftStats
from ...core.statistics.record import DamagedStatistics
from ...core.verdict import Result
from ...gates.distance import EPSILON
from ...tasks.beams.rules import EPSILON as BEAM_EPSILON
from ...tasks.beams.rules import SPARE_MISSES
from .metric import MARGIN, Difference, Figure, RunMetric, increases, rise_lower_bound

# The share of the accepted draft tokens that may be lost, as in the suite's default tolerance.
_ALLOWED_DRAFT_LOSS = 0.1


@dataclass(frozen=True)
class _StageLogs:
    """For each request of a stage, the logarithm of its drift and of its ratio to the floor."""

    drifts: Sequence[float]
    ratios: Sequence[float]


def _stage_logs(result: Result) -> dict[str, _StageLogs]:
    """Return the logarithmic drifts of each stage of a result by name; an only stage's is ""."""
    named = DriftStages.find(result.data)
    if not named or not named.stages:
        requests = DriftStats.from_data(result.data).requests
        drifts = [math.log(request.drift + EPSILON) for request in requests]
        floors = [math.log(request.floor + EPSILON) for request in requests]
        return {"": _StageLogs(drifts, increases(floors, drifts))}
    logs = {}
    for name, stage in named.stages.items():
        if stage.ratios is None or stage.floor is None:
            raise DamagedStatistics(f"the stage {name!r:.40} has no drift ratios")
        # Named stages store only their ratios.
        log_floor = math.log(stage.floor + EPSILON)
        ratios = stage.ratios.whole
        logs[name] = _StageLogs([ratio + log_floor for ratio in ratios], ratios)
    return logs


def _same_reference(old: Result, new: Result, floors: tuple[float, float], epsilon: float) -> bool:
    """Return whether two results were judged against the same reference.

    If one lacks the reference's checksum, their mean noise `floors` decide: they must be within a
    tenth, or within `epsilon`, of each other.
    """
    checksums = old.provenance.get("reference"), new.provenance.get("reference")
    if all(checksums):
        return bool(checksums[0] == checksums[1])
    return math.isclose(*floors, rel_tol=0.1, abs_tol=epsilon)


def _drift_figure(result: Result) -> Figure:
    """Return the result's mean drift over the requests of all its stages."""
    drifts = [math.exp(log) for stage in _stage_logs(result).values() for log in stage.drifts]
    return Figure("drift", fmean(drifts) - EPSILON)


def _compare_drift(old: Result, new: Result, alpha: float) -> Difference:
    """Test whether the drift of any stage rose significantly beyond the margin.

    Runs with different references, as with other weights or prompts, are compared in units of their
    own noise floors.
    """
    old_stats, new_stats = DriftStats.from_data(old.data), DriftStats.from_data(new.data)
    if old_stats.evidence != new_stats.evidence:
        levels = f"{old_stats.evidence} -> {new_stats.evidence}"
        return Difference(None, f"the drift was measured from different evidence ({levels})")
    old_stages, new_stages = _stage_logs(old), _stage_logs(new)
    same_reference = _same_reference(old, new, (old_stats.floor, new_stats.floor), EPSILON)
    shared_names = [
        name
        for name in new_stages
        if name in old_stages and old_stages[name].ratios and new_stages[name].ratios
    ]
    if not shared_names:
        return Difference(None, "the drift has no stage in common")
    rises = []
    for name in shared_names:
        before = old_stages[name].drifts if same_reference else old_stages[name].ratios
        after = new_stages[name].drifts if same_reference else new_stages[name].ratios
        lower_bound = rise_lower_bound(before, after, alpha / len(shared_names))
        rises.append((lower_bound, fmean(after) - fmean(before), len(after)))
    lower_bound, mean_rise, request_count = max(rises)
    unit = "" if same_reference else " relative to its noise floor"
    text = f"{math.exp(mean_rise):.2f} times the drift{unit}, on {request_count} requests"
    return Difference(lower_bound > math.log(MARGIN), text)


def _tokens_per_step(result: Result) -> list[float]:
    """Return each request's tokens per decode step, with 1 where the engine reported none."""
    return [rate or 1.0 for rate in SpeculationStats.from_data(result.data).tokens_per_step]


def _speculation_figure(result: Result) -> Figure:
    """Return the geometric mean of the requests' tokens per decode step."""
    return Figure("tokens a step", geometric_mean(_tokens_per_step(result)))


def _compare_speculation(old: Result, new: Result, alpha: float) -> Difference:
    """Test whether significantly more than a tenth of the accepted draft tokens were lost."""
    before, after = _tokens_per_step(old), _tokens_per_step(new)
    # A step gives one token with no draft at all, so only the rest can be lost.
    lowest_allowed = [math.log(rate - _ALLOWED_DRAFT_LOSS * (rate - 1)) for rate in before]
    loss_bound = rise_lower_bound([math.log(rate) for rate in after], lowest_allowed, alpha)
    change = f"{geometric_mean(before):.2f} -> {geometric_mean(after):.2f}"
    return Difference(loss_bound > 0, f"{change} tokens a step, on {len(after)} requests")


def _beams_figure(result: Result) -> Figure:
    """Return the percentage of the oracle's beams that the engine's searches missed."""
    return Figure("beams missed, in %", 100 * BeamStats.from_data(result.data).missed)


def _compare_beams(old: Result, new: Result, alpha: float) -> Difference:
    """Test whether the share of missed beams, or their logprobs' error, rose significantly."""
    old_stats, new_stats = BeamStats.from_data(old.data), BeamStats.from_data(new.data)
    old_missed = [search.missed for search in old_stats.searches]
    new_missed = [search.missed for search in new_stats.searches]
    highest_allowed = [MARGIN * missed + SPARE_MISSES for missed in old_missed]
    is_worse = rise_lower_bound(highest_allowed, new_missed, alpha / 2) > 0
    text = f"{fmean(old_missed):.0%} -> {fmean(new_missed):.0%} of the beams missed"

    same_reference = _same_reference(old, new, (old_stats.floor, new_stats.floor), BEAM_EPSILON)
    old_errors = _log_errors(old_stats, relative_to_floor=not same_reference)
    new_errors = _log_errors(new_stats, relative_to_floor=not same_reference)
    if old_errors and new_errors:
        if rise_lower_bound(old_errors, new_errors, alpha / 2) > math.log(MARGIN):
            is_worse = True
        ratio = math.exp(fmean(new_errors) - fmean(old_errors))
        text += f", and {ratio:.2f} times the logprob error"
    return Difference(is_worse, f"{text}, on {len(new_stats.searches)} requests")


def _log_errors(stats: BeamStats, *, relative_to_floor: bool) -> list[float]:
    """Return the logarithm of the logprob error of each beam search that has one."""
    logs = []
    for search in stats.searches:
        if search.error is not None:
            unit = search.error_floor + BEAM_EPSILON if relative_to_floor else 1
            logs.append(math.log((search.error + BEAM_EPSILON) / unit))
    return logs


DRIFT = RunMetric((DriftStats, DriftStages), _drift_figure, _compare_drift)
SPECULATION = RunMetric((SpeculationStats,), _speculation_figure, _compare_speculation)
BEAMS = RunMetric((BeamStats,), _beams_figure, _compare_beams)
