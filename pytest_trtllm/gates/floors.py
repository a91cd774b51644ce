"""Noise floors: how far healthy runs in some precision are from the oracle."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import combinations
from statistics import fmean

from ..core.generation import Logprobs
from . import distance
from .intervals import confidence_half_width

# An engine that rounds as a floor simulates drifts by 0.75 to 1.1 times that floor. One that does
# not is recognised by a drift under FAR_UNDER floors, which is significantly under _LOWEST_HEALTHY.
FAR_UNDER, _LOWEST_HEALTHY = 0.5, 0.7


def is_healthy(run: Sequence[Sequence[Logprobs]]) -> bool:
    """Return whether a run's logprobs, by request and step, are free of NaN and infinity."""
    return all(
        distance.is_finite(step, distance.likeliest_token(step)) for steps in run for step in steps
    )


def envelope(
    expected: Sequence[Logprobs], variants: Sequence[Sequence[Logprobs]], level: str
) -> list[float]:
    """Return one request's noise floor at each step, from several healthy variants' logprobs.

    It is the variants' mean drift from `expected` at this level of evidence, scaled up so that its
    total is the worst variant's. The worst at each single step would be far above any one healthy
    run, and hide small faults.
    """
    drifts_by_variant = [
        [
            distance.drift(oracle_step, distance.likeliest_token(step), step, level)
            for oracle_step, step in zip(expected, steps, strict=True)
        ]
        for steps in variants
    ]
    means = [fmean(drifts) for drifts in zip(*drifts_by_variant, strict=True)]
    scale = max(map(sum, drifts_by_variant)) / sum(means) if any(means) else 1.0
    return [mean * scale for mean in means]


def omissions(roundings: Sequence[str]) -> list[tuple[str, ...]]:
    """Return each non-empty set of these declared roundings that an engine might leave out."""
    sizes = range(1, len(roundings) + 1)
    return [omitted for size in sizes for omitted in combinations(roundings, size)]


def is_far_under(drifts: Sequence[float], floors: Sequence[float], alpha: float) -> bool:
    """Return whether a run drifts too little for an engine that rounds as the floor simulates.

    `drifts` and `floors` have each request's mean. `alpha` bounds the probability of saying so of
    an engine that does round that way.
    """
    log_ratios = [
        math.log((drift + distance.EPSILON) / (floor + distance.EPSILON))
        for drift, floor in zip(drifts, floors, strict=True)
    ]
    if not log_ratios or fmean(log_ratios) >= math.log(FAR_UNDER):
        return False
    return fmean(log_ratios) + confidence_half_width(log_ratios, alpha) < math.log(_LOWEST_HEALTHY)


def fitting_floor(
    drifts: Sequence[float], floors: Mapping[tuple[str, ...], Sequence[float]], alpha: float
) -> tuple[str, ...]:
    """Return the declared roundings that the engine leaves out, going by the size of its drift.

    `drifts` has each request's mean drift. `floors` has each request's mean noise floor, by the
    roundings that the floor leaves out, so `floors[()]` simulates all that are declared. The floor
    that fits is the highest that the drift is not far under, or else the lowest. A floor that is
    nearly as high as a higher one is passed over, as no drift could distinguish the two.
    """
    fitting: tuple[str, ...] = ()
    for omitted in sorted(floors, key=lambda omitted: -sum(floors[omitted])):
        is_distinct = sum(floors[omitted]) < _LOWEST_HEALTHY * sum(floors[fitting])
        if is_distinct and is_far_under(drifts, floors[fitting], alpha):
            fitting = omitted
    return fitting
