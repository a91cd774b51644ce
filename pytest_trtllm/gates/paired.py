"""The paired gate, which tests whether the same samples now score lower than they did before.

The test is sequential. It looks at the first 64 samples, then at 256 and so on, so that a clear
regression ends a run early. A pass always takes every sample.
"""

from __future__ import annotations

import math
import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Annotated, Any

from ..core import validation as check
from ..core.errors import ConfigError
from ..core.statistics.scores import PlannedLook
from ..core.verdict import HARD_FAILURE, INCONCLUSIVE, PASSED, REGRESSION, Finding
from .intervals import centre_lower_bound, confidence_half_width, net_loss_lower_bound
from .rules import Rule, apply

# The fraction by which outputs may become longer or shorter.
LENGTH_TOLERANCE = 0.1
# A check that could miss the loss of this fraction of the score is inconclusive.
GROSS_LOSS = 0.5
_FIRST_LOOK_SAMPLES = 64
_LOOK_GROWTH = 4
# The fractions of a check's false-alarm probability for all its early looks, and for output length.
_EARLY_SHARE = 0.2
_LENGTH_SHARE = 0.2
# This keeps the perplexity of a broken engine from overflowing.
_MAX_EXPONENT = 100
_WORST_SAMPLES_SHOWN = 3
# The probability with which a drop that is just over the user's budget may pass.
_BUDGET_MISS_RATE = 0.05
# A drop that is this many points over the budget is an artefact of floating point.
_ROUNDING = 1e-9
_ADVICE = "use more samples, a smaller budget, or a task that the model does better"


@dataclass(frozen=True)
class Metric:
    """One way of scoring a sample. Scores are in points, and higher is better.

    An answer that is right or wrong scores 100 or 0. `worst` is the mean score of an engine that
    knows nothing: 25 where it guesses one of four. A fault moves a `smooth` metric a little on
    every sample, and other metrics a lot on a few. A smooth metric's score is -100 ln(value),
    where the value is the figure that users know, such as a perplexity.
    """

    name: str
    worst: float = 0.0
    smooth: bool = False

    @property
    def title(self) -> str:
        """Return the metric's name for messages, where a log-likelihood is shown as perplexity."""
        return "perplexity" if self.name == "log-likelihood" else self.name

    def value(self, score: float) -> float:
        """Convert a score in points to the figure that users know.

        That is a perplexity or the like for a smooth metric, and the score itself for any other.
        """
        return math.exp(min(-score / 100, _MAX_EXPONENT)) if self.smooth else score

    def spelled(self, score: float) -> str:
        """Format a score in points for a message, as a perplexity ("20.086") or as "83.0%"."""
        return f"{self.value(score):.5g}" if self.smooth else f"{score:.1f}%"

    def allowed(self, budget: float | str, score: float) -> float:
        """Return the points by which a user's budget lets a mean score of `score` drop.

        The budget is an amount of the figure that users know, such as 2 of perplexity, or a
        percentage of that figure such as "1%".
        """
        value = self.value(score)
        change = value * float(budget[:-1]) / 100 if isinstance(budget, str) else budget
        return 100 * math.log1p(change / value) if self.smooth else change

    def gross(self, score: float) -> float:
        """Return the drop in points from a mean of `score` that any check must be able to detect.

        That is half of the way down to guessing, or for a smooth metric a doubled perplexity.
        """
        return -100 * math.log(1 - GROSS_LOSS) if self.smooth else GROSS_LOSS * (score - self.worst)


def check_budget(name: str, budget: Any) -> None:
    """Raise ConfigError unless the setting `name` is None, a number from 0 up, or like "1%"."""
    if not isinstance(budget, str):
        check.number(name, budget, 0, optional=True)
    elif not re.fullmatch(r"[0-9]{1,2}(\.[0-9]+)? ?%", budget):
        raise ConfigError(f'{name} is {budget!r}; give points, or a percentage such as "1%"')


# Points, a percentage of the reference's score such as "1%", or None for a healthy run's loss.
Budget = Annotated[float | str | None, check_budget]


def plan_looks(samples: int, alpha: float, *, early: bool = True) -> list[PlannedLook]:
    """Plan a sequential test: after how many samples to judge, and with how much of `alpha` each.

    The last look has all the samples and most of the false-alarm probability `alpha`. An early
    look is planned only if it would save half of the samples, and none if `early` is false.
    """
    early_sizes = []
    size = _FIRST_LOOK_SAMPLES
    while early and 2 * size <= samples:
        early_sizes.append(size)
        size *= _LOOK_GROWTH
    early_alpha = alpha * _EARLY_SHARE if early_sizes else 0.0
    early_looks = [PlannedLook(size, early_alpha / len(early_sizes)) for size in early_sizes]
    return [*early_looks, PlannedLook(samples, alpha - early_alpha)]


