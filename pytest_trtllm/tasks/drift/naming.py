"""What the fits to the fault signatures say: a fault's name, or how small a one would be seen."""

from __future__ import annotations

import math
from collections.abc import Mapping

from ...core.fault_fit import FaultFit
from ...core.probes import CONFIDENCE, PROBES
from ...core.statistics.drift import (
    PackedResiduals,
    PackedValues,
    ProbeFit,
    ProbeStats,
)
from ...core.verdict import ADVICE, Finding
from ...gates.intervals import t_critical_value
from ...gates.rules import note
from .comparison import StageComparison
from .direction import Fit, packed

LOCATE = "no known fault fits, so look for the layer with: pytest-trtllm locate"
# The probes together get as much of the false-alarm probability as each of the three size tests.
_SIZE_TESTS = 3
# A signature is exact for sizes of 0 and 1. Elsewhere its fitted size may be off by this share, for
# each multiple of the probe that it lies from 1.
_CURVATURE = 0.03


def named_fault(comparison: StageComparison) -> Finding | None:
    """Return a finding that names the known fault which the engine's errors follow, or None.

    Its probe must be statistically significant, fit best of all, and explain most of the error.
    """
    direction, significant = comparison.direction, _significant_probes(comparison)
    if not direction or not significant:
        return None
    name = next(iter(significant))
    fit = direction.fits[name]
    fits_best = fit.left == min(other.left for other in direction.fits.values())
    limit = float(_failing_sizes(comparison)[name])
    original = direction.model_values[name]
    fault = FaultFit(name, original, float(fit.size), _margin(name, fit), limit=limit)
    if not fits_best or not fault.sentence() or not direction.residuals.explains(fit):
        return None
    summary = summary_of(fault, comparison.has_baseline)
    return _bias_finding(comparison, summary, significant[name], fault)


def summary_of(fault: FaultFit, has_baseline: bool) -> str:
    """Return the summary of a verdict that names this fault, as measured from any baseline."""
    return f"{fault.sentence()}{', if the baseline was right' if has_baseline else ''}"


def bias_cells(probes: Mapping[str, ProbeFit]) -> tuple[str, str]:
    """Return the measured value and limit that the verdict table shows for a bias with no name.

    They are those of the probe that is furthest above its limit, in its standard errors.
    """
    fit = max(probes.values(), key=lambda fit: abs(fit.size) / fit.limit)
    unit = fit.error or fit.limit
    return f"bias {abs(fit.size) / unit:,.1f} standard errors", f"{fit.limit / unit:,.1f}"


def _margin(name: str, fit: Fit) -> float:
    """Return half the width of the confidence interval of a size that a signature was fitted to.

    Besides sampling error, it allows for a fault's effect not being linear in its size, and for a
    healthy engine's own bias, which is under half of the smallest size that counts.
    """
    sampling = t_critical_value(fit.requests - 1, (1 - CONFIDENCE) / 2) * fit.error
    curvature = _CURVATURE * abs(fit.size * (fit.size - 1))
    return float(math.hypot(sampling, PROBES[name].least / 2) + curvature)


def unnamed_bias(comparison: StageComparison) -> Finding | None:
    """Return a finding if the errors significantly follow a probe, but no fault can be named."""
    significant = _significant_probes(comparison)
    if not significant or named_fault(comparison):
        return None
    summary = "token probabilities are off in the same direction across requests, unlike rounding"
    return _bias_finding(comparison, summary, max(significant.values()))


def probe_notes(comparison: StageComparison, failed: bool) -> list[Finding]:
    """Return notes on the test for systematic bias, with its `ProbeStats` as data for the results.

    A pass says which faults it would have seen, and a failure that has no name points to `locate`.
    The list is empty if the direction was not tested.
    """
    direction = comparison.direction
    if not direction:
        return []
    stats = ProbeStats(
        probes=_probe_fits(comparison),
        residuals=PackedResiduals(
            values=[PackedValues(*packed(values)) for values in direction.residuals.values],
            dtype=comparison.precision.lowest,
            runs=2 if comparison.has_baseline else 1,
        ),
    )
    if failed:
        advice = [] if named_fault(comparison) else [Finding(LOCATE, kind=ADVICE)]
        return [note(_why_size_passes(comparison), **stats.to_data()), *advice]

    visible = {name: PROBES[name].seen(fit.limit) for name, fit in stats.probes.items()}
    lists = {
        "the smallest faults that would have failed this check": [*filter(None, visible.values())],
        "faults that could go unseen": [
            PROBES[name].title for name in visible if not visible[name]
        ],
        "faults that were not looked for, because rounding has a similar effect on this model": [
            PROBES[name].title for name in direction.dropped
        ],
    }
    lines = [f"{heading}: {', '.join(items)}" for heading, items in lists.items() if items]
    return [note(*lines, **stats.to_data())]


def _why_size_passes(comparison: StageComparison) -> str:
    """Return a line on why a biased stage fails although its drift is within the limit, or ""."""
    ratios = comparison.ratios
    if ratios.typical > ratios.limit or not _significant_probes(comparison):
        return ""
    return (
        f"the drift is within its limit of {ratios.limit:.2f}x, so this fails by its direction: "
        "rounding does not push every request the same way"
    )


def _probe_fits(comparison: StageComparison) -> dict[str, ProbeFit]:
    """Return each probe's fitted size, standard error and limit by name, rounded for storing."""
    fits = comparison.direction.fits if comparison.direction else {}
    limits = _failing_sizes(comparison)
    return {
        name: ProbeFit(*map(_four_digits, (fit.size, fit.error, limits[name])))
        for name, fit in fits.items()
    }


def _failing_sizes(comparison: StageComparison) -> dict[str, float]:
    """Return, for each fitted probe, the fitted size above which the check fails."""
    fits = comparison.direction.fits if comparison.direction else {}
    return {
        name: fit.limit(PROBES[name].least, comparison.alpha / _SIZE_TESTS / len(fits))
        for name, fit in fits.items()
    }


def _significant_probes(comparison: StageComparison) -> dict[str, float]:
    """Return the probes whose fitted size fails, best fit first, with size over limit."""
    fits = comparison.direction.fits if comparison.direction else {}
    limits = _failing_sizes(comparison)
    best_first = sorted(fits, key=lambda name: fits[name].left)
    multiples = {name: abs(fits[name].size) / limits[name] for name in best_first}
    return {name: multiple for name, multiple in multiples.items() if multiple > 1}


def _bias_finding(
    comparison: StageComparison, summary: str, multiple: float, fault: FaultFit | None = None
) -> Finding:
    """Return a finding of systematic bias at this multiple of its limit, naming `fault` if given.

    Where the size of the drift fails too, the verdict keeps its numbers, which `compare` follows.
    """
    data = fault.diagnosis().to_data() if fault else {}
    shown = (fault and fault.table_cells()) or bias_cells(_probe_fits(comparison))
    if comparison.ratios.typical > comparison.ratios.limit:
        return Finding(summary, data=data, shown=shown)
    return Finding(summary, measured=multiple, limit=1.0, data=data, shown=shown)


def _four_digits(value: float) -> float:
    """Round a value to four significant digits."""
    return float(f"{value:.4g}")
