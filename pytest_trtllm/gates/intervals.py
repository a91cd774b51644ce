"""One-sided confidence bounds."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import Any

# A sum of fixed values with random signs has tails of at most this many times the normal's
# (Bentkus and Dzindzalieva, 2015).
_SIGN_TAILS = 3.1787


def _special() -> Any:
    """Imported late, as collecting tests would otherwise spend half a second on it."""
    from scipy import special

    return special


def student(freedom: int, alpha: float) -> float:
    """The value that Student's t exceeds with the chance `alpha`."""
    return -float(_special().stdtrit(freedom, alpha))


def reach(values: Sequence[float], alpha: float) -> float:
    """How far the true mean may lie to one side of the sample's, by Student's t."""
    if len(values) < 2:
        return math.inf
    error = statistics.stdev(values) / math.sqrt(len(values))
    return student(len(values) - 1, alpha) * error


def least_centre(values: Sequence[float], alpha: float) -> float:
    """A lower bound of the centre of symmetric values, however few, sparse or heavy-tailed.

    Below it, flipping signs about the centre gives so large a sum with a chance under `alpha`.
    Student's t promises that only for normal values, and breaks its word on a few lumpy ones.
    """
    count, mean = len(values), statistics.fmean(values)
    # Rounded, or the last bit of a subtraction would put ties above the centre.
    all_above = round(min(values), 9) if 0.5**count <= alpha else -math.inf
    z = -float(_special().ndtri(alpha / _SIGN_TAILS))
    if count <= z * z:
        return all_above
    deviation = math.hypot(*(value - mean for value in values)) / math.sqrt(count)
    return max(all_above, round(mean - z * deviation / math.sqrt(count - z * z), 9))


def least_share(hits: float, trials: float, alpha: float) -> float:
    """The exact (Clopper-Pearson) lower bound of a proportion."""
    return float(_special().betaincinv(hits, trials - hits + 1, alpha)) if hits else 0.0


def least_net_share(lost: float, gained: float, trials: int, alpha: float) -> float:
    """An exact lower bound of the share lost less the share gained.

    That is the share which changed, times how far the changes lean to losses, and each is bounded
    with half of `alpha`. It is above zero when McNemar's exact test says so.
    """
    changed = lost + gained
    lean = 2 * least_share(lost, changed, alpha / 2) - 1
    if lean > 0:
        return lean * least_share(changed, trials, alpha / 2)
    return lean * (1 - least_share(trials - changed, trials, alpha / 2))