def split_alpha(alpha: float) -> tuple[float, float]:
    """Split a false-alarm probability into the parts for testing scores and output lengths."""
    return alpha * (1 - _LENGTH_SHARE), alpha * _LENGTH_SHARE


def is_binary(*sides: Sequence[float]) -> bool:
    """Return whether every score in the given lists is 0 or 100, that is, wrong or right."""
    return all(set(scores) <= {0, 100} for scores in sides)


def drop_lower_bound(
    before: Sequence[float], after: Sequence[float], alpha: float, *, binary: bool
) -> float:
    """Return a lower confidence bound of the mean drop between paired scores, in points.

    `binary` selects McNemar's exact test, for answers that are right or wrong. It takes a score
    between 0 and 100 as the percent probability of being right. Other scores get a sign-flip test.
    """
    pairs = list(zip(before, after, strict=True))
    if not binary:
        return centre_lower_bound([old - new for old, new in pairs], alpha)
    lost = sum(old * (100 - new) for old, new in pairs) / 100**2
    gained = sum(new * (100 - old) for old, new in pairs) / 100**2
    return 100 * net_loss_lower_bound(lost, gained, len(pairs), alpha)


@dataclass(frozen=True)
class Look:
    """One metric's scores on the samples that have run so far, which the paired rules judge.

    Attributes:
        before: Each sample's score in the baseline or reference, in points.
        after: Each sample's score on the engine.
        budget: The points by which the mean score may drop.
        alpha: The false-alarm probability of this look, for scores and lengths together.
        names: Each sample's id. Without them, samples go by their index.
        lengths: Two lists of each output's tokens, before and after. Empty if not compared.
        is_users_budget: Whether the user set the budget. A pass must then show that the drop is
            within it, and not merely fail to show the opposite.
        compared_with: What messages call the scores `before`.
    """

    before: Sequence[float]
    after: Sequence[float]
    metric: Metric
    budget: float
    alpha: float
    names: Sequence[str] = ()
    lengths: Sequence[Sequence[int]] = ()
    is_users_budget: bool = False
    compared_with: str = "before"

    @property
    def drop(self) -> float:
        """Return the points by which the mean score fell. It is negative if the score rose."""
        return fmean(self.before) - fmean(self.after)

    @cached_property
    def low(self) -> float:
        """Return the lower confidence bound of the drop in the mean score, in points."""
        return self._drop_bound_with(self.after)

    def _drop_bound_with(self, after: Sequence[float]) -> float:
        """Return the lower confidence bound of the drop, had the engine scored `after`."""
        score_alpha, _ = split_alpha(self.alpha)
        binary = is_binary(self.before, self.after)
        return drop_lower_bound(self.before, after, score_alpha, binary=binary)

    @cached_property
    def limit(self) -> float | None:
        """Return the drop in points at which this check fails, or None if no drop could fail it.

        For a run that has failed, or a smooth metric, that is the budget plus the margin of error.
        Otherwise it is found by making samples wrong, which is how faults move such a metric.
        """
        if self.low > self.budget or (self.metric.smooth and self.smallest_failing is not None):
            return self.budget + self.drop - self.low
        return self.smallest_failing

    @cached_property
    def smallest_failing(self) -> float | None:
        """Return the first drop in points that fails, as ever more samples get the worst score.

        Return None if the check would pass even with the worst score on every sample.
        """

        def spoiled_scores(count: int) -> list[float]:
            """Return the engine's scores with the first `count` replaced by the worst score."""
            return [*[self.metric.worst] * count, *self.after[count:]]

        def fails(count: int) -> bool:
            """Return whether the check would fail if `count` samples got the worst score."""
            return self._drop_bound_with(spoiled_scores(count)) > self.budget

        if not fails(len(self.after)):
            return None
        fewest = bisect_left(range(len(self.after)), True, lo=1, key=fails)
        return max(self.drop, fmean(self.before) - fmean(spoiled_scores(fewest)))

    def finding(self, remark: str = "", *details: str) -> Finding:
        """Return a finding with the mean scores before and after, and the limit if there is one.

        Its summary shows the limit as a score, and ends with `remark`. The limit is the user's
        budget if there is one, and otherwise the drop at which the check fails.
        """
        limit = self.budget if self.is_users_budget else self.limit
        metric, mean_before = self.metric, fmean(self.before)
        after, before = metric.spelled(fmean(self.after)), metric.spelled(mean_before)
        change = f"{metric.title} {after} ({self.compared_with} {before})"
        summary = f"{change} on {len(self.after):,} samples"
        failing_score = "-"
        if limit is not None:
            failing_score = metric.spelled(mean_before - limit)
            summary += f"; the limit is {failing_score}"
        shown = (change, failing_score)
        return Finding(summary + remark, details, measured=self.drop, limit=limit, shown=shown)


def _not_finite(look: Look) -> str | None:
    """Return a message if any of the engine's scores is missing, NaN or infinite, else None."""
    if len(look.after) == len(look.before) and all(map(math.isfinite, look.after)):
        return None
    return f"{look.metric.name}: a score is missing or not finite"


