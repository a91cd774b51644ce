"""Margins that follow the engine's own noise, on made-up measurements."""

import random
from dataclasses import replace

import pytest

from pytest_trtllm.core.precision import Precision
from pytest_trtllm.gates.rules import decide
from pytest_trtllm.tasks.drift import judging, own_noise
from tests.support.drifts import LOGPROBS, comparison, noisy, request, rules_of

BFLOAT16 = {"precision": Precision("bfloat16"), "crossings_needed": 0}
ROUNDED_AFRESH = {token: logprob - 0.01 for token, logprob in LOGPROBS.items()}


def verdict_on(stage):
    return decide("drift", judging.judge_stage(stage).findings)


def batched(together, alone, **fields):
    """Return the verdict on a stage's requests, given those of its control."""
    fields = BFLOAT16 | {"envelope": True} | fields
    stage, control = comparison(together, **fields), comparison(alone, **fields)
    return verdict_on(own_noise.against_stage(stage, "alone", control))


def decoded(levels, seed=0, floor=0.02):
    """Return the verdict on six decodes whose eighths drift by these levels, in floors.

    A level of zero stands for steps that have the prefill's very logprobs.
    """
    draw, requests = random.Random(seed), []
    for _ in range(6):
        plain, of_request = request(0, steps=128, floor=floor), draw.lognormvariate(0, 0.15)
        steps = []
        for step in plain.steps:
            drift = levels[step.position // 16] * of_request * draw.expovariate(1 / floor)
            actual = ROUNDED_AFRESH if drift else LOGPROBS
            steps.append(replace(step, phase="decode", drift=drift, actual=actual))
        requests.append(replace(plain, steps=steps))
    stage = comparison(requests, against_own_prefill=True, **BFLOAT16)
    return verdict_on(own_noise.against_early_steps(stage, 128))


@pytest.mark.parametrize("level", [0.1, 0.3, 0.5, 0.8])
def test_the_limit_is_at_most_twice_the_drift_or_half_a_floor(level):
    verdict = batched(noisy(level, count=17), noisy(level, seed=1, count=17))
    assert verdict.status == "passed"
    assert verdict.limit <= max(2 * verdict.measured, 0.5)


@pytest.mark.parametrize("level", [0.3, 0.6, 1.0])
def test_a_batch_that_rounds_afresh_and_a_little_more_passes(level):
    for seed in range(20):
        alone = noisy(level, seed=100 + seed, count=8)
        assert batched(noisy(1.15 * level, seed, count=8), alone).status == "passed"


@pytest.mark.parametrize(
    ("fields", "status"),
    [({}, "regression"), ({"is_control": False}, "passed"), ({"envelope": False}, "passed")],
)
def test_a_control_has_the_margin_of_the_drift_suite(fields, status):
    fields = BFLOAT16 | {"envelope": True, "is_control": True} | fields
    assert verdict_on(comparison(noisy(1.42, spread=0.05), **fields)).status == status


def test_a_batch_under_the_floor_fails_if_the_engine_is_far_quieter_alone():
    verdict = batched(noisy(0.9), noisy(0.3, seed=1))
    assert rules_of(verdict) == ["over-margin", "many-over"]
    assert "in the stage alone" in str(verdict)


def test_one_request_at_three_floors_is_an_outlier_only_in_a_quiet_engine():
    for level, rules in ((0.3, ["outlier"]), (0.9, [])):
        together = [*noisy(level), request(3.2)]
        assert rules_of(batched(together, noisy(level, seed=1))) == rules


def test_a_noisy_control_does_not_raise_the_margin():
    assert batched(noisy(2), noisy(2, seed=1)).status == "regression"


@pytest.mark.parametrize("fields", [{"has_baseline": True}, {"evidence_level": "tokens"}])
def test_a_baseline_or_tokens_alone_keep_the_usual_margin(fields):
    assert batched(noisy(0.9), noisy(0.3), **fields).data["margin"] == 1.5


def test_near_certain_steps_do_not_lie_above_a_low_margin():
    certain = [request(0.3, floor=1e-6)] * 17
    assert batched(certain, noisy(0.3)).status == "passed"
    assert decoded([0] * 2 + [0.5] * 6, floor=1e-6).status == "passed"


@pytest.mark.parametrize(
    "levels", [[0] * 8, [0.55] * 8, [0] * 2 + [0.7] * 6, [0] * 7 + [0.7], [1] * 8], ids=str
)
def test_a_decode_passes_whenever_it_begins_to_round_afresh(levels):
    assert {decoded(levels, seed).status for seed in range(10)} == {"passed"}


@pytest.mark.parametrize("early", [0, 0.5])
def test_late_steps_fail_where_the_whole_decode_is_under_one_floor(early):
    verdict = decoded([early] * 4 + [1.2] * 4)
    assert (rules_of(verdict), verdict.measured < 1) == (["over-margin"], True)
