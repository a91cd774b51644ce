"""The paired gate: did the same samples score lower than before?"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from ..core.verdict import INCONCLUSIVE, PASSED, REGRESSION, Verdict
from .intervals import least_centre, least_net_share

LENGTH_TOLERANCE = 0.1
_FIRST_LOOK = 64
# The shares of a check's false alarms that go to all its early looks, and to output length.
_EARLY_SHARE = 0.2
_LENGTH_SHARE = 0.2


@dataclass(frozen=True)
class Metric:
    """Scores are in points, and higher is better. Right or wrong is 100 or 0.

    `worst` is the mean score of an engine that knows nothing: 25 where it guesses one of four.
    A fault moves a `smooth` metric a little on every sample, and others a lot on a few.
    """

    name: str
    worst: float = 0.0
    smooth: bool = False


def looks(samples: int, alpha: float, *, early: bool = True) -> list[tuple[int, float]]:
    """After how many samples to judge, and with which share of `alpha`. The last takes them all."""
    sizes, size = [], _FIRST_LOOK
    while early and 2 * size <= samples:
        sizes.append(size)
        size *= 4
    spent = alpha * _EARLY_SHARE if sizes else 0.0
    return [*((size, spent / len(sizes)) for size in sizes), (samples, alpha - spent)]


def shares(alpha: float) -> tuple[float, float]:
    """A look's `alpha`, divided between the scores and the lengths."""
    return alpha * (1 - _LENGTH_SHARE), alpha * _LENGTH_SHARE


def is_binary(*sides: Sequence[float]) -> bool:
    return all({*side} <= {0, 100} for side in sides)


def least_drop(
    before: Sequence[float], after: Sequence[float], alpha: float, *, binary: bool
) -> float:
    """A lower bound of the mean drop. A `binary` score between 0 and 100 is a chance of 100."""
    pairs = list(zip(before, after, strict=True))
    if not binary:
        return least_centre([old - new for old, new in pairs], alpha)
    lost = sum(old * (100 - new) for old, new in pairs) / 100**2
    gained = sum(new * (100 - old) for old, new in pairs) / 100**2
    return 100 * least_net_share(lost, gained, len(pairs), alpha)


def judge(
    before: Sequence[float],
    after: Sequence[float],
    metric: Metric,
    budget: float,
    alpha: float,
    names: Sequence[str] = (),
) -> Verdict:
    """A regression when the drop is surely above `budget` points. `names` are the samples'."""
    if len(after) != len(before) or not all(map(math.isfinite, after)):
        return Verdict(REGRESSION, "paired", f"{metric.name}: a score is missing or not finite")
    if not before:
        return Verdict(INCONCLUSIVE, "paired", "there are no samples")
    binary, drop = is_binary(before, after), fmean(before) - fmean(after)
    low = least_drop(before, after, alpha, binary=binary)
    high = -least_drop(after, before, alpha, binary=binary)
    scores = f"{metric.name} {fmean(after):.2f} against {fmean(before):.2f} on {len(after)} samples"
    summary = f"{scores}: drop {drop:.2f} in [{low:.2f}, {high:.2f}], budget {budget:.2f}"
    data = {"before": list(before), "after": list(after), "budget": budget}
    limit = budget + drop - low
    if low > budget:
        worst = sorted(range(len(after)), key=lambda index: after[index] - before[index])[:3]
        named = ", ".join(
            f"sample {names[i] if names else i} ({before[i]:.4g} to {after[i]:.4g})" for i in worst
        )
        return Verdict(REGRESSION, "paired", summary, drop, limit, [f"worst: {named}"], data)
    detectable = _smallest_failing(before, after, metric, budget, alpha)
    if detectable is None:
        summary = (
            f"{scores}: an engine that knows nothing would score {metric.worst:.2f} and still "
            f"pass with a budget of {budget:.2f}; use more samples, or a task that the model can do"
        )
        return Verdict(INCONCLUSIVE, "paired", summary, drop, None, (), data)
    limit = limit if metric.smooth else detectable
    summary += f"; would have failed at a drop of {limit:.2f}"
    return Verdict(PASSED, "paired", summary, drop, limit, (), data)


def _smallest_failing(
    before: Sequence[float], after: Sequence[float], metric: Metric, budget: float, alpha: float
) -> float | None:
    """The drop that would fail if more and more samples fell to the worst score, if any would."""
    binary = is_binary(before, after)

    def scores(spoiled: int) -> list[float]:
        return [*[metric.worst] * spoiled, *after[spoiled:]]

    def fails(spoiled: int) -> bool:
        return least_drop(before, scores(spoiled), alpha, binary=binary) > budget

    passing, failing = 0, len(before)
    if not fails(failing):
        return None
    while failing - passing > 1:
        middle = (passing + failing) // 2
        passing, failing = (passing, middle) if fails(middle) else (middle, failing)
    return fmean(before) - fmean(scores(failing))


def judge_lengths(before: Sequence[int], after: Sequence[int], alpha: float) -> Verdict | None:
    """A regression when outputs surely grew or shrank by more than a tenth."""
    pairs = list(zip(before, after, strict=True))
    grown = [new - old - LENGTH_TOLERANCE * old for old, new in pairs]
    shrunk = [old - new - LENGTH_TOLERANCE * old for old, new in pairs]
    if max(least_centre(grown, alpha / 2), least_centre(shrunk, alpha / 2)) <= 0:
        return None
    summary = (
        f"outputs have {fmean(after):.1f} tokens on average against {fmean(before):.1f}, "
        f"surely more than {LENGTH_TOLERANCE:.0%} apart"
    )
    change = (fmean(after) - fmean(before)) / max(fmean(before), 1)
    return Verdict(REGRESSION, "length", summary, change, LENGTH_TOLERANCE)