def _no_samples(look: Look) -> str | None:
    """Return a message if there are no samples to compare, and else None."""
    return None if look.before else "there are no samples"


def _worse(look: Look) -> Finding | None:
    """Return a finding if the mean score fell by significantly more than the budget, else None.

    The finding names the three samples that fell most.
    """
    if look.low <= look.budget:
        return None
    before, after, spelled = look.before, look.after, look.metric.spelled
    names = look.names or range(len(after))
    worst_first = sorted(range(len(after)), key=lambda index: after[index] - before[index])
    examples = [
        f"id {names[index]} has {spelled(after[index])} "
        f"({look.compared_with} {spelled(before[index])})"
        for index in worst_first[:_WORST_SAMPLES_SHOWN]
    ]
    return look.finding("", f"{look.metric.title} of the worst samples: {', '.join(examples)}")


def length_changed(look: Look) -> Finding | None:
    """Return a finding if outputs became significantly more than 10% longer or shorter.

    Return None if they did not, or if lengths are not compared.
    """
    if not look.lengths:
        return None
    pairs = list(zip(*look.lengths, strict=True))
    _, length_alpha = split_alpha(look.alpha)
    excess_growth = [new - old - LENGTH_TOLERANCE * old for old, new in pairs]
    excess_shrinkage = [old - new - LENGTH_TOLERANCE * old for old, new in pairs]
    bounds = (
        centre_lower_bound(side, length_alpha / 2) for side in (excess_growth, excess_shrinkage)
    )
    if max(bounds) <= 0:
        return None
    before, after = map(fmean, look.lengths)
    summary = (
        f"outputs now have {after:.1f} tokens on average, and had {before:.1f}; the limit is a "
        f"change of {LENGTH_TOLERANCE:.0%}"
    )
    change = (after - before) / max(before, 1)
    measured = f"length {after:.1f} tokens ({look.compared_with} {before:.1f})"
    shown = measured, f"{LENGTH_TOLERANCE:.0%}"
    return Finding(summary, measured=change, limit=LENGTH_TOLERANCE, gate="length", shown=shown)


def _budget_unresolved(look: Look) -> Finding | None:
    """Return a finding if the samples do not show on which side of the user's budget the drop is.

    It estimates how many samples would, from the margin of error, which falls with their root.
    """
    if not look.is_users_budget:
        return None
    drops = [old - new for old, new in zip(look.before, look.after, strict=True)]
    margin = confidence_half_width(drops, _BUDGET_MISS_RATE)
    if look.drop + margin <= look.budget + _ROUNDING:
        return None
    remark = ", and chance could explain that it is within it"
    if look.drop > look.budget:
        remark = ", but chance could explain that it is beyond it"
        margin = max(look.drop - look.low, 0) if math.isfinite(look.low) else math.inf
    distance = abs(look.budget - look.drop)
    advice = "use more samples"
    if distance > _ROUNDING and math.isfinite(margin):
        needed = max(math.ceil(len(drops) * (margin / distance) ** 2), len(drops) + 1)
        advice = f"at this score, about {needed:,} samples would decide"
    return look.finding(f"{remark}; {advice}")


def _unfailable(look: Look) -> Finding | None:
    """Return a finding if even the worst score on every sample would pass, and else None."""
    if look.limit is not None:
        return None
    look = replace(look, is_users_budget=False)
    return look.finding(f", but an engine that knows nothing would pass too; {_ADVICE}")


def _too_loose(look: Look) -> Finding | None:
    """Return a finding if losing half the score, or doubling a perplexity, would still pass."""
    if (look.limit or 0) > look.metric.gross(fmean(look.before)):
        look = replace(look, is_users_budget=False)
        return look.finding(f", so a gross loss could pass; {_ADVICE}")
    return None


RULES: tuple[Rule[Look], ...] = (
    Rule("not-finite", HARD_FAILURE, _not_finite, "A score is missing, NaN or infinite"),
    Rule("no-samples", INCONCLUSIVE, _no_samples, "There are no samples", final=True),
    Rule("worse", REGRESSION, _worse, "The drop is significantly over budget", final=True),
    Rule(
        "length", REGRESSION, length_changed, "Lengths changed significantly over 10%", final=True
    ),
    Rule(
        "budget-unresolved",
        INCONCLUSIVE,
        _budget_unresolved,
        "The drop is not significantly within the user's budget, nor over it",
        final=True,
    ),
    Rule("unfailable", INCONCLUSIVE, _unfailable, "Knowing nothing would pass too", final=True),
    Rule("loose", INCONCLUSIVE, _too_loose, "Losing half the score would pass too", final=True),
    Rule("within-budget", PASSED, Look.finding, "No rule above found anything"),
)


def judge(look: Look) -> list[Finding]:
    """Apply the paired gate's rules to one metric's scores so far, and return their findings."""
    return apply(RULES, look)
