"""The gate on speculation: the tokens that a step gives, by request, against a baseline's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import geometric_mean

from ...core.verdict import INCONCLUSIVE, NEEDS_BASELINE, PASSED, REGRESSION, Finding
from ...gates.intervals import reach
from ...gates.paired import GROSS
from ...gates.rules import Rule, apply, note


@dataclass(frozen=True)
class Acceptance:
    """None stands for a request of which the engine does not tell. `flag` would make it."""

    told: Sequence[float | None]
    baseline: Sequence[float]
    tolerance: float
    alpha: float
    flag: str = ""

    @property
    def now(self) -> float:
        return geometric_mean(rate or 1.0 for rate in self.told)

    @property
    def limit(self) -> float:
        """Below this, more than the tolerance of the accepted drafts is surely lost."""
        least = [rate - self.tolerance * (rate - 1) for rate in self.baseline]
        changes = [math.log((now or 1) / rate) for now, rate in zip(self.told, least, strict=True)]
        return geometric_mean(least) * math.exp(-reach(changes, self.alpha))

    def __str__(self) -> str:
        then = f", of {geometric_mean(self.baseline):.2f} in the baseline" if self.baseline else ""
        return f"{self.now:.2f} tokens a step{then}"


def _untold(run: Acceptance) -> str | None:
    untold = f"the engine tells of no speculation; switch on both it and its report{run.flag}"
    return None if any(run.told) else untold


def _fewer(run: Acceptance) -> str | None:
    fewer = run.baseline and (run.now <= 1 or run.now < run.limit)
    return f"speculation gives {run}: fewer drafts are accepted" if fewer else None


def _idle(run: Acceptance) -> str | None:
    idle = f"no draft was accepted; switch speculation on{run.flag}, or give prompts that suit it"
    return idle if run.now <= 1 else None


def _no_baseline(run: Acceptance) -> str | None:
    step = "run a version that you trust once with --trtllm-accept"
    return None if run.baseline else f"{run}, and no baseline to hold that against; {step}"


def _uneven(run: Acceptance) -> str | None:
    uneven = f"{run}, but so unevenly that a gross loss could hide; use more prompts"
    accepted = geometric_mean(run.baseline) - 1
    is_gross = run.now - 1 < min(1 - GROSS, 1 - run.tolerance) * accepted
    return uneven if run.limit <= 1 or is_gross else None


def _within(run: Acceptance) -> str:
    return f"speculation gives {run}; the limit is {run.limit:.2f}"


RULES: tuple[Rule[Acceptance], ...] = (
    Rule("untold", INCONCLUSIVE, _untold, "The engine reports no steps", True),
    Rule("fewer-accepted", REGRESSION, _fewer, "Surely more than the tolerance is lost", True),
    Rule("none-accepted", INCONCLUSIVE, _idle, "No draft is accepted", True),
    Rule("no-baseline", NEEDS_BASELINE, _no_baseline, "There is no baseline", True),
    Rule("uneven", INCONCLUSIVE, _uneven, "No loss could reach the limit", True),
    Rule("accepted-drafts", PASSED, _within, "No rule above found anything"),
)


def judge(run: Acceptance) -> list[Finding]:
    limit = max(run.limit, 1.0) if run.baseline else None
    shown = f"{run.now:.2f} tokens a step", f"{limit:.2f}" if limit else "-"
    figures = {"gate": "speculation", "measured": run.now, "limit": limit, "shown": shown}
    findings = [replace(one, **figures) for one in apply(RULES, run)]  # type: ignore[arg-type]
    # For `compare`, which pairs two runs request by request.
    return [*findings, note(tokens_per_step=list(run.told))]
