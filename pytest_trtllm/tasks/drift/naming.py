"""What the fits to the fault signatures say: a fault's name, or how small a one would be seen."""

from __future__ import annotations

from ...core.probes import PROBES
from ...core.statistics.drift import (
    DriftDiagnosis,
    PackedResiduals,
    PackedValues,
    ProbeFit,
    ProbeStats,
)
from ...core.verdict import ADVICE, Finding
from ...gates.rules import note
from .comparison import StageComparison
from .direction import packed

_LOCATE = "no known fault fits, so look for the layer with: pytest-trtllm locate"
# The probes together get as much of the false-alarm probability as each of the three size tests.
_SIZE_TESTS = 3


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
    summary = PROBES[name].sentence(direction.model_values[name], fit.size)
    if not fits_best or not summary or not direction.residuals.explains(fit):
        return None
    if comparison.has_baseline:
        summary += ", if the baseline was right"
    return _bias_finding(comparison, summary, significant[name], fault=name)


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
    limits = _failing_sizes(comparison)
    stats = ProbeStats(
        probes={
            name: ProbeFit(*map(_four_digits, (fit.size, fit.error, limits[name])))
            for name, fit in direction.fits.items()
        },
        residuals=PackedResiduals(
            values=[PackedValues(*packed(values)) for values in direction.residuals.values],
            dtype=comparison.precision.lowest,
            runs=2 if comparison.has_baseline else 1,
        ),
    )
    if failed:
        advice = [] if named_fault(comparison) else [Finding(_LOCATE, kind=ADVICE)]
        return [note(**stats.to_data()), *advice]

    visible = {name: PROBES[name].seen(limit) for name, limit in limits.items()}
    lists = {
        "errors that would have been seen": [error for error in visible.values() if error],
        "could go unseen": [PROBES[name].title for name in visible if not visible[name]],
        "not looked for, as healthy runs move that way too": [
            PROBES[name].title for name in direction.dropped
        ],
    }
    lines = [f"{heading}: {', '.join(items)}" for heading, items in lists.items() if items]
    return [note(*lines, **stats.to_data())]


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
    comparison: StageComparison, summary: str, multiple: float, fault: str | None = None
) -> Finding:
    """Return a finding of systematic bias at this multiple of its limit, naming `fault` if given.

    Where the size of the drift is within its limit, the verdict table shows the bias instead.
    """
    data = DriftDiagnosis(fault=fault).to_data()
    if comparison.ratios.typical > comparison.ratios.limit:
        return Finding(summary, data=data)
    label = f"fault: {PROBES[fault].title}" if fault else "one-sided drift"
    return Finding(summary, measured=multiple, limit=1.0, data=data, shown=(label, "-"))


def _four_digits(value: float) -> float:
    """Round a value to four significant digits."""
    return float(f"{value:.4g}")
