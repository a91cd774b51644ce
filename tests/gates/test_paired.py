import itertools
import math
import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from benchmarks import false_alarms
from pytest_trtllm.gates import paired
from pytest_trtllm.gates.intervals import (
    centre_lower_bound,
    confidence_half_width,
    net_loss_lower_bound,
)
from pytest_trtllm.gates.paired import Metric
from pytest_trtllm.gates.rules import decide

SCORE = Metric("score")
ALPHA = 2e-4
POPULATIONS = [population for population in false_alarms.populations() if population.covered]


def judge(*look, **lengths):
    return decide("paired", paired.judge(paired.Look(*look, **lengths)))


def flipped(lost, gained, right, wrong):
    before = [100] * (lost + right) + [0] * (gained + wrong)
    return before, [0] * lost + [100] * (right + gained) + [0] * wrong


@pytest.mark.parametrize("population", POPULATIONS, ids=lambda population: population.name)
def test_false_alarms_stay_within_their_share_through_every_look(population):
    count = false_alarms.alarms(population, 128, 0.02, 2000, screen=0.5)
    assert count <= 2000 * false_alarms.stated(population, 0.02)


@pytest.mark.parametrize("index", [2, 4, 9])
def test_the_simulation_sees_real_changes_and_its_screen_hides_none(index):
    healthy = POPULATIONS[index]
    worse = replace(healthy, after=np.where(np.arange(len(healthy.after)) % 4, healthy.after, 0))
    if healthy.lengths:
        worse = replace(healthy, after=1.2 * healthy.after)
    vars(worse)["budget"] = healthy.budget
    counts = {false_alarms.alarms(worse, 128, ALPHA, 150, screen) for screen in (1.5, 99)}
    assert len(counts) == 1
    assert 0 < counts.pop() < 150


@given(st.lists(st.floats(0.01, 100), min_size=8, max_size=8), st.sampled_from([0.004, 0.05]))
def test_the_bound_keeps_its_rate_over_every_pattern_of_signs(sizes, alpha):
    patterns = itertools.product(*((size, -size) for size in sizes))
    assert sum(centre_lower_bound(values, alpha) > 0 for values in patterns) <= alpha * 2**8


def test_students_t_would_not_keep_its_rate_on_a_few_equal_differences():
    values = [2.0] * 11 + [0.0] * 13
    assert np.mean(values) - confidence_half_width(values, ALPHA) > 0
    assert 2 * ALPHA < 0.5**11
    assert centre_lower_bound(values, ALPHA) <= 0


@given(st.integers(0, 60), st.integers(0, 60))
def test_with_no_budget_right_or_wrong_is_mcnemars_exact_test(lost, gained):
    chance = stats.binom.sf(lost - 1, lost + gained, 0.5)
    assert (net_loss_lower_bound(lost, gained, 200, ALPHA) > 0) == (chance < ALPHA / 2)


def test_a_loss_within_chance_of_the_budget_passes():
    assert judge(*flipped(230, 0, 2000, 1866), SCORE, 5, ALPHA).status == "passed"
    assert judge(*flipped(300, 0, 2000, 1796), SCORE, 5, ALPHA).status == "regression"


