"""The rules of `export-cost`, on figures that are given and not measured."""

import math
import random

import pytest

from pytest_trtllm.core.quantization import Stretch
from pytest_trtllm.gates.rules import deciding_finding
from pytest_trtllm.tasks.export.cost_rules import Cost, judge


def stretches(kl, rounding, *, weights=None, count=32, spread=0.2):
    """Return stretches whose KL and rise of the loss are near `kl` nats a token."""
    draw, rows = random.Random(0), []
    for _ in range(count):
        export = 32 * kl * draw.lognormvariate(-(spread**2) / 2, spread)
        ours, before = 32 * rounding, 32 * 3.0
        weights_only = ours if weights is None else 32 * weights
        rows.append(
            Stretch(32, export, 24, before, before + export, ours, before + ours, weights_only)
        )
    return rows


@pytest.mark.parametrize(
    ("cost", "rule"),
    [
        (Cost(stretches(0.335, 0.308)), "within-budget"),
        (Cost(stretches(0.0004, 0.0001)), "within-budget"),
        (Cost(stretches(0.62, 0.308)), "over-rounding"),
        (Cost(stretches(0.08, 0.022)), "over-rounding"),
        # Over the margin, but not significantly so.
        (Cost(stretches(0.48, 0.308, spread=0.4)), "within-budget"),
        # Too little text, or a format that wrecks the model anyway, could hide a gross fault.
        (Cost(stretches(0.3, 0.3, count=1)), "gross"),
        (Cost(stretches(0.3, 0.3, count=3, spread=0.5)), "gross"),
        (Cost(stretches(1.6, 1.6)), "gross"),
        (Cost(stretches(1.2, 1.2, weights=0.01)), "gross"),
        (Cost(stretches(0.27, 0.63, weights=0.01)), "within-budget"),
        # A budget takes the place of the comparison.
        (Cost(stretches(0.62, 0.308), budget=100), "within-budget"),
        (Cost(stretches(0.3, 0.308), budget=10), "over-budget"),
        # Training may cost more than rounding, but not double the perplexity.
        (Cost(stretches(0.3, 0.022), derived=True), "within-budget"),
        (Cost(stretches(1.27, 0.308), derived=True), "far-from-model"),
        (Cost(stretches(1.27, 1.27, weights=0.01), derived=True), "far-from-model"),
        (Cost(stretches(1.27, 0), has_rounding=False), "far-from-model"),
        (Cost(stretches(math.nan, 0.3)), "not-finite"),
        (Cost(stretches(0.3, math.nan)), "no-yardstick"),
    ],
)
def test_the_deciding_rule(cost, rule):
    assert deciding_finding(judge(cost)).rule == rule
