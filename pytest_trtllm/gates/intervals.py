"""One-sided confidence bounds."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

from scipy import special


def reach(values: Sequence[float], alpha: float) -> float:
    """How far the true mean may lie to one side of the sample's, by Student's t."""
    if len(values) < 2:
        return math.inf
    error = statistics.stdev(values) / math.sqrt(len(values))
    return -float(special.stdtrit(len(values) - 1, alpha)) * error


def least_share(hits: int, trials: int, alpha: float) -> float:
    """The exact (Clopper-Pearson) lower bound of a proportion."""
    return float(special.betaincinv(hits, trials - hits + 1, alpha)) if hits else 0.0
