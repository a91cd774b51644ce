"""Where a regression's drift lies, and what that points to. A hint, which no verdict rests on."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate

from .steps import ComparedRequest, Step, mean, ratio

# One part is only called healthy beside another on this many steps, and with this contrast.
_LEAST_STEPS = 12
_CONTRAST = 1.8
# Rounding itself grows with the position, so a sudden start must stand out more.
_SUDDEN = 3.0

EVERYWHERE = "everywhere: the weights, quantisation, sharding or a kernel of every step"
SAMPLER = "the tokens alone, as the probabilities are right: the sampler, or a penalty left on"
_CAUSES = {
    "decode": "the KV cache, positions, CUDA graphs or a decode kernel",
    "prefill": "chunked prefill or a context kernel",
}


def pattern(
    requests: Sequence[ComparedRequest], far: Sequence[ComparedRequest], margin: float
) -> str:
    """`far` are the requests that are outliers."""
    found = _groups(requests, margin) or _few(requests, far, margin) or _stretch(requests, margin)
    return found or EVERYWHERE


def _apart(sick: Sequence[Step], rest: Sequence[Step], margin: float) -> bool:
    if not sick or len(rest) < _LEAST_STEPS:
        return False
    return ratio(rest) <= margin < ratio(sick) and ratio(sick) >= _CONTRAST * ratio(rest)


def _steps(requests: Sequence[ComparedRequest]) -> list[Step]:
    return [step for request in requests for step in request.steps]


def _groups(requests: Sequence[ComparedRequest], margin: float) -> str | None:
    groups: dict[str, list[Step]] = {}
    for request in requests:
        groups.setdefault(request.group, []).extend(request.steps)
    sick = [name for name, steps in groups.items() if ratio(steps) > margin]
    well = [step for name in groups if name not in sick for step in groups[name]]
    if not _apart([step for name in sick for step in groups[name]], well, margin):
        return None
    return f"{' and '.join(sick)} only: how adapters are loaded, scaled or given to requests"


def _few(
    requests: Sequence[ComparedRequest], far: Sequence[ComparedRequest], margin: float
) -> str | None:
    rest = _steps([request for request in requests if not any(request is one for one in far)])
    if not 0 < len(far) <= max(1, len(requests) // 8) or not rest or ratio(rest) > margin:
        return None
    which = "one batch row" if len(far) == 1 else f"{len(far)} batch rows"
    return f"{which} only: batching, padding, or what sets {far[0].name} apart"


def _stretch(requests: Sequence[ComparedRequest], margin: float) -> str | None:
    onsets = [
        (
            _onset([(r.offset + s.position, s) for r in requests for s in r.steps], margin),
            "position",
        ),
        (_onset([(s.position, s) for s in _steps(requests)], margin), "output token"),
    ]
    (_, start), unit = max(onsets)
    since = f"from {unit} {start} on" if start else None
    later = [
        step
        for request in requests
        for step in request.steps
        if step.position + request.offset * (unit == "position") >= start
    ]
    for phase, causes in _CAUSES.items():
        own, others = ([s for s in later if (s.phase == phase) == same] for same in (True, False))
        if _apart(own, others, margin):
            return f"{', '.join(filter(None, (f'{phase} only', since)))}: {causes}"
    return since and f"{since}: a limit there, such as a cache block, a window or RoPE's range"


def _onset(placed: Sequence[tuple[int, Step]], margin: float) -> tuple[float, int]:
    """The place that best divides healthy steps from later sick ones, after its score; or zeros."""
    placed = sorted(placed, key=lambda pair: pair[0])
    steps = [step for _, step in placed]
    logs = [step.log_ratio for step in steps]
    centre, total = mean(logs), len(logs)
    sums = list(accumulate(log - centre for log in logs))
    cuts = [at for at in range(1, total) if placed[at - 1][0] < placed[at][0]]
    scores = [(-sums[at - 1] / math.sqrt(at * (total - at)), at) for at in cuts]
    score, cut = max(scores, default=(0.0, 0))
    # Without healthy decode steps before it, the onset is only the end of the prefill.
    before = [step for step in steps[:cut] if step.phase == "decode"]
    if _apart(steps[cut:], before, margin) and ratio(steps[cut:]) >= _SUDDEN * ratio(before):
        return score, placed[cut][0]
    return 0.0, 0
