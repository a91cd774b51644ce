"""The paired gate: did the same samples score lower than before?"""

from __future__ import annotations

import math
import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Annotated, Any

from ..core import validation as check
from ..core.errors import ConfigError
from ..core.verdict import HARD_FAILURE, INCONCLUSIVE, PASSED, REGRESSION, Finding
from .intervals import least_centre, least_net_share
from .rules import Rule, apply

LENGTH_TOLERANCE = 0.1
# A test must be able to see the loss of this share of what the model knows.
GROSS = 0.5
_FIRST_LOOK = 64
# The shares of a check's false alarms that go to all its early looks, and to output length.
_EARLY_SHARE = 0.2
_LENGTH_SHARE = 0.2
_SHARPEN = "use more samples, a smaller budget, or a task that the model does better"


@dataclass(frozen=True)
class Metric:
    """Scores are in points, and higher is better. Right or wrong is 100 or 0.

    `worst` is the mean score of an engine that knows nothing: 25 where it guesses one of four.
    A fault moves a `smooth` metric a little on every sample, and others a lot on a few. Such a
    score is -100 ln(value), where the value is what users know, such as a perplexity.
    """

    name: str
    worst: float = 0.0
    smooth: bool = False

    @property
    def title(self) -> str:
        return "perplexity" if self.name == "log-likelihood" else self.name

    def value(self, score: float) -> float:
        return math.exp(min(-score / 100, 100)) if self.smooth else score

    def spelled(self, score: float) -> str:
        return f"{self.value(score):.5g}" if self.smooth else f"{score:.1f}%"

    def allowed(self, budget: float | str, score: float) -> float:
        """The points that a budget, which is of the value, lets a mean of `score` drop."""
        value = self.value(score)
        change = value * float(budget[:-1]) / 100 if isinstance(budget, str) else budget
        return 100 * math.log1p(change / value) if self.smooth else change

    def gross(self, score: float) -> float:
        return -100 * math.log(1 - GROSS) if self.smooth else GROSS * (score - self.worst)


def check_budget(name: str, budget: Any) -> None:
    if not isinstance(budget, str):
        check.number(name, budget, 0, optional=True)
    elif not re.fullmatch(r"[0-9]{1,2}(\.[0-9]+)? ?%", budget):
        raise ConfigError(f'{name} is {budget!r}; give points, or a percentage such as "1%"')


# Points, a percentage of the reference's score such as "1%", or None for a healthy run's loss.
Budget = Annotated[float | str | None, check_budget]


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

    def finding(self, limit: float | None, remark: str = "", *details: str) -> Finding:
        """`limit` is a drop, which is told as the score that it leads to."""
        metric, before = self.metric, fmean(self.before)
        change = f"{metric.title} {metric.spelled(before)} -> {metric.spelled(fmean(self.after))}"
        last = "-" if limit is None else metric.spelled(before - limit)
        summary = f"{change} on {len(self.after):,} samples"
        summary += f"; the limit is {last}" * (limit is not None) + remark
        return Finding(summary, details, measured=self.drop, limit=limit, shown=(change, last))

    @cached_property
    def limit(self) -> float | None:
        """The drop at which it would fail."""
        if self.low > self.budget or (self.metric.smooth and self.smallest_failing is not None):
            return self.budget + self.drop - self.low
        return self.smallest_failing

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
    spelled = look.metric.spelled
    named = (f"sample {names[i]} ({spelled(before[i])} -> {spelled(after[i])})" for i in worst)
    return look.finding(look.limit, "", f"worst: {', '.join(named)}")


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
        f"outputs now have {after:.1f} tokens on average, and had {before:.1f}; the limit is a "
        f"change of {LENGTH_TOLERANCE:.0%}"
    )
    change = (after - before) / max(before, 1)
    shown = f"length {before:.1f} -> {after:.1f} tokens", f"{LENGTH_TOLERANCE:.0%}"
    return Finding(summary, measured=change, limit=LENGTH_TOLERANCE, gate="length", shown=shown)


def _unfailable(look: Look) -> Finding | None:
    dead = f", but an engine that knows nothing would pass too; {_SHARPEN}"
    return look.finding(None, dead) if look.limit is None else None


def _loose(look: Look) -> Finding | None:
    gross = (look.limit or 0) > look.metric.gross(fmean(look.before))
    return look.finding(look.limit, f", so a gross loss could pass; {_SHARPEN}") if gross else None


RULES: tuple[Rule[Look], ...] = (
    Rule("not-finite", HARD_FAILURE, _not_finite, "A score is missing, NaN or infinite"),
    Rule("no-samples", INCONCLUSIVE, _no_samples, "There are no samples", final=True),
    Rule("dropped", REGRESSION, _dropped, "The drop is surely above the budget", final=True),
    Rule("length", REGRESSION, other_length, "Lengths surely changed by a tenth", final=True),
    Rule("unfailable", INCONCLUSIVE, _unfailable, "Knowing nothing would pass too", final=True),
    Rule("loose", INCONCLUSIVE, _loose, "Losing half the score would pass too", final=True),
    Rule(
        "within-budget",
        PASSED,
        lambda look: look.finding(look.limit),
        "No rule above found anything",
    ),
)


def judge(look: Look) -> list[Finding]:
    return apply(RULES, look)
