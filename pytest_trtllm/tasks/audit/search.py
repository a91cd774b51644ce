"""The search for the part of a model, or the known fault, that explains an engine's errors.

1. Backward passes of the oracle score every head, matrix and expert at once.
2. The few most promising are changed in a forward pass each, and their effects are fitted.
3. The best is changed again near its fitted size, as a large fault's effect is not linear.

A suspect is judged by the share of the errors' variance that it explains. Significance alone is no
test, because rounding has small systematic parts, which enough tokens always reveal.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import median
from typing import Any

import numpy as np

from ...core.fault_fit import FaultFit
from ...core.generation import Request
from ...core.llm import Oracle
from ...core.parts import DAMAGE, FP8_INPUTS, GAINS, INT8_INPUTS, Part, PartScore, held_out_requests
from ...core.probes import CONFIDENCE
from ...gates.intervals import t_critical_value
from ..drift.direction import NEGLIGIBLE, Array, Fit
from ..drift.signatures import filled
from .errors import Errors

# The least share of the errors' variance that a fault explains. docs/audit.md has healthy runs'.
LEAST_SHARE = 0.015
# Damage has a direction that is fitted too, and so finds more in a healthy engine. The errors of a
# rounding are like a fingerprint, which nothing in a healthy engine resembles.
_LEAST_SHARES = {DAMAGE: 0.02, FP8_INPUTS: 0.005, INT8_INPUTS: 0.005}
# The confidence of a gain's interval. It is higher than a probe's, since a gain's effect can also
# pick up a little of the systematic part of rounding.
GAIN_CONFIDENCE = 0.99
# A fault must be this many times what the oracle's own half-precision run shows of it. Both round
# weights that are stored with more bits, for example, and that is no fault.
_HEALTHY_MARGIN = 1.5
# Each candidate costs a forward pass. One is tried only if its estimated share is at least half of
# the least, and this fraction of the best candidate's.
_MAX_CANDIDATES, _NEAR_BEST = 6, 1 / 3
# Gains whose scores agree within this fraction are the same change, as on queries and on keys.
_TWIN_TOLERANCE = 0.02
# A first estimate of a large fault can be far off. This keeps its gain between 0 and 3.
_LOWEST_SIZE, _HIGHEST_SIZE = -1.0, 2.0
# A gain is refined in this many passes, at sizes that are at least this fraction apart.
_REFINEMENTS, _LEAST_STEP = 2, 0.1
# Damage is in one place if the median layer shows less than this fraction of it.
_LOCAL_DAMAGE = 0.25
# An engine rounds inputs if its errors contain this fraction of that rounding.
_LEAST_ROUNDING = 0.15
# A suspect with more than this share is the cause, whatever else the errors contain.
_MOST_OF_THE_ERROR = 0.5
# The median of the square of a standard normal value.
_MEDIAN_SQUARE = 0.455
# Each probe costs a forward pass too, so they run on only this many of the requests.
_PROBED_REQUESTS = 12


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
        is_significant: Whether it significantly exceeds what a healthy run shows of it.
        explains: Whether it accounts for most of the error beyond a healthy run's.
        smallest: The smallest size at which it would have been a fault.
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

    @property
    def kind(self) -> str:
        """The kind of its parts, or "probe"."""
        return self.parts[0].kind if self.parts else "probe"

    @property
    def least_share(self) -> float:
        """The share of the errors' variance from which a suspect of this kind is a fault."""
        return least_share(self.kind)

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
    """

    suspects: Sequence[Suspect]
    scores: Sequence[PartScore]
    shares: Sequence[float]
    energy: float
    total_weight: float
    critical_t: float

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
        if suspect.kind == DAMAGE:
            # A learned direction explains only a little of any damage, so its spread decides.
            by_layer = self.by_layer(DAMAGE)
            is_cause = median(by_layer) < _LOCAL_DAMAGE * max(by_layer)
        elif suspect.kind in (FP8_INPUTS, INT8_INPUTS):
            # No other fault resembles a rounding, which other errors keep from being matched fully.
            is_cause = suspect.size > _LEAST_ROUNDING
        else:
            is_cause = suspect.explains or suspect.share > _MOST_OF_THE_ERROR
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


@dataclass(frozen=True)
class Search:
    """One search, on a loaded oracle.

    Attributes:
        tokens: By request and step, the watched token ids. The engine went on with the first.
        errors: The engine's errors in those tokens' logit gaps, weighted by a healthy run's.
        healthy: The errors of the oracle's half-precision run, or None if they are not known.
        alpha: The probability of naming a fault in a healthy engine.
    """

    oracle: Oracle
    requests: Sequence[Request]
    tokens: Sequence[Any]
    errors: Errors
    healthy: Errors | None
    alpha: float

    def run(self, probes: Sequence[str] = ()) -> SearchResult:
        """Search every part of the model and the named probes, and return what was found."""
        robust = self.errors.robust
        weights = [
            [steps.tolist() for steps in pulls] for pulls in (robust.pulls(), robust.null_pulls())
        ]
        scores = self.oracle.part_scores(self.requests, self.tokens, *weights)
        scores = [score for score in scores if self._moves_logprobs(score)]
        shares = [self._estimated_share(score) for score in scores]
        # Half of alpha is for the parts, and half for the probes. Each test has two sides.
        part_alpha = self.alpha / 4 / max(len(scores), 1)
        suspects = self._fit_parts(_candidates(scores, shares), part_alpha)
        if probes:
            suspects += self._fit_probes(probes, self.alpha / 4 / len(probes))
        suspects.sort(key=lambda suspect: (not suspect.is_fault, -suspect.share))
        critical_t = t_critical_value(len(self.requests) - 1, part_alpha)
        return SearchResult(
            suspects, scores, shares, robust.energy, robust.total_weight, critical_t
        )

    def _moves_logprobs(self, score: PartScore) -> bool:
        """Return whether the part matters at all. A gain just before a norm does not."""
        if score.part.kind not in GAINS:
            return score.information > 0
        return score.information > NEGLIGIBLE**2 * self.errors.robust.total_weight / 100

    def _estimated_share(self, score: PartScore) -> float:
        """Return the share of the errors' variance that a part's score suggests it explains."""
        energy = self.errors.robust.energy
        if score.part.kind not in GAINS and score.score < 0:
            # Neither a learned direction nor a rounding can be there with the opposite sign.
            return 0.0
        if score.part.kind not in GAINS:
            energy *= len(held_out_requests(len(self.requests))) / len(self.requests)
        return min(score.score**2 / (score.information * energy), 1.0) if energy else 0.0

    def _fit_parts(self, candidates: Sequence[Sequence[PartScore]], alpha: float) -> list[Suspect]:
        """Fit each group of twins from one forward pass, and refine the best if it is a gain."""
        changes = [(twins[0].part, _first_size(twins[0])) for twins in candidates]
        fitted = []
        for twins, (_, size), effect in zip(
            candidates, changes, self.oracle.part_effects(changes), strict=True
        ):
            indices = [index for index, change in enumerate(effect) if change is not None]
            arrays = [np.array(effect[index]) for index in indices]
            if suspect := self._suspect(indices, arrays, alpha, GAIN_CONFIDENCE):
                suspect = _scaled(replace(suspect, parts=[twin.part for twin in twins]), size)
                fitted.append((suspect, size, arrays))
        if not fitted:
            return []
        best, size, arrays = max(fitted, key=lambda entry: (entry[0].is_fault, entry[0].share))
        others = [suspect for suspect, _, _ in fitted if suspect is not best]
        if best.is_fault and best.kind in GAINS:
            best = self._refined(best, size, arrays)
        return [best, *others]

    def _suspect(
        self, indices: Sequence[int], effect: Sequence[Array], alpha: float, confidence: float
    ) -> Suspect | None:
        """Fit an effect on the requests with these indices, as a suspect with no part or probe yet.

        Its size is a multiple of the effect. Return None if the effect moves too few requests.
        """
        errors = self.errors.only(indices)
        test, fit = errors.robust.fit(effect), errors.fit(effect)
        if not test or not fit:
            return None
        control = self.healthy.only(indices).robust.fit(effect) if self.healthy else None
        healthy_size = max(control.size * np.sign(test.size), 0.0) if control else 0.0
        limit = test.limit(_HEALTHY_MARGIN * healthy_size, alpha)
        return Suspect(
            parts=(),
            probe=None,
            size=float(fit.size),
            margin=_margin(fit, confidence),
            share=errors.robust.share(effect),
            t=float(abs(test.size) / test.error) if test.error else 0.0,
            is_significant=bool(abs(test.size) > limit),
            explains=errors.explains(fit),
            smallest=float(max(limit, errors.robust.size_for_share(effect, LEAST_SHARE))),
        )

    def _refined(self, suspect: Suspect, tried_size: float, effect: Sequence[Array]) -> Suspect:
        """Return a gain's suspect with its size and interval fitted between two nearby sizes."""
        for _ in range(_REFINEMENTS):
            size = float(np.clip(suspect.size, 2 * _LOWEST_SIZE, 2 * _HIGHEST_SIZE))
            is_settled = abs(size - tried_size) < _LEAST_STEP * abs(tried_size)
            if is_settled:
                size = tried_size * (1 + np.copysign(_LEAST_STEP, (size - tried_size) * tried_size))
            [changes] = self.oracle.part_effects([(suspect.parts[0], float(size))])
            new_effect = filled(changes, self.errors.values)
            slope = [
                (new - old) / (size - tried_size)
                for new, old in zip(new_effect, effect, strict=True)
            ]
            fit = self.errors.minus(new_effect).fit(slope)
            if not fit:
                break
            suspect = replace(
                suspect,
                size=float(size + fit.size),
                margin=_margin(fit, GAIN_CONFIDENCE),
                share=max(suspect.share, self.errors.robust.share(new_effect)),
                explains=self.errors.explains(fit),
            )
            tried_size, effect = size, new_effect
            if is_settled:
                break
        return suspect

    def _fit_probes(self, names: Sequence[str], alpha: float) -> list[Suspect]:
        """Fit each of the named probes that applies to the model, on a sample of the requests."""
        count = len(self.requests)
        sample = min(count, _PROBED_REQUESTS)
        indices = [number * count // sample for number in range(sample)]
        requests = [self.requests[index] for index in indices]
        effects = self.oracle.probe(requests, [self.tokens[index] for index in indices], names)
        shapes = [self.errors.values[index] for index in indices]
        suspects = []
        for name, (model_value, changes) in effects.items():
            if suspect := self._suspect(indices, filled(changes, shapes), alpha, CONFIDENCE):
                probe = FaultFit(name, model_value, suspect.size, suspect.margin, suspect.share)
                # A discrete fault cannot have every size, such as a negative one.
                is_significant = suspect.is_significant and probe.sentence() is not None
                suspects.append(replace(suspect, probe=probe, is_significant=is_significant))
        return suspects


def _margin(fit: Fit, confidence: float) -> float:
    """Return the half width of the confidence interval of a fitted size."""
    return float(t_critical_value(fit.requests - 1, (1 - confidence) / 2) * fit.error)


def _scaled(suspect: Suspect, unit: float) -> Suspect:
    """Return the suspect with its sizes, which are multiples of `unit`, as sizes of its part."""
    return replace(
        suspect,
        size=suspect.size * unit,
        margin=suspect.margin * abs(unit),
        smallest=suspect.smallest * abs(unit),
    )


def _first_size(score: PartScore) -> float:
    """Return the size at which to try a part first, which is its score's linear estimate."""
    size = score.score / score.information
    return size if score.part.kind == DAMAGE else min(max(size, _LOWEST_SIZE), _HIGHEST_SIZE)


def _candidates(scores: Sequence[PartScore], shares: Sequence[float]) -> list[list[PartScore]]:
    """Return the parts that are worth a forward pass, the most promising first.

    Parts that cannot be told apart form one group, in the model's order.
    """
    best = max(shares, default=0.0)
    groups: list[list[PartScore]] = []
    for share, score in sorted(zip(shares, scores, strict=True), key=lambda pair: -pair[0]):
        if len(groups) == _MAX_CANDIDATES or share < _NEAR_BEST * best:
            break
        is_listed = any(score in group for group in groups)
        if not is_listed and share >= least_share(score.part.kind) / 2:
            groups.append([other for other in scores if _are_twins(score, other)])
    return groups


def _are_twins(first: PartScore, second: PartScore) -> bool:
    """Return whether two scores are of the same part, or of gains that have the same effect."""
    if first.part.kind not in GAINS or second.part.kind not in GAINS:
        return first.part == second.part
    pairs = (first.score, second.score), (first.information, second.information)
    is_close = all(abs(a - b) <= _TWIN_TOLERANCE * abs(a) for a, b in pairs)
    return is_close and first.part.layer == second.part.layer
