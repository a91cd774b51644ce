"""The drift rules on made-up numbers. test_prompts.py has them on real models."""

import math
from dataclasses import replace

import pytest

from pytest_trtllm.core.precision import Precision
from pytest_trtllm.tasks.drift import judging
from pytest_trtllm.tasks.drift.direction import Direction, Residuals
from tests.support.drifts import comparison, judge, noisy, request, rules_of


def test_a_pass_states_a_ratio_that_would_really_have_failed():
    verdict = judge(noisy(1))
    assert verdict.status == "passed"
    assert f"the limit is {verdict.limit:.2f}x" in verdict.summary
    scale = verdict.limit / verdict.measured
    assert judge(noisy(scale * 1.02)).status == "regression"
    assert judge(noisy(scale * 0.98)).status == "passed"


def test_false_alarms_at_the_margin_itself_stay_under_alpha():
    runs = [judge(noisy(1.25, seed, count=8), alpha=0.05).status for seed in range(400)]
    assert 0 < runs.count("regression") <= 0.05 * len(runs)


def test_bfloat16_has_a_wider_margin_where_only_the_size_is_judged():
    requests = noisy(1.45, spread=0.05)
    assert judge(requests).status == "regression"
    assert judge(requests, precision=Precision("bfloat16")).status == "passed"


@pytest.mark.parametrize(
    ("ratio", "rules"), [(1.45, ["over-margin", "many-over"]), (1.2, [])], ids=["over", "under"]
)
def test_bfloat16_has_the_usual_margin_where_the_direction_is_tested_too(ratio, rules):
    no_probe_fits = Direction(Residuals([], [], [], "top-k"), {}, {}, [])
    requests = noisy(ratio, spread=0.05)
    verdict = judge(requests, precision=Precision("bfloat16"), direction=no_probe_fits)
    assert (verdict.data["margin"], rules_of(verdict)) == (1.25, rules)


@pytest.mark.parametrize(
    ("far", "status"), [(0, "passed"), (1, "inconclusive"), (5, "inconclusive"), (6, "regression")]
)
def test_in_a_mixture_of_experts_a_quarter_of_the_requests_must_be_outliers(far, status):
    requests = [*noisy(0.5, count=24 - far), *[request(8)] * far]
    assert judge(requests).status == ("regression" if far else "passed")
    assert judge(requests, is_moe=True).status == status


@pytest.mark.parametrize(("largest", "status"), [(0.1, "passed"), (0.001, "regression")])
def test_another_expert_may_change_a_token_where_healthy_steps_go_that_far(largest, status):
    first, second, *rest = (request(1, floor=0.001) for _ in range(24))
    first = replace(first, steps=[*first.steps[:-1], replace(first.steps[-1], noise=largest)])
    turned = replace(second.steps[-1], token=2, actual={2: -0.1})
    requests = [first, replace(second, steps=[*second.steps[:-1], turned]), *rest]
    assert judge(requests).status == "regression"
    assert judge(requests, is_moe=True).status == status


def test_a_lone_outlier_fails_only_if_it_stays():
    requests = [*noisy(1), request(8, name="request 24")]
    stays = judge(requests, requests)
    assert (stays.status, rules_of(stays)) == ("regression", ["outlier"])
    assert stays.data["worst"]["request"] == 24
    goes = judge(requests, noisy(1, count=25))
    assert (goes.status, rules_of(goes)) == ("passed", [])


def test_a_pass_discloses_the_outlier_that_its_retry_cleared():
    requests = [*noisy(1), request(8)]
    assert judge(requests).summary in judge(requests, noisy(1, count=25)).details[-1]


def test_only_a_lone_outlier_asks_for_a_repeat():
    assert judging.judge_stage(comparison([*noisy(1), request(8)])).needs_retry
    assert not judging.judge_stage(comparison([*noisy(3), request(8)])).needs_retry


@pytest.mark.parametrize(
    "again",
    [
        [request(1, steps=1)] * 25,
        [*noisy(1), request(1, steps=0)],
        [*noisy(1), request(1, steps=20)],
    ],
    ids=["inconclusive", "without that request", "short of the bad step"],
)
def test_a_repeat_that_does_not_show_the_outlier_healthy_clears_nothing(again):
    bad = request(100)
    worst = replace(bad.steps[-1], drift=1.1)
    requests = [*noisy(1), replace(bad, steps=[*bad.steps[:-1], worst])]
    assert judge(requests, again).status == "inconclusive"


@pytest.mark.parametrize(
    ("healthy", "bad", "status"),
    [(1, 3, "regression"), (9, 3, "inconclusive"), (3, 0, "inconclusive"), (4, 0, "passed")],
)
def test_a_mixture_of_experts_with_too_few_outliers_to_fail_does_not_pass(healthy, bad, status):
    requests = [*noisy(1, count=healthy), *[request(90)] * bad]
    assert judge(requests, is_moe=True).status == status


def test_a_baseline_lets_a_high_floor_pass():
    assert judge([request(1, floor=0.17)] * 24, has_baseline=True).status == "passed"


def test_no_crossing_is_claimed_of_a_cache_block_of_unknown_size():
    verdict = judge(noisy(1), block_size_known=False)
    assert (verdict.status, rules_of(verdict)) == ("inconclusive", ["few-crossings"])
    assert "tokens_per_block" in verdict.summary


def test_a_bad_run_is_not_hidden_by_the_healthy_runs_after_it():
    healed = replace(request(1), steps=[*request(12, steps=2).steps, *request(1, steps=34).steps])
    assert rules_of(judge([*noisy(1), healed])) == ["outlier"]


def test_one_unlucky_step_of_a_short_request_is_no_outlier():
    assert judge([*noisy(1), request(8, steps=1)]).status == "passed"


def test_float32_noise_does_not_fail():
    requests = [request(20, floor=1e-6) for _ in range(24)]
    assert judge(requests, precision=Precision("float32")).status == "passed"


@pytest.mark.parametrize(
    ("requests", "rule"),
    [
        ([], "no-steps"),
        ([request(1, steps=4)] * 4, "few-steps"),
        ([request(1, crossings=0)] * 24, "few-crossings"),
        ([request(1, floor=0.9)] * 24, "unfailable"),
        ([request(1, floor=0.6)] * 24, "blind"),
        ([request(1, floor=0.17)] * 24, "high-floor"),
    ],
)
def test_too_little_evidence_is_inconclusive(requests, rule):
    verdict = judge(requests)
    assert verdict.status == "inconclusive"
    assert rules_of(verdict)[0] == rule


def test_few_steps_are_counted_in_the_message():
    assert " 16 tokens" in judge([request(1, steps=4)] * 4).summary


@pytest.mark.parametrize(
    "actual", [{1: math.nan}, {1: math.inf}, {1: -math.inf}, {1: -1, 2: math.nan}]
)
def test_numbers_that_are_not_finite_are_a_regression(actual):
    good = request(1)
    bad = replace(good, steps=[*good.steps[:-1], replace(good.steps[-1], actual=actual)])
    assert rules_of(judge([*noisy(1), bad])) == ["not-finite"]


def test_an_exact_tie_may_go_either_way():
    tied = {1: math.log(0.45), 2: math.log(0.45)}
    good = request(1)
    last = replace(good.steps[-1], token=2, expected=tied, actual=tied)
    assert judge([*noisy(1), replace(good, steps=[*good.steps[:-1], last])]).status == "passed"
