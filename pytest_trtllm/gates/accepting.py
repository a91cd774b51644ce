"""The rules for accepting a run as a baseline. Accepting cures only a missing baseline."""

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
from .rules import Rule, apply, deciding, of_kind

# Rounding does not single out one request by this much, however small the drift.
_APART = 10
_WHY = "If that is intended, say why with --trtllm-accept-reason"


def no_floor(precision: Precision, *details: str) -> Finding:
    summary = (
        f"how far a healthy {precision} engine drifts is not known, so it needs a baseline; "
        "run a version that you trust once with --trtllm-accept"
    )
    return Finding(summary, details, NEEDS_BASELINE, "no-floor")


@dataclass(frozen=True)
class Drifts:
    """A run's drift from the oracle, in all and by request, beside its float type's `floor`.

    The drift is a sum over `steps`, where it is not a mean.
    """

    precision: Precision
    bits: int | None
    floor: float | None
    mean: float
    requests: Mapping[str, float]
    steps: float = 1.0

    @property
    def explained(self) -> float:
        """Rounding to few bits usually adds no more than this to the floor."""
        added = 0.0 if (self.bits or 0) >= 16 else 0.06 if (self.bits or 0) >= 8 else 0.25
        return 2 * ((self.floor or 0.0) + EPSILON) + self.steps * added


def _far(run: Drifts) -> str | None:
    if run.mean <= run.explained or (run.floor is None and not run.precision.quantized):
        return None
    explained = f"{run.precision} explains ({run.explained:.2g})"
    return f"a drift of {run.mean:.2g} is far more than {explained}"


def _far_request(run: Drifts) -> str | None:
    """Without quantisation, the gate's own rule for outliers has seen to this."""
    if not run.precision.quantized or not run.requests:
        return None
    name, usual = max(run.requests, key=run.requests.__getitem__), median(run.requests.values())
    apart = _APART * max(usual, (run.floor or 0.0) + EPSILON)
    if run.requests[name] <= min(max(OUTLIER * usual, run.explained), 2 * run.explained, apart):
        return None
    return f"{name} has a drift of {run.requests[name]:.2g}, where most have {usual:.2g}"


def _unknown_bits(run: Drifts) -> str | None:
    unbounded = f"the bit width of {run.precision} is unknown, so nothing bounds its drift"
    return None if run.bits else f"{unbounded} of {run.mean:.2g}"


def _unknown_floor(run: Drifts) -> str | None:
    unbounded = f"no healthy {run.precision.lowest} run is recorded, so nothing bounds its drift"
    return None if run.floor is not None else f"{unbounded} of {run.mean:.2g}"


OBJECTIONS = (
    Rule("far", NEEDS_REASON, _far, "The mean drift is more than the precision explains"),
    Rule("far-request", NEEDS_REASON, _far_request, "One request drifts far more than the others"),
    Rule("unknown-bits", NEEDS_REASON, _unknown_bits, "The quantisation's bit width is unknown"),
    Rule("unknown-floor", NEEDS_REASON, _unknown_floor, "The float type has no floor"),
)


@dataclass(frozen=True)
class _Request:
    findings: Sequence[Finding]
    reason: str | None


def _incurable(asked: _Request) -> str | None:
    found = of_kind(asked.findings, HARD_FAILURE, INCONCLUSIVE)
    return "Not accepted: a baseline would not cure that, whatever the reason" if found else None


def _unexplained(asked: _Request) -> str | None:
    found = of_kind(asked.findings, NEEDS_REASON) or of_kind(asked.findings, REGRESSION)
    if not found or asked.reason:
        return None
    return f"Not accepted: {deciding(found).summary}. {_WHY}"


REFUSALS = (
    Rule("incurable", INCONCLUSIVE, _incurable, "A hard failure, or too little evidence", True),
    Rule("no-reason", INCONCLUSIVE, _unexplained, "A regression or an objection, and no reason"),
)


def refusals(findings: Sequence[Finding], reason: str | None) -> list[Finding]:
    """`findings` are the run's, with the objections to it. If none comes back, it is accepted."""
    return apply(REFUSALS, _Request(findings, reason))
