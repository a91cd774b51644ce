"""The paired gate: did the same samples score lower than before?"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from ..core.verdict import HARD_FAILURE, INCONCLUSIVE, PASSED, REGRESSION, Finding
from .intervals import least_centre, least_net_share
from .rules import Rule, apply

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


@dataclass(frozen=True)
class Look:
    """The samples so far. They may drop by `budget` points. `lengths` are before and after."""

    before: Sequence[float]
    after: Sequence[float]
    metric: Metric
    budget: float
    alpha: float
    names: Sequence[str] = ()
    lengths: Sequence[Sequence[int]] = ()

    @property
    def drop(self) -> float:
        return fmean(self.before) - fmean(self.after)

    def least(self, before: Sequence[float], after: Sequence[float]) -> float:
        binary = is_binary(self.before, self.after)
        return least_drop(before, after, shares(self.alpha)[0], binary=binary)

    @cached_property
    def low(self) -> float:
        return self.least(self.before, self.after)

    @property
    def scores(self) -> str:
        means = f"{fmean(self.after):.2f} against {fmean(self.before):.2f}"
        return f"{self.metric.name} {means} on {len(self.after)} samples"

    def __str__(self) -> str:
        interval = f"[{self.low:.2f}, {-self.least(self.after, self.before):.2f}]"
        return f"{self.scores}: drop {self.drop:.2f} in {interval}, budget {self.budget:.2f}"

    @cached_property
    def smallest_failing(self) -> float | None:
        """The drop that would fail if more and more samples fell to the worst score, if any."""

        def scores(spoiled: int) -> list[float]:
            return [*[self.metric.worst] * spoiled, *self.after[spoiled:]]

        def fails(spoiled: int) -> bool:
            return self.least(self.before, scores(spoiled)) > self.budget

        if not fails(len(self.after)):
            return None
        spoiled = bisect_left(range(len(self.after)), True, lo=1, key=fails)
        return max(self.drop, fmean(self.before) - fmean(scores(spoiled)))


def _not_finite(look: Look) -> str | None:
    whole = len(look.after) == len(look.before) and all(map(math.isfinite, look.after))
    return None if whole else f"{look.metric.name}: a score is missing or not finite"


def _no_samples(look: Look) -> str | None:
    return None if look.before else "there are no samples"


def _dropped(look: Look) -> Finding | None:
    if look.low <= look.budget:
        return None
    before, after, names = look.before, look.after, look.names or range(len(look.after))
    worst = sorted(range(len(after)), key=lambda index: after[index] - before[index])[:3]
    named = ", ".join(f"sample {names[i]} ({before[i]:.4g} to {after[i]:.4g})" for i in worst)
    limit = look.budget + look.drop - look.low
    return Finding(str(look), [f"worst: {named}"], measured=look.drop, limit=limit)


def other_length(look: Look) -> Finding | None:
    if not look.lengths:
        return None
    pairs, alpha = list(zip(*look.lengths, strict=True)), shares(look.alpha)[1] / 2
    grown = [new - old - LENGTH_TOLERANCE * old for old, new in pairs]
    shrunk = [old - new - LENGTH_TOLERANCE * old for old, new in pairs]
    if max(least_centre(grown, alpha), least_centre(shrunk, alpha)) <= 0:
        return None
    before, after = map(fmean, look.lengths)
    summary = (
        f"outputs have {after:.1f} tokens on average against {before:.1f}, "
        f"surely more than {LENGTH_TOLERANCE:.0%} apart"
    )
    change = (after - before) / max(before, 1)
    return Finding(summary, measured=change, limit=LENGTH_TOLERANCE, gate="length")


def _unfailable(look: Look) -> Finding | None:
    summary = (
        f"{look.scores}: an engine that knows nothing would score {look.metric.worst:.2f} and "
        f"still pass with a budget of {look.budget:.2f}; use more samples, or a task that the "
        "model can do"
    )
    return Finding(summary, measured=look.drop) if look.smallest_failing is None else None


def _within(look: Look) -> Finding:
    limit = look.budget + look.drop - look.low if look.metric.smooth else look.smallest_failing
    summary = f"{look}; would have failed at a drop of {limit:.2f}"
    return Finding(summary, measured=look.drop, limit=limit)


RULES = (
    Rule("not-finite", HARD_FAILURE, _not_finite, "A score is missing, NaN or infinite"),
    Rule("no-samples", INCONCLUSIVE, _no_samples, "There are no samples", final=True),
    Rule("dropped", REGRESSION, _dropped, "The drop is surely above the budget", final=True),
    Rule("length", REGRESSION, other_length, "Lengths surely changed by a tenth", final=True),
    Rule("unfailable", INCONCLUSIVE, _unfailable, "Knowing nothing would pass too", final=True),
    Rule("within-budget", PASSED, _within, "No rule above found anything"),
)


def judge(look: Look) -> list[Finding]:
    return apply(RULES, look)
