"""The rules on the acceptance rate of speculative decoding, on made-up numbers."""

import random

import pytest

from pytest_trtllm.gates.rules import apply
from pytest_trtllm.tasks.speculation.rules import RULES, Acceptance

BASELINE = [1.5 + n / 8 for n in range(16)]


def rule(told, baseline=BASELINE, tolerance=0.1):
    [finding] = apply(RULES, Acceptance(told, baseline, tolerance, 1e-4))
    return finding.rule


def keeping(share):
    return [1 + share * (rate - 1) for rate in BASELINE]


@pytest.mark.parametrize(
    ("told", "baseline", "expected"),
    [
        (BASELINE, BASELINE, "accepted-drafts"),
        (keeping(2), BASELINE, "accepted-drafts"),
        (keeping(0.92), BASELINE, "accepted-drafts"),
        (keeping(0.8), BASELINE, "fewer-accepted"),
        ([1.0] * 16, BASELINE, "fewer-accepted"),
        ([1.0], [3.0], "fewer-accepted"),
        ([None] * 16, BASELINE, "untold"),
        ([1.0] * 16, (), "none-accepted"),
        (BASELINE, (), "no-baseline"),
        ([3.0], [3.0], "uneven"),
        ([1.0, 4.0, 1.0], [3.0, 1.2, 3.0], "uneven"),
    ],
)
def test_each_rule(told, baseline, expected):
    assert rule(told, baseline) == expected


def test_the_tolerance_is_a_share_of_the_accepted_drafts():
    assert rule(keeping(0.8), tolerance=0.25) == "accepted-drafts"


def test_requests_that_go_other_ways_raise_no_alarm():
    draw = random.Random(0)
    runs = (
        [draw.choice(BASELINE) if draw.random() < 0.3 else r for r in BASELINE] for _ in range(500)
    )
    assert "fewer-accepted" not in set(map(rule, runs))
