"""How far apart two engines are on one stage's twins, and how much of that is systematic.

At each step the engines' difference is taken in both twins. Rounding errors are independent between
the twins, and a fault's effect is nearly the same in both. So the correlation of the two
differences is the share of their variance that is systematic. That needs no noise floor.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, median
from typing import NamedTuple

from ...core.generation import Logprobs
from ...gates.distance import TOP_K, drift, evidence_level_for, is_finite, top
from .measure import Choice, EngineRun
from .twins import Twins

# Servers take logprobs in float32, so one nearer to zero than this says little of its log-odds.
_HIGHEST_LOGPROB = -1e-5


class Step(NamedTuple):
    """One step that both engines reached, in one twin of a pair, and the drift between them."""

    pair: Twins
    twin: int
    position: int
    choices: tuple[Choice, Choice]
    drift: float

    @property
    def place(self) -> str:
        """The step's place, as messages give it."""
        suffix = ", in its twin" if self.twin else ""
        return f"token {self.position} of {self.pair.name}{suffix}"

    @property
    def is_identical(self) -> bool:
        """Whether the engines chose the same token, and agree on each logprob that both gave."""
        first, second = self.choices
        shared = first.logprobs.keys() & second.logprobs.keys()
        agree = all(first.logprobs[token] == second.logprobs[token] for token in shared)
        return first.token == second.token and bool(shared) and agree


class _Moments(NamedTuple):
    """The mean product and the mean square of the engines' differences in the two twins.

    `shift` is their mean with its sign, which is positive if the first engine is surer of the
    path's token.
    """

    product: float
    square: float
    shift: float


@dataclass(frozen=True)
class Comparison:
    """The runs of two engines on one stage. `pairs` has the twins of every stage."""

    stage: str
    pairs: Sequence[Twins]
    runs: tuple[EngineRun, EngineRun]

    @cached_property
    def indices(self) -> list[int]:
        """The indices of this stage's pairs."""
        return [index for index, pair in enumerate(self.pairs) if pair.stage == self.stage]

    @cached_property
    def level(self) -> str:
        """The level of evidence that both engines give: top-k logprobs, or the chosen token's."""
        return evidence_level_for(min(run.info.best_logprobs(TOP_K) or 0 for run in self.runs))

    @cached_property
    def requests(self) -> list[list[Step]]:
        """The steps of each request, leaving out those where an engine gave no finite logprobs."""
        requests = (list(self._steps(index, twin)) for index in self.indices for twin in (0, 1))
        return [steps for steps in requests if steps]

    def _steps(self, index: int, twin: int) -> Iterator[Step]:
        """Yield the steps of one twin of a pair for which both engines gave finite logprobs."""
        traces = [run.traces[index][twin].choices for run in self.runs]
        for position, (first, second) in enumerate(zip(*traces, strict=False)):
            if _is_usable(first) and _is_usable(second):
                known = top(first.logprobs, TOP_K if self.level == "top-k" else 1)
                distance = drift(known, second.token, second.logprobs, self.level)
                yield Step(self.pairs[index], twin, position, (first, second), distance)

    @cached_property
    def steps(self) -> list[Step]:
        """The steps of all requests, in order."""
        return [step for steps in self.requests for step in steps]

    @cached_property
    def drift(self) -> float:
        """The mean drift between the engines, or zero if no step was compared."""
        return fmean(step.drift for step in self.steps) if self.steps else 0.0

    @cached_property
    def _moments(self) -> list[list[_Moments]]:
        """Each pair's moments, at the steps for which all four traces score the path's token."""
        by_pair = []
        for index in self.indices:
            traces = [trace.choices for run in self.runs for trace in run.traces[index]]
            steps = zip(self.pairs[index].path, *traces, strict=False)
            moments = (_step_moments(token, choices, self.level) for token, *choices in steps)
            by_pair.append([step for step in moments if step])
        return [moments for moments in by_pair if moments]

    @cached_property
    def _typical_square(self) -> float:
        """The median over steps of the mean squared difference, in squared nats."""
        squares = [step.square for steps in self._moments for step in steps]
        return median(squares) if squares else 0.0

    @cached_property
    def shares(self) -> list[float]:
        """Each pair's estimate of the systematic share of the difference, from -1 to 1."""
        shares = []
        for moments in self._moments:
            differing = [step for step in moments if step.square]
            # Without weights, one routing flip or one sensitive step would decide a pair's share.
            weights = [1 / (step.square + self._typical_square) for step in differing]
            weighted = list(zip(weights, differing, strict=True))
            product = sum(weight * step.product for weight, step in weighted)
            square = sum(weight * step.square for weight, step in weighted)
            shares.append(product / square if square else 0.0)
        return shares

    @property
    def shifts(self) -> list[float]:
        """For each pair, how much surer the first engine is of the path's tokens, in nats."""
        return [fmean(step.shift for step in moments) for moments in self._moments]

    @property
    def share(self) -> float:
        """The share of the difference's variance that recurs in the twins, from 0 to 1."""
        return max(fmean(self.shares), 0.0) if self.shares else 0.0

    def share_with_bias(self, bias: float) -> float:
        """Return the share at which the systematic part would typically be `bias` nats large."""
        return bias**2 / self._typical_square if self._typical_square else math.inf


def _is_usable(choice: Choice) -> bool:
    """Return whether an engine gave finite logprobs at a step, with its own token's among them."""
    return choice.token in choice.logprobs and is_finite(choice.logprobs, choice.token)


def _step_moments(token: int, choices: Sequence[Choice], level: str) -> _Moments | None:
    """Return one step's moments, or None if it has nothing that all four traces measured.

    `choices` are the first engine's in both twins, and then the second's. What is compared is the
    log-odds of the path's `token`, and with top-k logprobs also its lead over each rival.
    """
    steps = [choice.logprobs for choice in choices]
    if not all(map(_is_usable, choices)) or not _all_score(steps, token):
        return None
    values = []
    if all(step[token] < _HIGHEST_LOGPROB for step in steps):
        values.append([step[token] - math.log(-math.expm1(step[token])) for step in steps])
    for rival in top(steps[0]) if level == "top-k" else ():
        if rival != token and _all_score(steps, rival):
            values.append([step[token] - step[rival] for step in steps])
    if not values:
        return None
    differences = [(row[0] - row[2], row[1] - row[3]) for row in values]
    return _Moments(
        product=fmean(first * second for first, second in differences),
        square=fmean((first**2 + second**2) / 2 for first, second in differences),
        shift=fmean(differences[0]),
    )


def _all_score(steps: Sequence[Logprobs], token: int) -> bool:
    """Return whether each of the steps has a finite logprob for the token."""
    return all(step.get(token, -math.inf) > -math.inf for step in steps)
