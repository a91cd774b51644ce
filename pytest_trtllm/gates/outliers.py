"""When single requests that drift far above their noise floor show a fault, and what to say then.

The drift gate and the beams gate share these thresholds and messages. A ratio here is a request's
drift over that of a healthy run.
"""

from __future__ import annotations

import math
from collections.abc import Collection

# A request is an outlier above this ratio.
OUTLIER = 4.0
# How a message names what the drift was compared with.
YARDSTICKS = {"floor": "rounding explains (the floor)", "baseline": "in the accepted baseline"}
# In a mixture of experts, rounding alone sends a token to another expert now and then: a routing
# flip. A step may drift this many times as far as when the oracle's own near-tied routings flip.
ROUTING_FLIP_MARGIN = 2.0
# Where those are not known, a regression takes outliers in a quarter of the requests, and in at
# least this many. Fewer outliers make the check inconclusive.
MOE_REQUESTS = 4
ACCEPT_OUTLIER = '--trtllm-accept --trtllm-accept-reason "rounding picks another expert"'
# With few requests the limit lies far above the margin. A run at this many margins does not pass.
UNRESOLVED_MARGINS = 2.0


def failing_ratio(ratios: Collection[float], is_moe: bool) -> float:
    """Return the highest ratio of drift to noise floor that enough requests reach to show a fault.

    One request is enough, so this is the maximum. With `is_moe`, for a mixture of experts whose
    routing flips are not known, it takes a quarter of the requests and at least MOE_REQUESTS.
    Return 1 if there are fewer requests than it takes.
    """
    needed = max(math.ceil(len(ratios) / 4), MOE_REQUESTS) if is_moe else 1
    descending = sorted(ratios, reverse=True)
    return descending[needed - 1] if needed <= len(descending) else 1.0


def describe_drift_ratio(what: str, times: float, yardstick: str, limit: float) -> str:
    """Return a sentence that gives a drift as a multiple of the floor or baseline, and its limit.

    `what` is the sentence's subject and verb, and `yardstick` is "floor" or "baseline".
    """
    return f"{what} {times:.2f}x as far as {YARDSTICKS[yardstick]}; the limit is {limit:.2f}x"


def describe_too_few_requests(requests: int, is_moe: bool) -> str | None:
    """Return a message if a mixture of experts has too few requests for outliers to fail it."""
    if not is_moe or requests >= MOE_REQUESTS:
        return None
    return (
        f"only {requests} requests were compared, and a mixture of experts needs {MOE_REQUESTS}; "
        "use more prompts"
    )


def describe_unconfirmed_outlier(worst: float, limit: float) -> str | None:
    """Return a message if the worst request's ratio of drift to floor is over `limit`, else None.

    The message is for a mixture of experts with too few outliers for a regression, where a routing
    flip may be the cause.
    """
    if worst <= limit:
        return None
    return (
        f"a request drifts {worst:.1f}x as far as a healthy one. That is a fault such as a bad "
        "batch row, unless rounding sent one of its tokens to another expert. If a version that "
        f"you trust does the same, run that once with {ACCEPT_OUTLIER}"
    )


def describe_insignificant_drift(ratio: float, margin: float, limit: float) -> str | None:
    """Return a message if a drift is over twice the margin but not statistically significant.

    `ratio`, `margin` and the significance `limit` are multiples of a healthy run's drift. Return
    None for a drift that is lower, or that is over the limit.
    """
    if not UNRESOLVED_MARGINS * margin < ratio <= limit:
        return None
    return (
        f"the drift is {ratio:.2f}x that of a healthy run, far above the margin of {margin:g}x, "
        "but these requests are too few or too uneven for that to be statistically significant; "
        "use more prompts"
    )
