"""The rules on speculative decoding: each request's tokens per step, against a baseline's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import geometric_mean

from ...core.statistics.decoding import SpeculationStats
from ...core.verdict import INCONCLUSIVE, NEEDS_BASELINE, PASSED, REGRESSION, Finding
from ...gates.intervals import confidence_half_width
from ...gates.paired import GROSS_LOSS
from ...gates.rules import Rule, apply, note


@dataclass(frozen=True)
class Acceptance:
    """How many tokens each request got for a decode step, now and in the baseline.

    A rate of 1 means that no draft token was accepted. In `rates`, None stands for a request for
    which the engine reports no steps. `baseline` is empty if there is none. `tolerance` is the
    share of the baseline's accepted draft tokens that may be lost, and `alpha` the probability of
    a false alarm. `flag` names, for messages, the engine's option that switches speculation on.
    """

    rates: Sequence[float | None]
    baseline: Sequence[float]
    tolerance: float
    alpha: float
    flag: str = ""

    @property
    def mean_rate(self) -> float:
        """The geometric mean of the requests' tokens per step, counting an unreported one as 1."""
        return geometric_mean(rate or 1.0 for rate in self.rates)

    @property
    def limit(self) -> float:
        """The mean tokens per step below which significantly more than the tolerance is lost."""
        tolerated = [rate - self.tolerance * (rate - 1) for rate in self.baseline]
        log_changes = [
            math.log((rate or 1) / lowest)
            for rate, lowest in zip(self.rates, tolerated, strict=True)
        ]
        return geometric_mean(tolerated) * math.exp(-confidence_half_width(log_changes, self.alpha))

    def __str__(self) -> str:
        text = f"{self.mean_rate:.2f} tokens a step"
        if self.baseline:
            text += f", of {geometric_mean(self.baseline):.2f} in the baseline"
        return text


def _unreported(acceptance: Acceptance) -> str | None:
    """Report an engine that gives the number of decode steps for no request."""
    if any(acceptance.rates):
        return None
    return f"the engine reports no speculation; switch on both it and its report{acceptance.flag}"


def _fewer_accepted(acceptance: Acceptance) -> str | None:
    """Report that no drafts, or significantly too few, are accepted compared with the baseline."""
    if not acceptance.baseline:
        return None
    if acceptance.mean_rate <= 1 or acceptance.mean_rate < acceptance.limit:
        return f"speculation gives {acceptance}: fewer drafts are accepted"
    return None


def _none_accepted(acceptance: Acceptance) -> str | None:
    """Report a run in which no draft token was accepted."""
    if acceptance.mean_rate > 1:
        return None
    return (
        f"no draft was accepted; switch speculation on{acceptance.flag}, or give prompts that "
        "suit it"
    )


def _no_baseline(acceptance: Acceptance) -> str | None:
    """Report that there is no baseline with which to compare the tokens per step."""
    if acceptance.baseline:
        return None
    return (
        f"{acceptance}, and no baseline to compare that with; run a version that you trust once "
        "with --trtllm-accept"
    )


def _uneven(acceptance: Acceptance) -> str | None:
    """Report requests that vary so much that no loss could fail, or that a gross one does not."""
    accepted_in_baseline = geometric_mean(acceptance.baseline) - 1
    kept_share = min(1 - GROSS_LOSS, 1 - acceptance.tolerance)
    is_gross_loss = acceptance.mean_rate - 1 < kept_share * accepted_in_baseline
    if acceptance.limit <= 1 or is_gross_loss:
        return f"{acceptance}, but so unevenly that a gross loss could hide; use more prompts"
    return None


def _within_limit(acceptance: Acceptance) -> str:
    """Return the summary of a pass: the tokens per step, and their limit."""
    return f"speculation gives {acceptance}; the limit is {acceptance.limit:.2f}"


RULES: tuple[Rule[Acceptance], ...] = (
    Rule("untold", INCONCLUSIVE, _unreported, "The engine reports no steps", final=True),
    Rule(
        "fewer-accepted",
        REGRESSION,
        _fewer_accepted,
        "Significantly more than the tolerance is lost",
        final=True,
    ),
    Rule("none-accepted", INCONCLUSIVE, _none_accepted, "No draft is accepted", final=True),
    Rule("no-baseline", NEEDS_BASELINE, _no_baseline, "There is no baseline", final=True),
    Rule(
        "uneven", INCONCLUSIVE, _uneven, "Acceptance varies too much to show any loss", final=True
    ),
    Rule("accepted-drafts", PASSED, _within_limit, "No rule above found anything"),
)


def judge(acceptance: Acceptance) -> list[Finding]:
    """Apply the speculation rules, and return their finding and a note with each request's rate."""
    measured = acceptance.mean_rate
    limit = max(acceptance.limit, 1.0) if acceptance.baseline else None
    shown = f"{measured:.2f} tokens a step", f"{limit:.2f}" if limit else "-"
    findings = [
        replace(finding, gate="speculation", measured=measured, limit=limit, shown=shown)
        for finding in apply(RULES, acceptance)
    ]
    # For `compare`, which pairs two runs request by request.
    stats = SpeculationStats(tokens_per_step=list(acceptance.rates))
    return [*findings, note(**stats.to_data())]
