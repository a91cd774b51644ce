"""The drift gate's statistical tests, on each request's ratio to its floor.

These few numbers are stored with a result, which can so be judged again under other limits.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from ..intervals import least_share, reach
from ..outliers import OUTLIER
from .steps import PHASES, mean

# One for each phase's mean, and one for the count.
_TESTS = len(PHASES) + 1


@dataclass(frozen=True)
class Ratios:
    """The lists hold logarithms, one a request.

    `whole` and `phases` are of a request's mean drift, and `stepwise` of its typical step, in
    which a few large steps do not count. By that, at most `allowed_share` of a healthy engine's
    requests are above the margin. `furthest` and `quarter` are from `outliers.telling`.
    """

    whole: Sequence[float]
    phases: Mapping[str, Sequence[float]]
    stepwise: Sequence[float]
    furthest: float
    alpha: float
    allowed_share: float
    margin: float
    floor: float
    quarter: float = 1.0
    outlier: float = OUTLIER
    yardstick: str = "floor"

    def stored(self) -> dict[str, Any]:
        rest = asdict(self)
        rest["strays"] = rest.pop("allowed_share")
        return {"margin": rest.pop("margin"), "floor": rest.pop("floor"), "ratios": rest}

    @classmethod
    def from_stored(cls, data: Mapping[str, Any]) -> Ratios:
        rest = dict(data["ratios"])
        share = rest.pop("strays")
        return cls(**rest, allowed_share=share, margin=data["margin"], floor=data["floor"])

    @property
    def typical(self) -> float:
        return math.exp(mean(self.whole))

    def shown(self, name: str, times: float, limit: float) -> dict[str, Any]:
        """A finding's figures."""
        words = f"{name} {times:.2f}x {self.yardstick}", f"{limit:.2f}x"
        return {"measured": times, "limit": limit, "shown": words}

    def _least(self, logs: Sequence[float]) -> float:
        return mean(logs) - reach(logs, self.alpha / _TESTS)

    def phases_over_margin(self) -> list[str]:
        """Those in which the geometric mean is surely above the margin."""
        margin = math.log(self.margin)
        return [phase for phase, logs in self.phases.items() if self._least(logs) > margin]

    def requests_over_margin(self) -> int:
        """How many are above it, if that is too many."""
        above = sum(log > math.log(self.margin) for log in self.stepwise)
        return above if above >= self._too_many() else 0

    @property
    def limit(self) -> float:
        """The `typical` at which this run would fail, if all its ratios grew alike."""
        tested = [self._least(logs) for logs in self.phases.values()]
        if (count := self._too_many()) <= len(self.whole):
            tested.append(sorted(self.stepwise)[-count])
        return min(self.margin * math.exp(min(mean(self.whole) - max(tested), 9.0)), self.outlier)

    def _too_many(self) -> int:
        total, alpha, share = len(self.whole), self.alpha / _TESTS, self.allowed_share
        counts = range(math.ceil(total * share), total + 1)
        return next((n for n in counts if least_share(n, total, alpha) > share), total + 1)
