"""The drift rules that make a stage inconclusive, because a fault could hide in its noise.

The table `RULES` in rules.py gives their names, kinds and order.
"""

from __future__ import annotations

from ...core.verdict import Finding
from ...gates import outliers
from ...gates.rules import with_cells
from . import resolution
from .comparison import Ratios, StageComparison
from .resolution import BLIND_FLOOR, DIRECTION_FLOOR, GROSS_DRIFT, HIGH_FLOOR
from .steps import mean

_ACCEPT = "run a version that you trust once with --trtllm-accept"
_RECORD = "run once with --trtllm-record, which adds them and keeps the baselines"


def _over_floor(summary: str, comparison: StageComparison, limit: float) -> Finding | None:
    """Return a finding whose row shows the stage's noise floor, beside the highest that is fine."""
    return with_cells(summary, f"noise floor {comparison.noise:.2g}", f"{limit:g}")


def some_outliers(ratios: Ratios) -> Finding | None:
    """Report a mixture of experts that has outliers, but too few of them for a regression."""
    if ratios.failing_outlier > ratios.outlier:
        return None
    summary = outliers.describe_unconfirmed_outlier(ratios.worst, ratios.outlier)
    return with_cells(summary, *ratios.table_cells("worst request", ratios.worst, ratios.outlier))


def gross_request(comparison: StageComparison) -> Finding | None:
    """Report a request with a gross drift that a high floor keeps from being an outlier."""
    ratios, far = comparison.ratios, resolution.far_request(comparison)
    if not far or ratios.worst > ratios.outlier or ratios.typical > ratios.limit:
        return None
    request = far.request
    drift = mean([step.drift for step in request.steps])
    floor = mean([step.floor for step in request.steps])
    summary = (
        f"{request.name} drifts by {drift:.2g} where a healthy run drifts by {floor:.2g}, as a "
        "bad batch row would. If a version that you trust does the same, run that once with "
        '--trtllm-accept --trtllm-accept-reason "this request rounds badly"'
    )
    return with_cells(summary, f"worst request {drift:.2g}", f"{far.limit:.2g}")


def unresolved(ratios: Ratios) -> Finding | None:
    """Report a drift of over twice the margin that is not statistically significant."""
    summary = outliers.describe_insignificant_drift(ratios.typical, ratios.margin, ratios.limit)
    limit = outliers.UNRESOLVED_MARGINS * ratios.margin
    return with_cells(summary, *ratios.table_cells("drift", ratios.typical, limit))


def blind(comparison: StageComparison) -> Finding | None:
    """Report a noise floor so high that even a skipped layer could pass."""
    if comparison.noise <= BLIND_FLOOR:
        return None
    summary = (
        f"the noise floor is so high ({comparison.noise:.2g}) that a skipped layer could pass; "
        "use float16 or more bits"
    )
    return _over_floor(summary, comparison, BLIND_FLOOR)


def unfailable(ratios: Ratios) -> Finding | None:
    """Report a limit that no drift could reach, since a total variation is at most 1."""
    if ratios.limit * ratios.floor < 1:
        return None
    summary = (
        f"a healthy run drifts too far ({ratios.floor:.2g}) for anything to fail; use more bits"
    )
    return with_cells(summary, f"{ratios.yardstick} {ratios.floor:.2g}", f"{1 / ratios.limit:.2g}")


def high_floor(comparison: StageComparison) -> Finding | None:
    """Report a noise floor under which gross faults could pass, where there is no baseline."""
    if comparison.has_baseline or comparison.against_own_prefill:
        return None
    # A wide limit, as with few requests, lets a gross drift pass over a lower floor too.
    ratios = comparison.ratios
    is_gross = comparison.drift > GROSS_DRIFT and ratios.typical <= ratios.limit
    if comparison.noise <= HIGH_FLOOR and not is_gross:
        return None
    summary = (
        f"the noise floor is so high ({comparison.noise:.2g}, with a drift of "
        f"{comparison.drift:.2g}) that gross faults could pass; use a finer precision, or {_ACCEPT}"
    )
    if comparison.noise > HIGH_FLOOR:
        return _over_floor(summary, comparison, HIGH_FLOOR)
    return with_cells(summary, f"drift {comparison.drift:.3g}", f"{GROSS_DRIFT:g}")


