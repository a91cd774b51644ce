"""How far healthy runs are from the oracle."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import fmean

from ..core.generation import Logprobs
from . import distance


def is_healthy(run: Sequence[Sequence[Logprobs]]) -> bool:
    return all(distance.is_finite(step, distance.best(step)) for steps in run for step in steps)


def envelope(
    expected: Sequence[Logprobs], variants: Sequence[Sequence[Logprobs]], level: str
) -> list[float]:
    """One request's floor at each step: the variants' mean, scaled up to the worst variant's total.

    The worst at each single step would be far above any one healthy run, and hide small faults.
    """
    runs = [
        [
            distance.drift(e, distance.best(a), a, level)
            for e, a in zip(expected, steps, strict=True)
        ]
        for steps in variants
    ]
    means = [fmean(step) for step in zip(*runs, strict=True)]
    scale = max(map(sum, runs)) / sum(means) if any(means) else 1.0
    return [mean * scale for mean in means]
