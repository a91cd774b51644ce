"""Limits that rest on the spread of all of a workload's stages, on made-up measurements."""

import pytest

from pytest_trtllm.core.precision import Precision
from pytest_trtllm.core.statistics.record import DamagedStatistics
from pytest_trtllm.gates.rules import decide
from pytest_trtllm.tasks.drift import judging
from pytest_trtllm.tasks.drift.plan import Stage
from pytest_trtllm.tasks.drift.pooled_spread import with_pooled_spread
from tests.support.drifts import comparison, noisy, request

FIELDS = {"precision": Precision("bfloat16"), "envelope": True, "is_control": True}


def eight(ratio, seed, spread=0.15):
    return noisy(ratio, seed, count=8, spread=spread)


def pooled(requests, *others, starts=(0, 8, 16), **fields):
    """Return the first stage's comparison. `starts` has the index of each stage's first request."""
    stages = [Stage(str(at), [range(start, start + 8)]) for at, start in enumerate(starts)]
    tries = {
        stage.name: comparison(sent, **FIELDS | fields)
        for stage, sent in zip(stages, (requests, *others), strict=True)
    }
    return with_pooled_spread(tries["0"], stages[0], stages, tries)


def verdict_on(stage):
    return decide("drift", judging.judge_stage(stage).findings)


def test_a_fault_that_eight_requests_cannot_prove_is_caught_beside_the_other_stages():
    faulty = [request(ratio) for ratio in (1.2, 1.2, 1.6, 1.7, 1.8, 1.9, 2.0, 2.2)]
    assert verdict_on(comparison(faulty, **FIELDS)).status == "passed"
    verdict = verdict_on(pooled(faulty, eight(0.9, 3, 0.1), eight(0.9, 4, 0.1)))
    assert verdict.status == "regression"
    assert decide("drift", judging.judge_again(verdict.data, {})).limit == verdict.limit


def test_an_engine_at_the_very_margin_fails_no_more_often_than_allowed():
    stages = (
        pooled(*(eight(1.25, 3 * seed + at) for at in range(3)), alpha=0.2) for seed in range(100)
    )
    assert 0 < sum("decode" in stage.ratios.phases_over_margin() for stage in stages) <= 13


def test_requests_that_are_sent_again_count_once():
    stages = [eight(0.9, seed) for seed in range(3)]
    assert pooled(*stages).spread.freedom == 21
    assert pooled(*stages, starts=(0, 0, 4)).spread.freedom == 10
    assert pooled(*stages, starts=(0, 0, 0)).spread is None


def test_another_stages_fault_does_not_hide_this_ones():
    scattered = eight(5, 1, spread=2)
    assert verdict_on(pooled(eight(1.6, 0, 0.05), scattered, scattered)).status == "regression"


@pytest.mark.parametrize(
    "fields",
    [{"is_moe": True}, {"envelope": False}, {"evidence_level": "tokens"}, {"is_control": False}],
    ids=str,
)
def test_nothing_is_pooled_where_stages_may_scatter_differently(fields):
    assert pooled(*(eight(0.9, seed) for seed in range(3)), **fields).spread is None


def test_a_damaged_spread_is_refused():
    data = verdict_on(pooled(*(eight(0.9, seed) for seed in range(3)))).data
    with pytest.raises(DamagedStatistics, match="spread is"):
        judging.judge_again({**data, "ratios": {**data["ratios"], "spread": [0.1, 0]}}, {})
