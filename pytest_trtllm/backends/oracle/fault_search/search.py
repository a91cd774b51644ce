"""The procedure of the search: screen every fault on a few requests, then fit the best on all."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from ....core.fault_fit import FaultFit
from ....core.precision import Precision
from ....core.probes import CONFIDENCE, KNOWN_FAULTS
from ...transformers import anatomy
from ...transformers.engine import Engine
from ..signatures import ignoring_misfit
from .candidates import STARTING_RATIOS, Change, discrete_changes
from .misfit import Array
from .trials import Deadline, ReportedRow, Trials

# By device, the tokens that each fault is screened on. A GPU runs this many as fast as fewer.
_SCREENING_TOKENS = {"cpu": 256, "cuda": 1024}
_LEAST_REQUESTS = 4
# About how many runs a search takes: of the screening's requests, and of all of them.
_SCREENING_RUNS, _FINAL_RUNS = 35, 3
# After the starting ratios, the best few numbers get some steps towards their best size. Then the
# best of all gets more, on the screening's requests and at last on all.
_REFINED_NUMBERS, _FIRST_STEPS, _FURTHER_STEPS, _FINAL_STEPS = 3, 2, 4, 4
# A fault that explains less than this share of the screening's error is not followed up.
_LEAST_SHARE = 0.03
# No number is multiplied or divided by more than this.
_LARGEST_RATIO = 1e4
# Two runs whose sizes differ by less than this would differ mostly by float32's rounding.
_SHORTEST_STEP = 0.02


class _Estimate(NamedTuple):
    """A fault's best size, that size's standard error, and the misfit that remains at it."""

    size: float
    standard_error: float
    misfit: float


class _NumberSearch:
    """Searches for the best size of a fault that multiplies one of the model's numbers.

    It is the secant form of the Gauss-Newton method. `runs` has the model's values by size.
    """

    def __init__(self, trials: Trials, name: str, runs: dict[float, Array]) -> None:
        self.change = Change(name)
        self._trials = trials
        self._probe = KNOWN_FAULTS[name]
        self._runs = runs
        self._misfits = {size: trials.observed.misfit(run) for size, run in runs.items()}

    def _allowed(self, size: float) -> float:
        """Return the nearest size at which the number is within `_LARGEST_RATIO` of the model's."""
        lowest, highest = sorted(map(self._probe.size_of, (1 / _LARGEST_RATIO, _LARGEST_RATIO)))
        return min(max(size, lowest), highest)

    def run_at(self, size: float) -> None:
        """Run the model with the fault at this size, or at the nearest one that is allowed."""
        size = self._allowed(size)
        if size not in self._runs:
            ratio = self._probe.implied_value(1.0, size)
            self._runs[size] = self._trials.run(Change(self.change.name, ratio))
            self._misfits[size] = self._trials.observed.misfit(self._runs[size])

    def _best_pair(self) -> tuple[float, float]:
        """Return the size of the run that fits best, and that of the run nearest to it."""
        best = min(self._misfits, key=self._misfits.__getitem__)
        return best, min(self._runs.keys() - {best}, key=lambda size: abs(size - best))

    def estimate(self) -> _Estimate:
        """Return the best size on the line through the best run and the one nearest to it."""
        best, nearest = self._best_pair()
        run, other = self._runs[best], self._runs[nearest]
        fit = self._trials.observed.line_fit(run, other)
        size = self._allowed(best + fit.place * (nearest - best))
        on_line = run + (size - best) / (nearest - best) * (other - run)
        misfit = min(self._misfits[best], self._trials.observed.misfit(on_line))
        return _Estimate(size, fit.standard_error * abs(nearest - best), misfit)

    def refine(self, steps: int) -> None:
        """Run the model at up to so many more sizes, until the estimate has converged."""
        for _ in range(steps):
            best, nearest = self._best_pair()
            size, error, _ = self.estimate()
            # The line holds only near its two runs, and the runs around the best one fit worse.
            spacing = max(2 * error, _SHORTEST_STEP)
            if abs(size - best) <= spacing and abs(nearest - best) <= 3 * spacing:
                return
            step = math.copysign(max(abs(size - best), spacing), size - best)
            ahead = [abs(other - best) for other in self._runs if (other - best) * step > 0]
            longest = 0.7 * min(ahead) if ahead else max(abs(best), 1)
            self.run_at(best + float(np.clip(step, -longest, longest)))

    def continued_on(self, trials: Trials) -> _NumberSearch:
        """Return a search on other requests, which starts with two runs around this estimate."""
        size, error, _ = self.estimate()
        search = _NumberSearch(trials, self.change.name, {})
        spacing = max(min(error, abs(size) / 2), _SHORTEST_STEP)
        search.run_at(size)
        search.run_at(size - math.copysign(spacing, size))
        return search


