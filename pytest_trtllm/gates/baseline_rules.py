"""The rules for accepting a run as a baseline.

Accepting remedies only a missing baseline. OBJECTIONS find a drift that the engine's precision does
not explain, and REFUSALS decide from all of a run's findings whether it may be stored.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from ..core.precision import Precision
from ..core.verdict import (
    HARD_FAILURE,
    INCONCLUSIVE,
    NEEDS_BASELINE,
    NEEDS_REASON,
    REGRESSION,
    Finding,
)
from .distance import EPSILON
from .outliers import OUTLIER
from .rules import Rule, apply, deciding_finding, of_kind

# Rounding does not make one request drift this many times the median, however small the drift.
_MAX_RATIO_TO_MEDIAN = 10
# The most drift that quantisation usually adds to a step: to 8 bits or more, and to fewer.
_DRIFT_OF_8_BITS = 0.06
_DRIFT_OF_FEWER_BITS = 0.25
_ASK_FOR_REASON = "If that is intended, say why with --trtllm-accept-reason"


def no_floor(precision: Precision, *details: str) -> Finding:
    """Return the finding that a precision has no known noise floor, and so needs a baseline."""
    summary = (
        f"how far a healthy {precision} engine drifts is not known, so it needs a baseline; "
        "run a version that you trust once with --trtllm-accept"
    )
    return Finding(summary, details, NEEDS_BASELINE, "no-floor")


def not_accepted(baseline: str, precision: Precision) -> Finding:
    """Return the finding that a derived row names a baseline that this engine does not have.

    Weights that are far worse than the last accepted ones may still be better than the original.
    """
    summary = (
        f"the baseline {baseline} has no scores for this task in {precision} on this backend; run "
        "weights that you trust once with --trtllm-accept"
    )
    return Finding(summary, kind=NEEDS_BASELINE, rule="not-accepted")


@dataclass(frozen=True)
class CandidateDrift:
    """How far a run that is offered as a baseline drifts from the oracle.

    `mean` is over the whole run, and `requests` has each request's drift by its name. `floor` is
    the noise floor of the engine's float type, and `bits` the width of its narrowest number format;
    each is None if unknown. Where a drift is a sum over several steps and not a mean, `steps` is
    their number.
    """

    precision: Precision
    bits: int | None
    floor: float | None
    mean: float
    requests: Mapping[str, float]
    steps: float = 1.0

    @property
    def explained(self) -> float:
        """Return the most drift that the engine's precision explains.

        That is twice the noise floor, plus what quantisation to its bit width usually adds.
        """
        bits = self.bits or 0
        if bits >= 16:
            added_per_step = 0.0
        elif bits >= 8:
            added_per_step = _DRIFT_OF_8_BITS
        else:
            added_per_step = _DRIFT_OF_FEWER_BITS
        return 2 * ((self.floor or 0.0) + EPSILON) + self.steps * added_per_step


def _far(run: CandidateDrift) -> str | None:
    """Return a message if the run's mean drift is more than its precision explains."""
    if run.floor is None and not run.precision.quantized:
        return None  # The rule unknown-floor reports this.
    if run.mean <= run.explained:
        return None
    explained = f"{run.precision} explains ({run.explained:.2g})"
    return f"a drift of {run.mean:.2g} is far more than {explained}"


def _far_request(run: CandidateDrift) -> str | None:
    """Return a message if one request of a quantised run drifts far more than the others.

    Without quantisation, the gate's own rule for outliers has already checked this.
    """
    if not run.precision.quantized or not run.requests:
        return None
    worst_name = max(run.requests, key=run.requests.__getitem__)
    worst, typical = run.requests[worst_name], median(run.requests.values())
    limit = min(
        max(OUTLIER * typical, run.explained),
        2 * run.explained,
        _MAX_RATIO_TO_MEDIAN * max(typical, (run.floor or 0.0) + EPSILON),
    )
    if worst <= limit:
        return None
    return f"{worst_name} has a drift of {worst:.2g}, where most have {typical:.2g}"


def _unknown_bits(run: CandidateDrift) -> str | None:
    """Return a message if the quantisation's bit width is unknown, so nothing bounds the drift."""
    if run.bits:
        return None
    return (
        f"the bit width of {run.precision} is unknown, so nothing bounds its drift of "
        f"{run.mean:.2g}"
    )


def _unknown_floor(run: CandidateDrift) -> str | None:
    """Return a message if the reference has no noise floor for the engine's float type."""
    if run.floor is not None:
        return None
    return (
        f"no healthy {run.precision.lowest} run is recorded, so nothing bounds its drift of "
        f"{run.mean:.2g}"
    )


OBJECTIONS = (
    Rule("far", NEEDS_REASON, _far, "The mean drift is more than the precision explains"),
    Rule("far-request", NEEDS_REASON, _far_request, "One request drifts far more than the others"),
    Rule("unknown-bits", NEEDS_REASON, _unknown_bits, "The quantisation's bit width is unknown"),
    Rule("unknown-floor", NEEDS_REASON, _unknown_floor, "The float type has no floor"),
)


@dataclass(frozen=True)
class _Proposal:
    """A run that the user wants to accept: its findings, and the reason that they gave, if any."""

    findings: Sequence[Finding]
    reason: str | None


def _incurable(proposal: _Proposal) -> str | None:
    """Return a refusal if the run has a hard failure or is inconclusive; no reason excuses that."""
    blockers = of_kind(proposal.findings, HARD_FAILURE, INCONCLUSIVE)
    if not blockers:
        return None
    blocker = deciding_finding(blockers)
    state = "has a hard failure" if blocker.kind == HARD_FAILURE else "is inconclusive"
    rule = f" (rule {blocker.rule})" if blocker.rule else ""
    return (
        f"Not accepted: the run {state}{rule}, which neither a baseline nor "
        "--trtllm-accept-reason can excuse. Resolve that, and accept again"
    )


def _no_reason(proposal: _Proposal) -> str | None:
    """Return a refusal if the run has an objection or a regression, and the user gave no reason."""
    doubts = of_kind(proposal.findings, NEEDS_REASON) or of_kind(proposal.findings, REGRESSION)
    if not doubts or proposal.reason:
        return None
    return f"Not accepted: {deciding_finding(doubts).summary}. {_ASK_FOR_REASON}"


REFUSALS = (
    Rule(
        "incurable", INCONCLUSIVE, _incurable, "A hard failure, or too little evidence", final=True
    ),
    Rule("no-reason", INCONCLUSIVE, _no_reason, "A regression or an objection, and no reason"),
)


def refusals(findings: Sequence[Finding], reason: str | None) -> list[Finding]:
    """Return why a run may not be stored as a baseline. An empty list means that it may.

    `findings` are the run's own, with the objections to it. `reason` is --trtllm-accept-reason.
    """
    return apply(REFUSALS, _Proposal(findings, reason))
