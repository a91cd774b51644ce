"""Where a run went wrong, and what that points to. No verdict rests on these hints."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate

from ...core.verdict import Finding
from ...gates.distance import chance
from .comparison import Comparison
from .steps import PHASES, ComparedRequest, MeasuredStep, Step, grouped, mean, ratio

_TEXTS_OF_A_FAILURE = 4
_COMPARED = {"top-k": "the top 5 logprobs", "chosen": "one logprob", "tokens": "token ids"}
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


def at_step(run: Comparison, index: int, step: Step, summary: str = "", **data: str) -> Finding:
    def described(token: int) -> str:
        sides = (("is", step.actual), ("should be", step.expected))
        chances = [
            f"{side} {'' if token in known else '<= '}{chance(known, token):.3f}"
            for side, known in sides
            if known
        ]
        return f"{run.texts.get(token, token)!r} (probability {', '.join(chances)})"

    where = f"at {run.requests[index].name}, position {step.position}, {step.phase}:"
    tokens = f"expected {described(step.wanted)}, got {described(step.token)}"
    if step.token == step.wanted and step.actual:
        moved = most_moved(step)
        tokens = f"the expected token {described(step.token)}"
        tokens += f", but {described(moved)}" if moved != step.token else ""
    worst = {"request": index, "position": step.position, "phase": step.phase}
    return Finding(summary, (where, f"  {tokens}"), data={"worst": worst, **data})


def most_moved(step: MeasuredStep) -> int:
    """The oracle's token whose probability the engine has changed most."""

    def gap(token: int) -> float:
        wanted = chance(step.expected, token)
        return abs(wanted - chance(step.actual, token, wanted))

    return max(step.expected, key=gap) if step.expected and step.actual else step.token


def worst_step(run: Comparison, index: int, phases: Sequence[str] = PHASES) -> Step | None:
    steps = (step for step in run.counted[index].steps if step.phase in phases)
    return max(steps, key=lambda step: step.drift - step.floor, default=None)


def blame(run: Comparison) -> Finding:
    """The worst step of the worst request, in the phases that are above the margin."""
    phases = run.ratios.phases_over_margin() or PHASES
    places = ((index, worst_step(run, index, phases)) for index in run.how_far)
    count = f"{len(run.outliers)} of {len(run.counted)} requests stand out" * bool(run.outliers)
    return next(at_step(run, index, step, count) for index, step in places if step)


def figures(run: Comparison, failed: bool, by_size: bool) -> Finding:
    """Only a drift that fails `by_size` has a pattern."""
    ratios, requests = run.ratios, list(run.counted.values())
    phases = {phase: math.exp(mean(logs)) for phase, logs in ratios.phases.items()}
    positions = grouped((step.position, step) for step in run.steps)
    shown = [run.counted[i] for i in run.how_far][: _TEXTS_OF_A_FAILURE if failed else 1]
    data = {
        **ratios.stored(),
        "evidence": run.evidence_level,
        "drift": run.drift,
        "steps": len(run.steps),
        "phases": phases,
        "requests": [_means(request.steps) for request in requests],
        "positions": [[at, *_means(steps)] for at, steps in sorted(positions.items())],
        "texts": [{"name": r.name, "steps": [_spelled(run, s) for s in r.steps]} for r in shown],
    }
    if by_size:
        far = [run.counted[index] for index in run.outliers]
        found = _groups(requests, ratios.margin) or _few(requests, far, ratios.margin)
        data["pattern"] = found or _stretch(requests, ratios.margin) or EVERYWHERE
    summary = (
        f"{', '.join(f'{phase} {ratio:.2f}x' for phase, ratio in phases.items())}; mean drift "
        f"{run.drift:.2g}, {ratios.yardstick} {run.floor:.2g}, over {len(run.steps)} tokens of "
        f"{len(requests)} requests, by {_COMPARED[run.evidence_level]}"
    )
    return Finding(summary, data=data, **ratios.shown("drift", ratios.typical, ratios.limit))


def _spelled(run: Comparison, step: Step) -> list[object]:
    wanted, token = (run.texts.get(one, str(one)) for one in (step.wanted, step.token))
    return [step.position, step.phase, wanted, token, *_means([step])]


def _means(steps: Sequence[Step]) -> list[float]:
    return [round(mean([s.drift for s in steps]), 6), round(mean([s.floor for s in steps]), 6)]


def _apart(sick: Sequence[Step], rest: Sequence[Step], margin: float) -> bool:
    if not sick or len(rest) < _LEAST_STEPS:
        return False
    return ratio(rest) <= margin < ratio(sick) and ratio(sick) >= _CONTRAST * ratio(rest)


def _steps(requests: Sequence[ComparedRequest]) -> list[Step]:
    return [step for request in requests for step in request.steps]


def _groups(requests: Sequence[ComparedRequest], margin: float) -> str | None:
    groups = grouped((request.group, step) for request in requests for step in request.steps)
    sick = [name for name, steps in groups.items() if ratio(steps) > margin]
    well = [step for name in groups if name not in sick for step in groups[name]]
    if not _apart([step for name in sick for step in groups[name]], well, margin):
        return None
    return f"{' and '.join(sick)} only: how adapters are loaded, scaled or given to requests"


def _few(
    requests: Sequence[ComparedRequest], far: Sequence[ComparedRequest], margin: float
) -> str | None:
    """`far` are the requests that are outliers."""
    rest = _steps([request for request in requests if not any(request is one for one in far)])
    if not 0 < len(far) <= max(1, len(requests) // 8) or not rest or ratio(rest) > margin:
        return None
    which = "one batch row" if len(far) == 1 else f"{len(far)} batch rows"
    return f"{which} only: batching, padding, or what sets {far[0].name} apart"


def _stretch(requests: Sequence[ComparedRequest], margin: float) -> str | None:
    places = {
        "position": [(r.offset + step.position, step) for r in requests for step in r.steps],
        "output token": [(step.position, step) for step in _steps(requests)],
    }
    (_, start), unit = max((_onset(placed, margin), unit) for unit, placed in places.items())
    since = f"from {unit} {start} on" if start else None
    later = [step for place, step in places[unit] if place >= start]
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