def unlike_baseline(comparison: StageComparison) -> Finding | None:
    """Report a run that does not reproduce a baseline whose drift could hide gross faults."""
    if not comparison.has_baseline or comparison.against_own_prefill:
        return None
    accepted_drift = resolution.baseline_drift(comparison)
    is_coarse = accepted_drift > HIGH_FLOOR or comparison.drift > GROSS_DRIFT
    excess = resolution.departure_from_baseline(comparison) if is_coarse else None
    if not excess:
        return None
    change = resolution.change_from_baseline(comparison)
    summary = (
        f"the baseline's drift is so high ({accepted_drift:.2g}) that gross faults could hide in "
        "it, so a run passes only if it reproduces the baseline. This one does not: a step's drift "
        f"changed by {change:.2g} on average. Either the engine has a fault or it rounds "
        "differently. Use a finer precision, or check this engine with a scored task and then "
        "accept it with --trtllm-accept. For another parallel layout, first give its row its own "
        "`baseline` name"
    )
    return with_cells(summary, *excess.table_cells("from the baseline"))


def unlike_prefill(comparison: StageComparison) -> Finding | None:
    """Report a decode that is far from the engine's own prefill, under a high noise floor."""
    if not comparison.against_own_prefill:
        return None
    is_coarse = comparison.noise > HIGH_FLOOR or comparison.drift > GROSS_DRIFT
    excess = resolution.departure_from_prefill(comparison) if is_coarse else None
    if not excess:
        return None
    summary = (
        f"decode and prefill differ by {comparison.drift:.2g} on average, and the noise floor is "
        f"so high ({comparison.noise:.2g}) that this may be rounding or a gross fault; use a finer "
        "precision"
    )
    return with_cells(summary, *excess.table_cells("from its prefill"))


def no_original(comparison: StageComparison) -> str | None:
    """Report an export's reference that needs the original model's logprobs, and lacks them."""
    if not comparison.gaps.original:
        return None
    return (
        "the export's reference lacks the original model's logprobs, so an engine that runs the "
        f"original would pass too; {_RECORD}"
    )


def no_signatures(comparison: StageComparison) -> Finding | None:
    """Report a reference without signatures, where a gross fault could pass for lack of them."""
    ratios = comparison.ratios
    if comparison.gaps.near_ties and ratios.worst > ratios.outlier:
        summary = (
            f"a request drifts {ratios.worst:.1f}x as far as a healthy one, and the reference "
            f"lacks the router near-ties that separate a fault from a routing flip; {_RECORD}"
        )
        cells = ratios.table_cells("worst request", ratios.worst, ratios.outlier)
        return with_cells(summary, *cells)
    if comparison.gaps.signatures and comparison.noise > DIRECTION_FLOOR:
        summary = (
            f"the reference lacks the fault signatures, {_what_could_hide(comparison)}; {_RECORD}"
        )
        return _over_floor(summary, comparison, DIRECTION_FLOOR)
    return None


def no_residuals(comparison: StageComparison) -> Finding | None:
    """Report a baseline without signed errors, where a gross fault could pass for lack of them."""
    if not comparison.gaps.baseline_residuals or comparison.noise <= DIRECTION_FLOOR:
        return None
    consequence = _what_could_hide(comparison)
    summary = f"the baseline lacks the direction of its drift, {consequence}; {_ACCEPT}"
    return _over_floor(summary, comparison, DIRECTION_FLOOR)


def _what_could_hide(comparison: StageComparison) -> str:
    """Return a clause that names the faults which only the direction shows under this floor."""
    return (
        f"without which a lost attention head or a wrong position could hide in a noise floor of "
        f"{comparison.noise:.2g}"
    )
