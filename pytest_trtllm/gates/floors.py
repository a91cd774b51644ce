"""How far healthy runs are from the oracle."""

from __future__ import annotations

import re
from collections.abc import Sequence
from statistics import fmean

from ..core.generation import Logprobs
from ..core.precision import Precision
from . import distance

# What rounding to so few bits usually adds to the drift. More than this needs a stated reason.
_EIGHT_BITS = 0.06
_FOUR_BITS = 0.25
_FOUR_BIT_NAMES = re.compile(r"(int|fp|nf|w|q)[234]|awq|gptq|mixed")


def is_healthy(run: Sequence[Sequence[Logprobs]]) -> bool:
    return all(distance.is_finite(step, _best(step)) for steps in run for step in steps)


def envelope(
    expected: Sequence[Logprobs], variants: Sequence[Sequence[Logprobs]], level: str
) -> list[float]:
    """One request's floor at each step: the variants' mean, scaled up to the worst variant's total.

    The worst at each single step would be far above any one healthy run, and hide small faults.
    """
    runs = [
        [distance.drift(e, _best(a), a, level) for e, a in zip(expected, steps, strict=True)]
        for steps in variants
    ]
    means = [fmean(step) for step in zip(*runs, strict=True)]
    scale = max(map(sum, runs)) / sum(means) if any(means) else 1.0
    return [mean * scale for mean in means]


def explained(precision: Precision, floor: float) -> float:
    """The most drift that this precision accounts for, given the floor of its float type."""
    four = [name for name in precision.quantized if _FOUR_BIT_NAMES.search(name)]
    added = _FOUR_BITS if four else _EIGHT_BITS if precision.quantized else 0.0
    return 2 * (floor + distance.EPSILON) + added


def _best(step: Logprobs) -> int:
    return max(step, key=step.__getitem__)
