"""Noise floors: how far healthy runs in some precision are from the oracle."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import fmean

from ..core.generation import Logprobs
from . import distance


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
