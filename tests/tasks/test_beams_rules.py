import numpy as np
import pytest

from pytest_trtllm.gates.rules import decide
from pytest_trtllm.tasks.beams import rules as beam_rules
from pytest_trtllm.tasks.beams.rules import Search


def judge(found, dtype, alpha, is_moe=False):
    return decide("beams", beam_rules.judge(found, dtype, alpha, is_moe))


def searches(error=0.1, missed=0.25, missed_floor=0.25, count=12):
    return [Search(f"request {n}", error, 0.1, missed, missed_floor) for n in range(count)]


def rules(verdict):
    return [finding["rule"] for finding in verdict.data["findings"]]


def test_searches_at_their_floor_pass_within_the_margin():
    verdict = judge(searches(), "float16", 0.001)
    assert (verdict.status, verdict.limit) == ("passed", pytest.approx(1.25)), verdict


def test_twice_the_floor_is_over_the_margin():
    verdict = judge(searches(error=0.2), "float16", 0.001)
    assert (verdict.status, rules(verdict)) == ("regression", ["over-margin"]), verdict
    assert verdict.measured == pytest.approx(1.99, abs=0.005)


def test_an_outlier_is_named():
    verdict = judge([*searches(), Search("odd", 2.0, 0.1, 0.25, 0.25)], "float16", 0.001)
    assert (verdict.status, rules(verdict)) == ("regression", ["outlier"]), verdict
    assert "at odd" in str(verdict)


@pytest.mark.parametrize(
    ("found", "status", "rule_names", "scored", "missed"),
    [
        (searches(missed=0.5), "regression", ["missed"], 12, 0.5),
        (searches(error=None), "passed", [], 0, 0.25),
        (searches(error=None, missed=1.0), "regression", ["missed"], 0, 1.0),
        (
            searches(error=None, missed=0.9, missed_floor=0.9),
            "inconclusive",
            ["unfailable", "high-floor"],
            0,
            0.9,
        ),
        (searches(count=1), "inconclusive", ["unfailable"], 1, 0.25),
    ],
)
def test_missed_beams_and_unknown_totals(found, status, rule_names, scored, missed):
    verdict = judge(found, "float16", 0.001)
    assert (verdict.status, rules(verdict)) == (status, rule_names), verdict
    assert (verdict.data["scored"], verdict.data["missed"]) == (scored, pytest.approx(missed))


def test_few_known_totals_are_disclosed_with_the_next_step():
    assert "only 0 of 12" in str(judge(searches(error=None), "float16", 0.001))
    assert "more samples" in judge(searches(count=1), "float16", 0.001).summary


def test_in_a_mixture_of_experts_one_request_far_out_neither_fails_nor_passes():
    odd = Search("odd", 2.0, 0.1, 0.25, 0.25)
    verdict = judge([*searches(), odd], "float16", 0.001, is_moe=True)
    assert (verdict.status, rules(verdict)) == ("inconclusive", ["some-outliers"])
    assert "--trtllm-accept" in verdict.summary
    assert judge(searches(error=0.2), "float16", 0.001, is_moe=True).status == "regression"


@pytest.mark.parametrize(
    ("healthy", "odd", "status"),
    [(9, 3, "inconclusive"), (8, 4, "regression"), (3, 0, "inconclusive"), (4, 0, "passed")],
)
def test_in_a_mixture_of_experts_outliers_are_counted(healthy, odd, status):
    found = searches(count=healthy) + searches(error=2.0, count=odd)
    assert judge(found, "float16", 0.001, is_moe=True).status == status


@pytest.mark.parametrize(("astray", "status"), [(1, "passed"), (2, "regression")])
def test_in_float32_two_searches_that_go_astray_are_enough(astray, status):
    found = searches(missed=0, missed_floor=0) + searches(None, 1, 0, count=astray)
    assert judge(found, "float32", 0.001).status == status


def test_a_high_floor_passes_only_a_run_that_reproduces_its_baseline():
    def status(error, yardstick, **accepted):
        run = [Search("", error, 1.0, 0.5, 0.5, **accepted)] * 12
        return decide("beams", beam_rules.judge(run, "bfloat16", 0.001, False, yardstick)).status

    accepted = {"accepted_error": 0.9, "accepted_missed": 0.5}
    assert status(0.9, "floor") == "inconclusive"
    assert status(0.9, "baseline", **accepted) == "passed"
    assert status(1.3, "baseline", **accepted) == "inconclusive"


def test_an_engine_as_noisy_as_the_healthy_runs_keeps_the_false_alarm_rate():
    random = np.random.default_rng(0)

    def search():
        spread = random.lognormal(-3, 0.7)
        error, *healthy = abs(random.normal(0, spread, 4))
        return Search("", error, max(healthy), *random.binomial(2, 0.25, 2) / 2)

    verdicts = [judge([search() for _ in range(12)], "float16", 0.01) for _ in range(1000)]
    assert sum(verdict.status == "regression" for verdict in verdicts) <= 10
