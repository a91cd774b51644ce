"""Estimating the noise floor of steps that no reference has, from how uncertain they are.

Rounding moves probabilities in proportion to a step's uncertainty. So a *rate* of drift for each
unit of uncertainty carries over from known steps to new ones.
"""

from __future__ import annotations

import math

from ...core.generation import Logprobs
from ...gates import distance
from .comparison import StageComparison
from .steps import mean

# A decode and the engine's own prefill may each lie one floor from the truth, on opposite sides.
ROUNDED_SIDES = 2


def uncertainty(step: Logprobs, level: str) -> float:
    """Return the sum of p(1 - p) over the tokens that this level of evidence compares.

    That is how far their probabilities move for a small change of the logits.
    """
    compared = distance.top(step, distance.TOP_K if level == "top-k" else 1)
    probabilities = map(math.exp, compared.values())
    return sum(probability * max(1 - probability, 0.0) for probability in probabilities)


def drift_rate(comparison: StageComparison, drift: float) -> float:
    """Return `drift` divided by the mean uncertainty of the comparison's steps."""
    level = comparison.evidence_level
    mean_uncertainty = mean([uncertainty(step.expected, level) for step in comparison.steps])
    return drift / (mean_uncertainty + distance.EPSILON)
