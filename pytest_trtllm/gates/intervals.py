"""One-sided confidence bounds.

In each function, `alpha` is the probability that the true value lies beyond the bound.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import Any

# A sum of fixed values with random signs has tails of at most this many times the normal's
# (Bentkus and Dzindzalieva, 2015).
_SIGN_FLIP_TAIL_FACTOR = 3.1787
# Bounds are rounded to this many decimals, or the last bit of a subtraction would break ties.
_DECIMALS = 9


def _scipy_special() -> Any:
    """Return the module `scipy.special`, imported late as that takes half a second."""
    from scipy import special

    return special


def t_critical_value(freedom: int, alpha: float) -> float:
    """Return the value that Student's t with `freedom` degrees exceeds with probability `alpha`."""
    return -float(_scipy_special().stdtrit(freedom, alpha))


def confidence_half_width(values: Sequence[float], alpha: float) -> float:
    """Return the distance from the values' mean to its one-sided confidence bound, by Student's t.

    The true mean lies further than that to a given side with probability `alpha`. With fewer than
    two values, the distance is infinite.
    """
    if len(values) < 2:
        return math.inf
    standard_error = statistics.stdev(values) / math.sqrt(len(values))
    return t_critical_value(len(values) - 1, alpha) * standard_error


def centre_lower_bound(values: Sequence[float], alpha: float) -> float:
    """Return a lower confidence bound of the centre of symmetrically distributed values.

    It inverts a sign-flip test: if the centre were lower, flipping signs about it would give so
    large a sum with a probability under `alpha`. That is valid however few, sparse or heavy-tailed
    the values are, while Student's t is too optimistic on a few values with many ties. The bound
    is minus infinity if there are too few values for any.
    """
    count, mean = len(values), statistics.fmean(values)
    # The sign test: all values lie above the centre with a probability of 0.5**count.
    sign_test_bound = round(min(values), _DECIMALS) if 0.5**count <= alpha else -math.inf
    z = -float(_scipy_special().ndtri(alpha / _SIGN_FLIP_TAIL_FACTOR))
    if count <= z * z:
        return sign_test_bound
    deviation = math.hypot(*(value - mean for value in values)) / math.sqrt(count)
    sign_flip_bound = round(mean - z * deviation / math.sqrt(count - z * z), _DECIMALS)
    return max(sign_test_bound, sign_flip_bound)


def proportion_lower_bound(hits: float, trials: float, alpha: float) -> float:
    """Return the exact (Clopper-Pearson) lower confidence bound of the proportion hits / trials."""
    if not hits:
        return 0.0
    return float(_scipy_special().betaincinv(hits, trials - hits + 1, alpha))


def net_loss_lower_bound(lost: float, gained: float, trials: int, alpha: float) -> float:
    """Return an exact lower confidence bound of the net loss, (lost - gained) / trials.

    `lost` counts the paired trials that went from right to wrong, and `gained` the reverse. The net
    loss is the proportion that changed, times the excess of losses among the changes, and each
    factor is bounded with half of `alpha`. The bound is above zero exactly when McNemar's exact
    test finds a loss.
    """
    changed = lost + gained
    excess_of_losses = 2 * proportion_lower_bound(lost, changed, alpha / 2) - 1
    if excess_of_losses > 0:
        return excess_of_losses * proportion_lower_bound(changed, trials, alpha / 2)
    # A negative excess gives the lowest product with the upper bound of the proportion changed.
    return excess_of_losses * (1 - proportion_lower_bound(trials - changed, trials, alpha / 2))
