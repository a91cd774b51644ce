"""The search for the part of a model, or the known fault, that explains an engine's errors.

1. Backward passes of the oracle score every head, matrix and expert at once.
2. The few most promising are changed in a forward pass each, and their effects are fitted.
3. The best is changed again near its fitted size, as a large fault's effect is not linear.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...core.fault_fit import FaultFit
from ...core.generation import Request
from ...core.llm import Oracle
from ...core.parts import GAINS, LEARNED, Part, PartScore
from ...core.probes import CONFIDENCE, PROBES
from ...gates.intervals import t_critical_value
from ..drift.direction import Array, Fit
from ..drift.signatures import filled
from . import candidates
from .errors import Errors
from .suspects import LEAST_SHARE, SearchResult, Suspect

# By dtype, how far rounding alone can move a gain from 1. A kernel that truncates where it should
# round, as vLLM's attention on CPUs does, shrinks its output by about half of this.
LEAST_GAIN_ERROR = {"bfloat16": 0.01, "float16": 0.00125, "float32": 0.0}
# For the same reason, in bfloat16 a probe's size must be this many times its least in `drift`.
_BFLOAT16_PROBE_MARGIN = 2
# The confidence of a gain's interval.
GAIN_CONFIDENCE = 0.99
# Rounding has a systematic part, which shifts a gain's estimate however many tokens there are. The
# interval allows for a shift that explains this share of the errors, as seen with FP8 kernels.
_ROUNDING_BIAS_SHARE = 0.0015
# A fault must be this many times what the oracle's own half-precision run shows of it. Both round
# weights that are stored with more bits, for example, and that is no fault.
_HEALTHY_MARGIN = 1.5
# A gain is refined in this many passes, at sizes that are at least this fraction apart.
_REFINEMENTS, _LEAST_STEP = 2, 0.1
# Each probe costs a forward pass too, so they run on only this many of the requests.
_PROBED_REQUESTS = 12


@dataclass(frozen=True)
class _Trial:
    """The `effect` on the requests with `indices` of one change to the oracle.

    That is either its `parts` at the size `unit`, or the named `probe`, which changes a number
    whose own value is `model_value`. `alpha` is the one-sided probability of a false alarm on it.
    """

    indices: Sequence[int]
    effect: Sequence[Array]
    alpha: float
    parts: Sequence[Part] = ()
    unit: float = 1.0
    probe: str = ""
    model_value: float = 0.0

    @property
    def is_gain(self) -> bool:
        """Whether this changed the gain of a head, matrix or expert."""
        return bool(self.parts) and self.parts[0].kind in GAINS


@dataclass(frozen=True)
class Search:
    """One search, on a loaded oracle.

    Attributes:
        tokens: By request and step, the watched token ids. The engine went on with the first.
        errors: The engine's errors in those tokens' logit gaps, weighted by a healthy run's.
        healthy: The errors of the oracle's half-precision run, or None if they are not known.
        alpha: The probability of naming a fault in a healthy engine.
        dtype: The least precise float type that the engine uses.
    """

    oracle: Oracle
    requests: Sequence[Request]
    tokens: Sequence[Any]
    errors: Errors
    healthy: Errors | None
    alpha: float
    dtype: str = "float32"

    def run(self, probes: Sequence[str] = ()) -> SearchResult:
        """Search every part of the model and the named probes, and return what was found."""
        robust = self.errors.robust
        scores, shares = self._scores(robust)
        # Half of alpha is for the parts, and half for the probes. Each test has two sides.
        part_alpha = self.alpha / 4 / max(len(scores), 1)
        trials = self._try_parts(candidates.most_promising(scores, shares), part_alpha)
        if probes:
            trials += self._try_probes(probes, self.alpha / 4 / len(probes))
        critical_t = t_critical_value(len(self.requests) - 1, part_alpha)
        return SearchResult(
            self._suspects(trials, critical_t),
            scores,
            shares,
            robust.energy,
            robust.total_weight,
            critical_t,
            LEAST_GAIN_ERROR[self.dtype],
            self.errors.excess,
        )

    def _scores(self, errors: Errors) -> tuple[list[PartScore], list[float]]:
        """Return the score of each part that moves the logprobs, and its estimated share."""
        weights = [
            [steps.tolist() for steps in pulls] for pulls in (errors.pulls(), errors.null_pulls())
        ]
        scores = self.oracle.part_scores(self.requests, self.tokens, *weights)
        scores = [score for score in scores if candidates.moves_logprobs(score, errors)]
        return scores, [candidates.estimated_share(score, errors) for score in scores]

    def _try_parts(self, groups: Sequence[Sequence[PartScore]], alpha: float) -> list[_Trial]:
        """Have the oracle change the first part of each group of twins by its estimated size."""
        changes = [(twins[0].part, candidates.first_size(twins[0])) for twins in groups]
        effects = self.oracle.part_effects(changes)
        trials = []
        for twins, (_, size), effect in zip(groups, changes, effects, strict=True):
            indices = [index for index, change in enumerate(effect) if change is not None]
            arrays = [np.array(effect[index]) for index in indices]
            trials.append(_Trial(indices, arrays, alpha, [twin.part for twin in twins], size))
        return trials

    def _try_probes(self, names: Sequence[str], alpha: float) -> list[_Trial]:
        """Have the oracle apply each named probe that the model can have, on some requests."""
        count = len(self.requests)
        sample = min(count, _PROBED_REQUESTS)
        indices = [number * count // sample for number in range(sample)]
        requests = [self.requests[index] for index in indices]
        effects = self.oracle.probe(requests, [self.tokens[index] for index in indices], names)
        shapes = [self.errors.values[index] for index in indices]
        return [
            _Trial(indices, filled(changes, shapes), alpha, probe=name, model_value=model_value)
            for name, (model_value, changes) in effects.items()
        ]

    def _suspects(self, trials: Sequence[_Trial], critical_t: float) -> list[Suspect]:
        """Return the trials' suspects: faults first, and within those the highest share first."""
        fitted = self._fitted(trials, self.errors)
        gains = [(suspect, trial) for suspect, trial in fitted if trial.is_gain]
        if gains:
            suspect, trial = max(gains, key=lambda pair: pair[0].share)
            if suspect.t > critical_t and not suspect.is_significant:
                # This gain is real, but rounding can cause it. Left in the errors, it would be
                # blamed on a part whose effect is similar and weaker, and whose size so is larger.
                bias = [change * suspect.size / trial.unit for change in trial.effect]
                others = [other for other in trials if other is not trial]
                fitted = [(suspect, trial), *self._fitted(others, self.errors.minus(bias))]
        fitted.sort(key=_rank)
        if self.healthy and fitted and fitted[0][0].is_fault and fitted[0][0].kind in LEARNED:
            healthy_shares = self._learned_shares(self.healthy.robust)
            fitted = [
                (replace(suspect, healthy_share=healthy_shares[suspect.kind]), trial)
                for suspect, trial in fitted
            ]
            fitted.sort(key=_rank)
        suspects = [suspect for suspect, _ in fitted]
        if suspects and suspects[0].is_fault and fitted[0][1].is_gain:
            suspects[0] = self._refined(*fitted[0])
        return suspects

    def _learned_shares(self, errors: Errors) -> Mapping[str, float]:
        """Return, by kind of damage, the highest share of these errors that it seems to explain.

        How much of mere rounding can be learned depends on the model, the prompts and their number.
        Finding out takes all the backward passes again, so it waits until there is a suspect.
        """
        highest = defaultdict[str, float](float)
        for score, share in zip(*self._scores(errors), strict=True):
            if score.part.kind in LEARNED:
                highest[score.part.kind] = max(highest[score.part.kind], share)
        return highest

    def _fitted(self, trials: Sequence[_Trial], errors: Errors) -> list[tuple[Suspect, _Trial]]:
        """Return each trial that moves enough requests to be fitted, after its suspect."""
        fitted = []
        for trial in trials:
            if suspect := self._suspect(trial, errors.only(trial.indices)):
                fitted.append((suspect, trial))
        return fitted

    def _suspect(self, trial: _Trial, errors: Errors) -> Suspect | None:
        """Fit a trial's effect to the errors of its requests. Return None if it moves too few."""
        test, fit = errors.robust.fit(trial.effect), errors.fit(trial.effect)
        if not test or not fit:
            return None
        limit = test.limit(self._least_size(trial, test), trial.alpha)
        smallest = max(limit, errors.robust.size_for_share(trial.effect, LEAST_SHARE))
        suspect = Suspect(
            parts=trial.parts,
            probe=None,
            size=float(fit.size * trial.unit),
            margin=_margin(fit, CONFIDENCE if trial.probe else GAIN_CONFIDENCE) * abs(trial.unit),
            share=errors.robust.share(trial.effect),
            t=float(abs(test.size) / test.error) if test.error else 0.0,
            is_significant=bool(abs(test.size) > limit),
            explains=errors.explains(fit),
            smallest=float(smallest * abs(trial.unit)),
        )
        if not trial.probe:
            return suspect
        probe = FaultFit(
            trial.probe, trial.model_value, suspect.size, suspect.margin, suspect.share
        )
        # A discrete fault cannot have every size, such as a negative one.
        is_significant = suspect.is_significant and probe.sentence() is not None
        return replace(suspect, probe=probe, is_significant=is_significant)

    def _least_size(self, trial: _Trial, test: Fit) -> float:
        """Return the multiple of a trial's effect that a healthy engine may show, in that sign."""
        least = 0.0
        if trial.is_gain:
            least = LEAST_GAIN_ERROR[self.dtype] / abs(trial.unit)
        elif trial.probe:
            probe = PROBES[trial.probe]
            is_coarse = self.dtype == "bfloat16" and not probe.fault
            least = probe.least * _BFLOAT16_PROBE_MARGIN if is_coarse else probe.least
        control = (
            self.healthy.only(trial.indices).robust.fit(trial.effect) if self.healthy else None
        )
        if control:
            least = max(least, _HEALTHY_MARGIN * control.size * np.sign(test.size))
        return float(least)

    def _refined(self, suspect: Suspect, trial: _Trial) -> Suspect:
        """Return a gain's suspect with its size and interval fitted between two nearby sizes."""
        tried_size, effect = trial.unit, trial.effect
        lowest, highest = 2 * candidates.LOWEST_SIZE, 2 * candidates.HIGHEST_SIZE
        for _ in range(_REFINEMENTS):
            size = float(np.clip(suspect.size, lowest, highest))
            is_settled = abs(size - tried_size) < _LEAST_STEP * abs(tried_size)
            if is_settled:
                size = tried_size * (1 + np.copysign(_LEAST_STEP, (size - tried_size) * tried_size))
            [changes] = self.oracle.part_effects([(suspect.parts[0], float(size))])
            new_effect = filled(changes, self.errors.values)
            slope = [
                (new - old) / (size - tried_size)
                for new, old in zip(new_effect, effect, strict=True)
            ]
            remaining = self.errors.minus(new_effect)
            fit = remaining.fit(slope)
            if not fit:
                break
            bias = remaining.robust.size_for_share(slope, _ROUNDING_BIAS_SHARE)
            suspect = replace(
                suspect,
                size=float(size + fit.size),
                margin=math.hypot(_margin(fit, GAIN_CONFIDENCE), bias),
                share=max(suspect.share, self.errors.robust.share(new_effect)),
                explains=self.errors.explains(fit),
            )
            tried_size, effect = size, new_effect
            if is_settled:
                break
        return suspect


def _rank(fitted: tuple[Suspect, _Trial]) -> tuple[bool, float]:
    """Return the key that sorts faults first, and within those the highest share first."""
    return not fitted[0].is_fault, -fitted[0].share


def _margin(fit: Fit, confidence: float) -> float:
    """Return the half width of the confidence interval of a fitted size."""
    return float(t_critical_value(fit.requests - 1, (1 - confidence) / 2) * fit.error)
