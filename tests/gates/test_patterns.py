"""The count of requests, judging again and patterns, on numbers."""

import json
import random
from dataclasses import replace

import pytest

from pytest_trtllm.core.frozen import thaw
from pytest_trtllm.gates.drift import STRAYS_OF_ENVELOPE, judge, judge_again

from .test_drift_gate import RULES, noisy, track

ENVELOPE = replace(RULES, strays=STRAYS_OF_ENVELOPE)


def shaped(ratio, count=24, **fields):
    """`ratio` takes a request's number and one of its steps."""
    tracks = [track(1, name=f"request {n}", offset=8 + n) for n in range(count)]
    return [
        replace(
            one,
            steps=[replace(step, drift=step.floor * ratio(n, step)) for step in one.steps],
            **{name: value(n) for name, value in fields.items()},
        )
        for n, one in enumerate(tracks)
    ]


def stored(verdict):
    return replace(verdict, data=json.loads(json.dumps(thaw(verdict.data))))


def test_an_uneven_excess_that_hides_in_the_mean_is_counted():
    tracks = shaped(lambda n, _: 1.7 if n % 3 else 0.7)
    assert "16 of 24 requests are above" in judge(tracks, ENVELOPE).summary
    assert judge(tracks, RULES).status == "passed"


def test_the_count_keeps_its_rate_when_a_fifth_of_healthy_requests_stray():
    draw, rules = random.Random(0), replace(ENVELOPE, alpha=0.06)

    def run():
        return [track(1.3 if draw.random() < 0.2 else 0.9, steps=4) for _ in range(24)]

    alarms = sum(judge(run(), rules).status == "regression" for _ in range(600))
    assert 0 < alarms <= 0.02 * 600


def test_a_few_large_steps_in_every_request_are_not_counted():
    """As when an expert is chosen differently now and then."""
    tracks = shaped(lambda n, step: 24 if n % 3 and step.position == 9 else 0.8)
    assert judge(tracks, ENVELOPE).status == "passed"


@pytest.mark.parametrize(
    ("ratio", "pattern"),
    [
        (lambda n, step: 3, "everywhere"),
        (lambda n, step: 3 + step.position / 4, "everywhere"),
        (lambda n, step: 3 if step.position else 1, "decode only:"),
        (lambda n, step: 1 if step.position else 3, "prefill only:"),
        (lambda n, step: 9 if step.position + 8 + n >= 40 else 1, "from position 40 on"),
        (lambda n, step: 9 if step.position >= 20 else 1, "from output token 20 on"),
        (lambda n, step: 9 if n == 7 else 1, "one batch row only"),
    ],
)
def test_a_failure_names_its_pattern(ratio, pattern):
    verdict = judge(shaped(ratio), RULES)
    assert verdict.data["pattern"].startswith(pattern)
    assert f"pattern: {pattern}" in str(verdict)


def test_one_adapter_is_told_from_the_others():
    tracks = shaped(lambda n, _: 9 if n % 3 == 1 else 1, group=lambda n: f"adapter {n % 3}")
    assert judge(tracks, RULES).data["pattern"].startswith("adapter 1 only")


class TestJudgingAgain:
    @pytest.mark.parametrize("ratio", [1, 2])
    def test_the_same_limits_give_the_same_verdict(self, ratio):
        verdict = judge(noisy(ratio), RULES)
        again = judge_again(stored(verdict))
        assert (again.status, again.limit) == (verdict.status, verdict.limit)

    def test_other_limits_turn_it_either_way(self):
        assert judge_again(stored(judge(noisy(2), RULES)), margin=3).status == "passed"
        assert judge_again(stored(judge(noisy(1), RULES)), margin=0.5).status == "regression"
        lone = stored(judge([*noisy(1), track(8)], RULES))
        assert judge_again(lone, margin=20).status == "regression"
        assert judge_again(lone, far_out=20).status == "passed"

    def test_no_limit_excuses_too_little_evidence(self):
        verdict = stored(judge([track(2, crossings=0)] * 24, RULES))
        assert (verdict.status, judge_again(verdict, margin=3).status) == (
            "regression",
            "inconclusive",
        )

    def test_a_workload_cannot_pass_without_its_own_conditions(self):
        verdict = stored(judge(noisy(2), replace(RULES, needs_crossings=False)))
        assert judge_again(verdict, margin=3).status == "inconclusive"

    @pytest.mark.parametrize("data", [{}, {"ratios": 3}, {"ratios": {"whole": []}}, {"stages": 1}])
    def test_missing_figures_give_none(self, data):
        assert judge_again(replace(judge(noisy(2), RULES), data=data), margin=3) is None