@pytest.mark.parametrize(
    ("lost", "gained", "status"),
    [(0, 0, "passed"), (12, 8, "passed"), (22, 6, "inconclusive"), (30, 6, "inconclusive"),
     (90, 6, "regression")],
)  # fmt: skip
def test_a_users_budget_is_the_limit_and_the_samples_asked_for_decide(lost, gained, status):
    def verdict(copies):
        counts = (lost, gained, 300 - lost, 100 - gained)
        scores = flipped(*(copies * count for count in counts))
        return judge(*scores, SCORE, 5, ALPHA, is_users_budget=True)

    first = verdict(1)
    assert (first.status, first.limit) == (status, 5)
    if status == "inconclusive":
        needed = int(re.search(r"about ([\d,]+) samples", first.summary)[1].replace(",", ""))
        decided = "passed" if first.measured < 5 else "regression"
        assert verdict(math.ceil(2 * needed / 400)).status == decided
        assert verdict(max(1, needed // 800)).status == "inconclusive"


def test_a_drop_equal_to_the_budget_but_for_its_last_bit_passes():
    assert 30.1 - 30.0 > 0.1
    assert judge([30.1] * 60, [30.0] * 60, SCORE, 0.1, ALPHA).status == "passed"


def test_a_regression_names_its_worst_samples():
    before, after = [50.0] * 30, [40.0] * 29 + [1.0]
    verdict = judge(before, after, SCORE, 0, ALPHA, [f"q{i}" for i in range(30)])
    assert verdict.status == "regression"
    assert "of the worst samples: id q29 has 1.0% (before 50.0%), id " in verdict.details[0]
    assert verdict.measured > verdict.limit


def test_a_pass_says_the_drop_that_would_have_failed():
    verdict = judge(*flipped(0, 0, 100, 0), SCORE, 0, ALPHA)
    assert (verdict.status, verdict.limit) == ("passed", 14)
    assert judge(*flipped(14, 0, 86, 0), SCORE, 0, ALPHA).status == "regression"
    assert judge(*flipped(13, 0, 87, 0), SCORE, 0, ALPHA).status == "passed"


@pytest.mark.parametrize(
    ("scores", "metric", "budget"),
    [
        ([], SCORE, 0),
        ([30.0] * 12, SCORE, 0),
        ([0] * 500, SCORE, 0),
        ([100] * 5 + [0] * 500, SCORE, 0),
        ([30.0] * 500, SCORE, 30),
        ([100, 0, 0, 0] * 250, Metric("one of four", worst=25), 0),
    ],
    ids=["none", "few", "all wrong", "nearly all wrong", "budget of everything", "guessing"],
)
def test_a_check_that_a_dead_engine_would_pass_is_inconclusive(scores, metric, budget):
    assert judge(scores, scores, metric, budget, ALPHA).status == "inconclusive"


@pytest.mark.parametrize(
    ("scores", "metric", "budget", "status"),
    [
        ([30.0] * 24, SCORE, 0, "inconclusive"),
        ([30.0] * 40, SCORE, 0, "passed"),
        ([30.0] * 500, SCORE, 15, "inconclusive"),
        ([100, 100, 0, 0] * 50, Metric("one of four", worst=25), 0, "inconclusive"),
        ([100, 100, 0, 0] * 20, SCORE, 0, "passed"),
        ([-300.0] * 40, Metric("log-likelihood", -900, True), 70, "inconclusive"),
        ([-300.0] * 40, Metric("log-likelihood", -900, True), 60, "passed"),
    ],
)
def test_a_limit_that_allows_a_gross_loss_is_inconclusive(scores, metric, budget, status):
    verdict = judge(scores, scores, metric, budget, ALPHA)
    assert verdict.status == status
    rules = [finding["rule"] for finding in verdict.data["findings"]]
    assert rules == (["loose"] if status == "inconclusive" else [])


def test_a_pass_has_its_scores_by_name_and_unit_before_and_after():
    verdict = judge(*flipped(2, 1, 97, 0), Metric("accuracy"), 0, ALPHA)
    assert verdict.summary == "accuracy 98.0% (before 99.0%) on 100 samples; the limit is 83.0%"
    assert verdict.data["shown"] == ("accuracy 98.0% (before 99.0%)", "83.0%")
    smooth = judge([-300.0] * 40, [-300.5] * 40, Metric("log-likelihood", -900, True), 1, ALPHA)
    assert smooth.summary == "perplexity 20.186 (before 20.086) on 40 samples; the limit is 20.287"


@pytest.mark.parametrize("after", [[30.0] * 29, [30.0] * 29 + [math.nan], [math.inf] * 30])
def test_a_missing_or_infinite_score_is_a_regression(after):
    assert judge([30.0] * 30, after, SCORE, 0, ALPHA).status == "regression"


@pytest.mark.parametrize(("length", "fails"), [(89, True), (91, False), (109, False), (111, True)])
def test_lengths_may_move_by_a_tenth(length, fails):
    verdict = judge([50.0] * 40, [50.0] * 40, SCORE, 0, ALPHA, lengths=([100] * 40, [length] * 40))
    assert (verdict.status, verdict.gate) == (("passed", "paired"), ("regression", "length"))[fails]


@given(st.integers(1, 100_000))
def test_the_looks_end_with_every_sample_and_spend_exactly_alpha(samples):
    sizes, alphas = zip(*paired.plan_looks(samples, ALPHA), strict=True)
    assert list(sizes) == sorted(set(sizes))
    assert sizes[-1] == samples
    assert sum(sum(paired.split_alpha(alpha)) for alpha in alphas) == pytest.approx(ALPHA)
