"""How many requests must be far from their floor for that alone to show a fault."""

from __future__ import annotations

import math
from collections.abc import Collection

OUTLIER = 4.0
YARDSTICKS = {"floor": "rounding explains (the floor)", "baseline": "in the accepted baseline"}
# In a mixture of experts, rounding alone sends a token to another expert now and then. A step may
# drift this many times as far as when the oracle's own near-ties are tipped.
REROUTED = 2.0
# Where those are not known, a regression takes outliers in a quarter of the requests, and in at
# least this many. Fewer outliers make the check inconclusive.
MOE_REQUESTS = 4
ACCEPT_OUTLIER = '--trtllm-accept --trtllm-accept-reason "rounding picks another expert"'
# With few requests the limit lies far above the margin. A run at this many margins does not pass.
_UNRESOLVED = 2.0


def failing_ratio(ratios: Collection[float], is_moe: bool) -> float:
    """Return the ratio to their floor that enough requests reach to show a fault.

    One request is enough, except in a mixture of experts whose near-ties are not known.
    """
    needed = max(math.ceil(len(ratios) / 4), MOE_REQUESTS) if is_moe else 1
    descending = sorted(ratios, reverse=True)
    return descending[needed - 1] if needed <= len(descending) else 1.0


def drifted(what: str, times: float, yardstick: str, limit: float) -> str:
    return f"{what} {times:.2f}x as far as {YARDSTICKS[yardstick]}; the limit is {limit:.2f}x"


def too_few(requests: int, is_moe: bool) -> str | None:
    if not is_moe or requests >= MOE_REQUESTS:
        return None
    return (
        f"only {requests} requests were compared, and a mixture of experts needs {MOE_REQUESTS}; "
        "use more prompts"
    )


def unsettled(worst: float, limit: float) -> str | None:
    """Describe an outlier in a mixture of experts that has too few of them for a regression."""
    if worst <= limit:
        return None
    return (
        f"a request drifts {worst:.1f}x as far as a healthy one. That is a fault such as a bad "
        "batch row, unless rounding sent one of its tokens to another expert. If a version that "
        f"you trust does the same, run that once with {ACCEPT_OUTLIER}"
    )


def unresolved(ratio: float, margin: float, limit: float) -> str | None:
    """Describe a drift far above the margin that too few or too uneven requests cannot confirm."""
    if not _UNRESOLVED * margin < ratio <= limit:
        return None
    return (
        f"the drift is {ratio:.2f}x that of a healthy run, far above the margin of {margin:g}x, "
        "but these requests are too few or too uneven for that to be statistically significant; "
        "use more prompts"
    )
