"""The rules that judge one stage of an `embedding` or `rerank` check."""

from __future__ import annotations

from dataclasses import replace

from ...core.verdict import PASSED, REGRESSION, Finding
from ...gates.intervals import confidence_half_width
from ...gates.rules import Rule
from ..task import request_name
from .comparison import Stage

# How many noise floors the mean error may reach, and how many of the highest one any error may.
MARGIN, OUTLIER_MARGIN = 2.0, 4.0


def _figures(stage: Stage, summary: str, measured: float, limit: float) -> Finding:
    """Return a finding with a measured error and its limit, also as the table prints them."""
    shown = stage.shown(measured), stage.shown(limit)
    return Finding(summary, measured=measured, limit=limit, shown=shown)


def _mean_error(stage: Stage) -> Finding:
    """Return the finding that states the stage's mean error beside its noise floor."""
    summary = (
        f"{len(stage.outputs)} outputs are {stage.shown(stage.error)} from the oracle's on "
        f"average, and the noise floor is {stage.shown(stage.floor)}"
    )
    return _figures(stage, summary, stage.error, MARGIN * stage.floor)


def _above_floor(stage: Stage) -> Finding | None:
    """Return a finding if the mean error significantly exceeds the noise floor times the margin."""
    excesses = [output.error - MARGIN * output.floor for output in stage.outputs]
    mean_excess = stage.error - MARGIN * stage.floor
    if mean_excess > confidence_half_width(excesses, stage.alpha):
        return _mean_error(stage)
    return None


def _outlier(stage: Stage) -> Finding | None:
    """Return a finding if one output's error is far above the highest noise floor of any text."""
    limit = OUTLIER_MARGIN * stage.highest_floor
    errors = [output.error for output in stage.outputs]
    count = sum(error > limit for error in errors)
    if not count:
        return None
    index = errors.index(max(errors))
    worst = stage.outputs[index].expected
    summary = f"{count} of {len(errors)} outputs are over {stage.shown(limit)} from the oracle's"
    detail = f"The worst is {request_name(index, worst.text)}, of {worst.tokens} tokens."
    return replace(_figures(stage, summary, max(errors), limit), details=[detail])


RULES = (
    Rule("above-floor", REGRESSION, _above_floor, "The mean error is over twice the floor", True),
    Rule("outlier", REGRESSION, _outlier, "An error is over four times the highest floor", True),
    Rule("within-floor", PASSED, _mean_error, "Rounding explains the errors"),
)
