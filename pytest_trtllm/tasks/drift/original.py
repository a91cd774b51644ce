"""Testing whether an engine runs a quantised export, or the model that it was made from.

An export's noise floor includes the rounding of its activations, which is about as large as the
difference between its weights and the original's. The size of the drift alone therefore cannot
distinguish the two models, but a paired comparison of the drift from each can.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from ...gates.distance import EPSILON
from ...gates.intervals import confidence_half_width
from .comparison import StageComparison
from .steps import mean

# An engine that runs the original is this many times as far from the export once the two models
# differ by a little over half of the engine's own rounding error. Below that, it does not matter
# which of them it runs. An engine that runs the export has a ratio under 1, however it rounds.
MARGIN = 1.15
# The share of a check's false-alarm budget that this test takes.
ALPHA_SHARE = 0.1


@dataclass(frozen=True)
class Nearness:
    """The mean drift of a run from an export and from its original, and how the two compare.

    `ratio` is the geometric mean over requests of the first drift divided by the second.
    `is_significant` says that its lower confidence bound is above 1.
    """

    export_drift: float
    original_drift: float
    ratio: float
    is_significant: bool


def nearer_to_original(comparison: StageComparison) -> Nearness | None:
    """Return the run's drift from both models if it is nearer to the original beyond the margin.

    Return None if it is not, or if the reference lacks the original model's logprobs.
    """
    if not comparison.original_alpha or not comparison.steps:
        return None
    original_drift = mean([step.original_drift for step in comparison.steps])
    # Without logprobs most requests have no drift at all from one model or the other, so the
    # run's average keeps a single differing token from becoming a huge ratio.
    offset = EPSILON
    if comparison.evidence_level == "tokens":
        offset += (comparison.drift + original_drift) / 2
    log_ratios = []
    for request in comparison.counted.values():
        from_export = mean([step.drift for step in request.steps])
        from_original = mean([step.original_drift for step in request.steps])
        log_ratios.append(math.log((from_export + offset) / (from_original + offset)))
    ratio = math.exp(mean(log_ratios))
    if ratio <= MARGIN:
        return None
    is_significant = mean(log_ratios) > confidence_half_width(log_ratios, comparison.original_alpha)
    return Nearness(comparison.drift, original_drift, ratio, is_significant)
