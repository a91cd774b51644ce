"""How many requests must be far from their floor for that alone to show a fault."""

from __future__ import annotations

import math
from collections.abc import Collection

OUTLIER = 4.0
YARDSTICKS = {"floor": "rounding explains (the floor)", "baseline": "in the accepted baseline"}
# In a mixture of experts, rounding alone sends a token to another expert now and then. A step may
# drift this many times as far as when the oracle's own near-ties are tipped.
REROUTED = 2.0
# Where those are not known, a quarter of the requests and at least this many must be outliers.
MOE_REQUESTS = 4


def telling(ratios: Collection[float], is_moe: bool) -> tuple[float, float]:
    """The ratio that enough requests reach to fail, and the one that a quarter of them reach."""
    falling = [*sorted(ratios, reverse=True), *[1.0] * MOE_REQUESTS]
    quarter = max(1, math.ceil(len(ratios) / 4)) if is_moe else 1
    return falling[max(quarter, MOE_REQUESTS if is_moe else 1) - 1], falling[quarter - 1]


def drifted(what: str, times: float, yardstick: str, limit: float) -> str:
    return f"{what} {times:.2f}x as far as {YARDSTICKS[yardstick]}; the limit is {limit:.2f}x"


def too_few(requests: int, is_moe: bool) -> str | None:
    if not is_moe or requests >= MOE_REQUESTS:
        return None
    return (
        f"only {requests} requests were compared, and a mixture of experts needs {MOE_REQUESTS}; "
        "use more prompts"
    )


def unsettled(ratio: float, limit: float) -> str | None:
    """For the second value of `telling`."""
    if ratio <= limit:
        return None
    return (
        f"a quarter of the requests drift {ratio:.1f}x as far as healthy ones or more, but in a "
        f"mixture of experts it takes {MOE_REQUESTS} to show a fault; use more prompts"
    )
