"""Where a run went wrong, and the figures behind its verdict."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...core.measurements import MeasuredStep
from ...core.verdict import Finding
from ..distance import chance
from . import patterns
from .comparison import Comparison
from .steps import PHASES, Step, mean

_TEXTS_OF_A_FAILURE = 4
_COMPARED = {"top-k": "the top 5 logprobs", "chosen": "one logprob", "tokens": "token ids"}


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
    positions: dict[int, list[Step]] = {}
    for step in run.steps:
        positions.setdefault(step.position, []).append(step)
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
        data["pattern"] = patterns.pattern(requests, far, ratios.margin)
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
