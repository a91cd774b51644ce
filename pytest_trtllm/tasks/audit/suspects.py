"""What a search for a faulty part finds, and when a suspect counts as a fault and as the cause.

A suspect is judged by the share of the errors' variance that it explains. Significance alone is no
test, because rounding has small systematic parts, which enough tokens always reveal.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median

from ...core.fault_fit import FaultFit
from ...core.parts import CHANNELS, DAMAGE, FP8_INPUTS, GAINS, INT8_INPUTS, LEARNED, Part, PartScore

# The least share of the errors' variance that a fault explains.
LEAST_SHARE = 0.015
# A learned direction explains only a little of the damage that is there. The errors of a rounding
# are like a fingerprint, which nothing in a healthy engine resembles.
_LEAST_SHARES = {DAMAGE: 0.004, CHANNELS: 0.004, FP8_INPUTS: 0.005, INT8_INPUTS: 0.005}
# Damage must explain this many times what can be learned of a healthy run's errors.
_HEALTHY_MARGIN = 3
# Damage is in one place if the median layer shows less than this fraction of it.
_LOCAL_DAMAGE = 0.25
# An engine rounds inputs if its errors contain this fraction of that rounding.
_LEAST_ROUNDING = 0.15
# A part is the cause if it explains this fraction of what rounding does not. The rest may be its
# doing too, as where it makes a mixture's routers choose other experts.
_MUCH_OF_THE_EXCESS = 1 / 3
# The median of the square of a standard normal value.
_MEDIAN_SQUARE = 0.455


@dataclass(frozen=True)
class Suspect:
    """A part of the model, or a probe, whose effect was fitted to the engine's errors.

    Attributes:
        parts: The part and any others that have the same effect, or nothing for a probe.
        probe: The probe with its fitted size, or None for a part.
        size: The fitted size. That of a probe is a multiple of the probe's own.
        margin: The half width of the size's confidence interval.
        share: The share of the errors' variance that it explains.
        t: How many standard errors its effect lies from zero.
        is_significant: Whether it significantly exceeds what a healthy run shows of it, and
            what rounding could cause.
        explains: Whether it accounts for most of the error beyond a healthy run's.
        smallest: The smallest size at which it would have been a fault.
        healthy_share: For damage that looks like a fault, the most that the same search explains of
            a healthy run's errors. Otherwise it is 0.
    """

    parts: Sequence[Part]
    probe: FaultFit | None
    size: float
    margin: float
    share: float
    t: float
    is_significant: bool
    explains: bool
    smallest: float
    healthy_share: float = 0.0

    @property
    def kind(self) -> str:
        """The kind of its parts, or "probe"."""
        return self.parts[0].kind if self.parts else "probe"

    @property
    def least_share(self) -> float:
        """The share of the errors' variance from which this suspect is a fault."""
        return max(least_share(self.kind), _HEALTHY_MARGIN * self.healthy_share)

    @property
    def is_fault(self) -> bool:
        """Whether it is statistically significant, and explains enough to be more than rounding."""
        return self.is_significant and self.share >= self.least_share


def least_share(kind: str) -> float:
    """Return the share of the errors' variance from which a suspect of this kind is a fault."""
    return _LEAST_SHARES.get(kind, LEAST_SHARE)


@dataclass(frozen=True)
class SearchResult:
    """What a search found.

    Attributes:
        suspects: All that were fitted: faults first, and within those the highest share first.
        scores: Every part that moves the logprobs, with its score.
        shares: For each of `scores`, an estimate of the share of the variance that it explains.
        energy: The weighted sum of the squared errors, in the unit of the scores.
        total_weight: The sum of the errors' weights.
        critical_t: The t value from which a part's fit is statistically significant.
        least_gain_error: How far a gain may lie from 1 through rounding alone.
        excess: About what share of the errors' variance is beyond a healthy run's.
    """

    suspects: Sequence[Suspect]
    scores: Sequence[PartScore]
    shares: Sequence[float]
    energy: float
    total_weight: float
    critical_t: float
    least_gain_error: float
    excess: float

    @property
    def fault(self) -> Suspect | None:
        """The suspect that explains the most among those that are faults, or None if none is."""
        return next((suspect for suspect in self.suspects if suspect.is_fault), None)

    @property
    def cause(self) -> Suspect | None:
        """The `fault` if it can be named as the errors' cause, and not just as a symptom."""
        suspect = self.fault
        if not suspect:
            return None
        if suspect.kind in LEARNED:
            # A learned direction explains only a little of any damage, so its spread decides.
            by_layer = self.by_layer(suspect.kind)
            is_cause = median(by_layer) < _LOCAL_DAMAGE * max(by_layer)
        elif suspect.kind in (FP8_INPUTS, INT8_INPUTS):
            # No other fault resembles a rounding, which other errors keep from being matched fully.
            is_cause = suspect.size > _LEAST_ROUNDING
        else:
            is_cause = suspect.explains or suspect.share > _MUCH_OF_THE_EXCESS * self.excess
        return suspect if is_cause else None

    @cached_property
    def chance(self) -> float:
        """The square of a score over its information that chance alone gives, on average.

        Most parts are not at fault, so it is estimated from the median of the gains.
        """
        squares = [s.score**2 / s.information for s in self.scores if s.part.kind in GAINS]
        return median(squares) / _MEDIAN_SQUARE if squares else 0.0

    def t_by_layer(self) -> list[float]:
        """Return, for each layer, how many standard errors its highest score lies from zero."""
        scale = self.energy / self.chance if self.chance else 0.0
        return [math.sqrt(scale * share) for share in self.by_layer()]

    def by_layer(self, *kinds: str) -> list[float]:
        """Return each layer's highest estimated share, among these kinds of part or else all."""
        layers = [score.part.layer for score in self.scores if score.part.layer is not None]
        highest = [0.0] * (max(layers, default=-1) + 1)
        for score, share in zip(self.scores, self.shares, strict=True):
            part = score.part
            if part.layer is not None and (not kinds or part.kind in kinds):
                highest[part.layer] = max(highest[part.layer], share)
        return highest