def _discrete_estimate(trials: Trials, change: Change, healthy: Array) -> _Estimate:
    """Run the model with a discrete fault, and return how much of its effect the engine shows."""
    run = trials.run(change)
    fit = trials.observed.line_fit(healthy, run)
    if KNOWN_FAULTS[change.name].partial:
        run = healthy + np.clip(fit.place, 0, 1) * (run - healthy)
    return _Estimate(fit.place, fit.standard_error, trials.observed.misfit(run))


def best_fault(
    engine: Engine, rows: Sequence[ReportedRow], precision: Precision, seconds: float
) -> FaultFit | None:
    """Return the known fault that best explains the engine's values in `rows`.

    Return None if none is statistically significant, or if there are too few rows to tell. Raise
    Unsupported as soon as it is clear that the search would take more than so many `seconds`.
    """
    if len(rows) < _LEAST_REQUESTS:
        return None
    deadline, started = Deadline(seconds), time.monotonic()
    everything = Trials(engine, rows, deadline)
    healthy = everything.run()
    screened = _screened_requests(everything, healthy, _SCREENING_TOKENS[engine.model.device.type])
    screening = Trials(engine, [rows[index] for index in screened], deadline)
    full_runs = _SCREENING_RUNS * screening.tokens / everything.tokens + _FINAL_RUNS
    deadline.require(full_runs * (time.monotonic() - started))

    changes = discrete_changes(precision, has_kv_cache=not anatomy.is_recurrent(engine.model))
    best = _screen(screening, healthy[np.isin(everything.observed.requests, screened)], changes)
    if best is None:
        return None
    if isinstance(best, Change):
        change, estimate = best, _discrete_estimate(everything, best, healthy)
    else:
        search = best.continued_on(everything)
        search.refine(_FINAL_STEPS)
        change, estimate = search.change, search.estimate()

    margin = _t_quantile(len(rows) - 1) * estimate.standard_error
    share = 1 - estimate.misfit / everything.observed.misfit(healthy)
    if share <= 0 or abs(estimate.size) <= margin:
        return None
    original = everything.original(change) or 1.0
    fit = FaultFit(change.name, original, estimate.size, margin, share, change.variant)
    return replace(fit, size=fit.size * change.setting) if fit.probe.counts_tokens else fit


def _t_quantile(freedom: int) -> float:
    """Return Student's t for a two-sided interval of CONFIDENCE, by the Cornish-Fisher expansion.

    It is within 4% from three degrees of freedom on. The oracle's environment may lack SciPy.
    """
    z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
    return z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)


def _screened_requests(everything: Trials, healthy: Array, tokens: int) -> list[int]:
    """Return the indices of the requests to screen on: about `tokens` tokens of the worst ones.

    A fault may show only in some requests, such as the long ones.
    """
    observed = everything.observed
    sums = np.bincount(observed.requests, np.sqrt(observed.step_errors(healthy)))
    worst_first = np.argsort(-sums / np.bincount(observed.requests), kind="stable").tolist()
    lengths = np.cumsum([everything.rows[index].length for index in worst_first])
    return sorted(worst_first[: max(_LEAST_REQUESTS, int((lengths <= tokens).sum()))])


def _screen(
    trials: Trials, healthy: Array, discrete: Sequence[Change]
) -> Change | _NumberSearch | None:
    """Try every fault that applies to the model, and return the best, if it explains anything.

    That is a discrete change, or the search for a number's size as far as it has got.
    """
    searches = []
    for name, ratios in STARTING_RATIOS.items():
        with ignoring_misfit():
            if trials.original(Change(name)) is not None:
                search = _NumberSearch(trials, name, {0.0: healthy})
                for ratio in ratios:
                    search.run_at(KNOWN_FAULTS[name].size_of(ratio))
                searches.append(search)
    searches.sort(key=lambda search: search.estimate().misfit)
    misfits: dict[Change | _NumberSearch, float] = {}
    for search in searches[:_REFINED_NUMBERS]:
        search.refine(_FIRST_STEPS)
        misfits[search] = search.estimate().misfit
    for change in discrete:
        with ignoring_misfit():
            if trials.original(change) is not None:
                misfits[change] = _discrete_estimate(trials, change, healthy).misfit

    best = min(misfits, key=misfits.__getitem__)
    if misfits[best] > (1 - _LEAST_SHARE) * trials.observed.misfit(healthy):
        return None
    if isinstance(best, _NumberSearch):
        best.refine(_FURTHER_STEPS)
    return best
