"""The drift gate on numbers. tests/tasks/test_drift.py has it on real models."""

import math
import random
from dataclasses import replace

import pytest

from pytest_trtllm.gates.drift import Rules, judge
from pytest_trtllm.gates.tracks import Step, Track

RULES = Rules("float16", "top-k", alpha=0.001)
BELIEF = {1: math.log(0.6), 2: math.log(0.3)}


def track(ratio, steps=36, floor=0.01, name="request", **fields):
    def step(at):
        phase = "decode" if at else "prefill"
        return Step(at, phase, 1, 1, BELIEF, BELIEF, ratio * floor, floor, floor)

    return Track(name, [step(at) for at in range(steps)], **{"crossings": 1, **fields})


def noisy(ratio, seed=0, count=24, spread=0.2):
    draw = random.Random(seed)
    return [track(ratio * draw.lognormvariate(0, spread)) for _ in range(count)]


def test_a_pass_states_a_ratio_that_would_really_have_failed():
    verdict = judge(noisy(1), RULES)
    assert verdict.status == "passed"
    assert f"would have failed at {verdict.limit:.2f}x" in verdict.summary
    scale = verdict.limit / verdict.measured
    assert judge(noisy(scale * 1.02), RULES).status == "regression"
    assert judge(noisy(scale * 0.98), RULES).status == "passed"


def test_false_alarms_at_the_margin_itself_stay_under_alpha():
    rules = replace(RULES, alpha=0.05)
    runs = [judge(noisy(1.25, seed, count=8), rules).status for seed in range(400)]
    assert 0 < runs.count("regression") <= 0.05 * len(runs)


def test_bfloat16_has_a_wider_margin():
    tracks = noisy(1.45, spread=0.05)
    assert judge(tracks, RULES).status == "regression"
    assert judge(tracks, replace(RULES, dtype="bfloat16")).status == "passed"


@pytest.mark.parametrize(("far", "status"), [(5, "passed"), (6, "regression")])
def test_in_a_mixture_of_experts_a_quarter_of_the_requests_must_be_far_out(far, status):
    tracks = [*noisy(0.5, count=24 - far), *[track(8)] * far]
    assert judge(tracks, RULES).status == "regression"
    assert judge(tracks, replace(RULES, is_moe=True)).status == status


@pytest.mark.parametrize(("largest", "status"), [(0.1, "passed"), (0.001, "regression")])
def test_another_expert_may_change_a_token_where_healthy_steps_go_that_far(largest, status):
    first, second, *rest = (track(1, floor=0.001) for _ in range(24))
    first = replace(first, steps=[*first.steps[:-1], replace(first.steps[-1], noise=largest)])
    turned = replace(second.steps[-1], token=2, actual={2: -0.1})
    tracks = [first, replace(second, steps=[*second.steps[:-1], turned]), *rest]
    assert judge(tracks, RULES).status == "regression"
    assert judge(tracks, replace(RULES, is_moe=True)).status == status


def test_a_lone_outlier_fails_only_if_it_stays():
    tracks = [*noisy(1), track(8, name="request 24")]
    stays = judge(tracks, RULES, lambda: tracks)
    assert (stays.status, "request 24" in str(stays)) == ("regression", True)
    goes = judge(tracks, RULES, lambda: noisy(1))
    assert (goes.status, "Not so when tried again" in str(goes)) == ("passed", True)


def test_a_bad_run_is_not_hidden_by_the_healthy_runs_after_it():
    healed = replace(track(1), steps=[*track(12, steps=2).steps, *track(1, steps=34).steps])
    assert "far out" in judge([*noisy(1), healed], RULES).summary


def test_one_unlucky_step_of_a_short_request_is_no_outlier():
    assert judge([*noisy(1), track(8, steps=1)], RULES).status == "passed"


def test_float32_noise_does_not_fail():
    tracks = [track(20, floor=1e-6) for _ in range(24)]
    assert judge(tracks, replace(RULES, dtype="float32")).status == "passed"


@pytest.mark.parametrize(
    ("tracks", "reason"),
    [
        ([], "no step"),
        ([track(1, steps=4)] * 4, "only 16 steps"),
        ([track(1, crossings=0)] * 24, "crossed a cache block"),
        ([track(1, floor=0.9)] * 24, "too high for anything to fail"),
    ],
)
def test_too_little_evidence_is_inconclusive(tracks, reason):
    verdict = judge(tracks, RULES)
    assert verdict.status == "inconclusive"
    assert reason in verdict.summary


@pytest.mark.parametrize(
    "actual", [{1: math.nan}, {1: math.inf}, {1: -math.inf}, {1: -1, 2: math.nan}]
)
def test_numbers_that_are_not_finite_are_a_regression(actual):
    good = track(1)
    bad = replace(good, steps=[*good.steps[:-1], replace(good.steps[-1], actual=actual)])
    assert "NaN or infinite" in judge([*noisy(1), bad], RULES).summary


def test_an_exact_tie_may_go_either_way():
    tied = {1: math.log(0.45), 2: math.log(0.45)}
    good = track(1)
    last = replace(good.steps[-1], token=2, expected=tied, actual=tied)
    assert (
        judge([*noisy(1), replace(good, steps=[*good.steps[:-1], last])], RULES).status == "passed"
    )
