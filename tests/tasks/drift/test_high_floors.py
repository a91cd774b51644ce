"""No kind of noise floor, baseline or wide limit lets a gross drift pass."""

from dataclasses import replace

import pytest

from pytest_trtllm.gates.rules import apply, decide
from pytest_trtllm.tasks.benchmarks import aggregate_rules as aggregate
from pytest_trtllm.tasks.drift.comparison import StoredGaps
from pytest_trtllm.tasks.similarity import near_ties
from pytest_trtllm.tasks.similarity.rules import SimilaritySample
from pytest_trtllm.tasks.speculation import rules as speculation
from tests.support.drifts import judge, noisy, request


def rules(requests, **fields):
    """Return the rules that keep these requests from passing."""
    return [finding["rule"] for finding in judge(requests, **fields).data["findings"]]


def rerounded(floor):
    """Return a request with the same mean drift as its baseline, but at other steps."""
    same = request(1, floor=floor)
    steps = [replace(step, drift=floor * (0.5 + step.position % 2)) for step in same.steps]
    return replace(same, steps=steps)


@pytest.mark.parametrize("evidence_level", ["top-k", "chosen", "tokens"])
def test_a_noisy_baseline_passes_only_a_run_that_reproduces_it(evidence_level):
    fields = {"has_baseline": True, "evidence_level": evidence_level}
    same = [request(1, floor=0.2)] * 24
    assert rules(same, **fields) == []
    assert rules([rerounded(0.2)] * 24, **fields) == ["unlike-baseline"]
    one_worse = [*same, request(1.8, floor=0.2)]
    # With tokens alone, steady neighbours do not make a request stand out.
    stands_out = [] if evidence_level == "tokens" else ["gross-request"]
    assert rules(one_worse, **fields) == [*stands_out, "unlike-baseline"]


def test_a_quiet_baseline_need_not_be_reproduced_even_under_a_high_simulated_floor():
    quiet = rerounded(0.06)
    quiet = replace(quiet, steps=[replace(step, noise=0.2) for step in quiet.steps])
    assert rules([quiet] * 24, has_baseline=True) == []


def test_a_wide_limit_does_not_pass_a_gross_drift():
    assert rules([request(1.5, floor=0.08), request(1.9, floor=0.08)])[-1] == "high-floor"
    assert rules([request(2.4), request(3.6)]) == ["unresolved"]


@pytest.mark.parametrize(("floor", "expected"), [(0.045, ["gross-request"]), (0.005, [])])
def test_a_request_at_three_floors_does_not_pass_if_that_is_a_gross_drift(floor, expected):
    assert rules([*[request(1, floor=floor)] * 23, request(3, floor=floor)]) == expected


def test_one_worse_request_does_not_pass_against_a_baseline_just_under_the_high_floor():
    requests = [*[request(1, floor=0.095)] * 23, request(1.8, floor=0.095)]
    assert rules(requests, has_baseline=True) == ["gross-request"]


@pytest.mark.parametrize(
    ("spread", "count", "is_moe", "expected"),
    [
        (1.1, 12, False, ["gross-request"]),
        (1.3, 12, False, []),
        (1.1, 6, False, []),
        (1.1, 12, True, []),
    ],
    ids=["steady", "uneven", "few", "experts"],
)
def test_a_request_under_three_floors_stands_out_only_from_steady_ones(
    spread, count, is_moe, expected
):
    others = [request(0.9 * spread ** (-1) ** index, floor=0.047) for index in range(count)]
    assert rules([*others, request(2.5, floor=0.047)], is_moe=is_moe) == expected


@pytest.mark.parametrize(("ratio", "expected"), [(0.03, []), (0.4, []), (0.9, ["unlike-prefill"])])
@pytest.mark.parametrize("has_baseline", [False, True])
def test_under_a_high_floor_a_decode_must_be_near_its_prefill(ratio, expected, has_baseline):
    requests = [request(ratio, floor=0.2)] * 6
    assert rules(requests, against_own_prefill=True, has_baseline=has_baseline) == expected


@pytest.mark.parametrize(
    ("gap", "rule"), [("signatures", "no-signatures"), ("baseline_residuals", "no-residuals")]
)
def test_the_direction_is_needed_only_where_a_lost_head_could_hide(gap, rule):
    gaps = StoredGaps(**{gap: True})
    assert rules(noisy(1), gaps=gaps) == [rule]
    assert rules([request(1, floor=0.001)] * 24, gaps=gaps) == []


@pytest.mark.parametrize(
    ("count", "original_drift", "expected"),
    [
        (24, 0.003, ["runs-original"]),
        (2, 0.003, ["near-original"]),
        (24, 0.0095, []),
        (24, 0.03, []),
    ],
)
def test_nearness_to_the_original_counts_beyond_a_margin(count, original_drift, expected):
    requests = [
        replace(one, steps=[replace(step, original_drift=original_drift) for step in one.steps])
        for one in noisy(1, count=count, spread=0.05)
    ]
    assert rules(requests, original_alpha=1e-4) == expected


def test_under_a_high_floor_a_near_tie_excuses_no_text():
    parted = SimilaritySample("s", "abcdefghijkl", "abcdefgh" + "Z" * 20, before_tie="abcdefgh")
    as_accepted = SimilaritySample("s", parted.actual, parted.actual, otherwise=parted)
    assert [finding.rule for finding in near_ties.judge([parted], 0.8, 0.2)] == ["high-floor"]
    assert near_ties.judge([parted], 0.8, 0.05) == near_ties.judge([as_accepted], 0.8, 0.2) == []


def test_speculation_does_not_pass_the_loss_of_most_drafts():
    run = speculation.Acceptance([1.5, 2.2, 1.9], [3.0] * 3, 0.1, 0.025)
    assert run.mean_rate > run.limit > 1
    assert decide("speculation", speculation.judge(run)).status == "inconclusive"


@pytest.mark.parametrize(
    ("value", "status"), [(38, "passed"), (18, "inconclusive"), (5, "regression")]
)
def test_an_aggregate_score_does_not_pass_at_half_its_reference(value, status):
    score = aggregate.AggregateScore("mmlu", value, 40, aggregate.Hypothesis(0.05, 50, 16))
    assert decide("aggregate", apply(aggregate.RULES, score)).status == status
