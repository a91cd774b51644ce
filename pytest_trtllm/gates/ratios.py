"""The drift gate's statistical tests, on each request's ratio to its floor.

These few numbers are stored with a result, which can so be judged again under other limits.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .intervals import least_share, reach
from .tracks import PHASES, mean

# One for each phase's mean, and one for the count.
_TESTS = len(PHASES) + 1


@dataclass(frozen=True)
class Ratios:
    """The lists hold logarithms, one a request. `furthest` is held against the far-out limit.

    `whole` and `phases` are of a request's mean drift, and `stepwise` of its typical step, in
    which a few large steps do not count. By that, at most a share of `strays` of a healthy
    engine's requests are above the margin.
    """

    whole: Sequence[float]
    phases: Mapping[str, Sequence[float]]
    stepwise: Sequence[float]
    furthest: float
    alpha: float
    strays: float

    @property
    def typical(self) -> float:
        return math.exp(mean(self.whole))

    def phases_above(self, margin: float) -> list[str]:
        """Those in which the geometric mean is surely above the margin."""
        return [
            phase
            for phase, logs in self.phases.items()
            if mean(logs) - reach(logs, self.alpha / _TESTS) > math.log(margin)
        ]

    def excess(self, margin: float) -> str | None:
        if phases := self.phases_above(margin):
            return f"in {' and '.join(phases)} surely above the margin of {margin:g}x"
        # A fault hits requests unevenly, and that spread widens the mean's own interval.
        above = sum(log > math.log(margin) for log in self.stepwise)
        if above >= self._too_many():
            return f"{above} of {len(self.whole)} requests are above the margin of {margin:g}x"
        return None

    def limit(self, margin: float, far_out: float) -> float:
        """The `typical` at which a run of this shape would fail."""
        gaps = [reach(logs, self.alpha / _TESTS) for logs in self.phases.values()]
        if (count := self._too_many()) <= len(self.whole):
            gaps.append(mean(self.whole) - sorted(self.stepwise)[-count])
        return min(margin * math.exp(min(*gaps, 9.0)), far_out)

    def _too_many(self) -> int:
        total, alpha = len(self.whole), self.alpha / _TESTS
        counts = range(math.ceil(total * self.strays), total + 1)
        return next((n for n in counts if least_share(n, total, alpha) > self.strays), total + 1)
