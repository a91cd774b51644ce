"""The paired gate: did the same samples score lower than before?"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from ..core.verdict import INCONCLUSIVE, PASSED, REGRESSION, Verdict
from .intervals import least_share, reach

LENGTH_TOLERANCE = 0.1


@dataclass(frozen=True)
class Metric:
    """Scores run from `worst` upwards, in points. A `binary` one is 0 or 100."""

    name: str
    binary: bool = False
    worst: float = 0.0


def drop_interval(drops: Sequence[float], metric: Metric, alpha: float) -> tuple[float, float]:
    """Each end is a one-sided bound. For right or wrong, "above 0" is McNemar's exact test."""
    if not metric.binary:
        return fmean(drops) - reach(drops, alpha), fmean(drops) + reach(drops, alpha)
    lost, gained = sum(drop > 0 for drop in drops), sum(drop < 0 for drop in drops)
    changed = lost + gained
    scale = 100 * changed / len(drops)
    return (
        scale * (2 * least_share(lost, changed, alpha) - 1),
        scale * (1 - 2 * least_share(gained, changed, alpha)),
    )


def judge(
    before: Sequence[float], after: Sequence[float], metric: Metric, budget: float, alpha: float
) -> Verdict:
    """A regression when the drop is surely above `budget` points."""
    if len(after) != len(before) or not all(map(math.isfinite, after)):
        return Verdict(REGRESSION, "paired", f"{metric.name}: a score is missing or not finite")
    if not before:
        return Verdict(INCONCLUSIVE, "paired", "there are no samples")
    drops = [old - new for old, new in zip(before, after, strict=True)]
    drop = fmean(drops)
    low, high = drop_interval(drops, metric, alpha)
    detectable = _smallest_failing(before, after, metric, budget, alpha)
    scores = f"{metric.name} {fmean(after):.2f} against {fmean(before):.2f} on {len(drops)} samples"
    interval = f"drop {drop:.2f} in [{low:.2f}, {high:.2f}], budget {budget:.2f}"
    data = {"before": list(before), "after": list(after), "budget": budget}
    if low > budget:
        worst = sorted(range(len(drops)), key=lambda index: -drops[index])[:3]
        named = ", ".join(f"sample {i} ({before[i]:.3g} to {after[i]:.3g})" for i in worst)
        summary = f"{scores}: {interval}"
        return Verdict(
            REGRESSION, "paired", summary, drop, budget + drop - low, [f"worst: {named}"], data
        )
    if detectable is None:
        summary = f"{scores}: too few, or scored too low, for any drop to fail; use more samples"
        return Verdict(INCONCLUSIVE, "paired", summary, drop, None, (), data)
    summary = f"{scores}: {interval}; would have failed at a drop of {detectable:.2f}"
    return Verdict(PASSED, "paired", summary, drop, detectable, (), data)


def _smallest_failing(
    before: Sequence[float], after: Sequence[float], metric: Metric, budget: float, alpha: float
) -> float | None:
    """The drop that would fail if more and more samples fell to the worst score, if any would."""

    def drops(spoiled: int) -> list[float]:
        scores = [*[metric.worst] * spoiled, *after[spoiled:]]
        return [old - new for old, new in zip(before, scores, strict=True)]

    def fails(spoiled: int) -> bool:
        return drop_interval(drops(spoiled), metric, alpha)[0] > budget

    passing, failing = 0, len(before)
    if not fails(failing):
        return None
    while failing - passing > 1:
        middle = (passing + failing) // 2
        passing, failing = (passing, middle) if fails(middle) else (middle, failing)
    return fmean(drops(failing))


def judge_lengths(before: Sequence[int], after: Sequence[int], alpha: float) -> Verdict | None:
    """A regression when outputs surely grew or shrank by more than a tenth."""
    changes = [new - old for old, new in zip(before, after, strict=True)]
    if abs(fmean(changes)) - reach(changes, alpha / 2) <= LENGTH_TOLERANCE * fmean(before):
        return None
    summary = (
        f"outputs have {fmean(after):.1f} tokens on average against {fmean(before):.1f}, "
        f"surely more than {LENGTH_TOLERANCE:.0%} apart"
    )
    change = fmean(changes) / max(fmean(before), 1)
    return Verdict(REGRESSION, "length", summary, change, LENGTH_TOLERANCE)
