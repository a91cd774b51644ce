"""What must hold of every verdict, whatever was measured."""

import json
from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_trtllm.commands import rejudging
from pytest_trtllm.core.precision import DTYPES, Precision
from pytest_trtllm.gates import baseline_rules, checklist, paired
from pytest_trtllm.gates.rules import decide
from pytest_trtllm.report.results import RunResults
from pytest_trtllm.tasks.beams import rules as beams
from pytest_trtllm.tasks.drift import judging
from pytest_trtllm.tasks.similarity import rules as similarity
from tests.report.samples import result_of, run_of
from tests.support import drifts

RATIOS = st.sampled_from([0.3, 0.9, 1.0, 1.0, 1.1, 1.3, 2.0, 3.9, 4.5, 30.0])
FLOORS = st.sampled_from([1e-6, 0.01, 0.01, 0.15, 0.6])
CONDITIONS = st.fixed_dictionaries(
    {
        "precision": st.builds(Precision, st.sampled_from(DTYPES)),
        "is_moe": st.booleans(),
        "envelope": st.booleans(),
        "has_baseline": st.booleans(),
    }
)


@st.composite
def runs(draw):
    """Mostly alike, as a real run's requests are, so that many of them pass."""
    floor, usual = draw(FLOORS), draw(RATIOS)
    one = st.builds(
        drifts.request,
        st.just(usual) | RATIOS,
        st.sampled_from([1, 2, 9, 36]),
        st.just(floor),
        crossings=st.sampled_from([0, 1, 1]),
    )
    return draw(st.lists(one, min_size=1, max_size=12))


@settings(max_examples=300)
@given(runs(), st.none() | runs(), CONDITIONS)
def test_a_pass_of_drift_never_exceeds_its_limit(requests, again, conditions):
    verdict = drifts.judge(requests, again, **conditions)
    assert verdict.status != "passed" or verdict.measured <= verdict.limit * (1 + 1e-9)


ERRORS = st.lists(st.sampled_from([None, 0.05, 0.1, 0.12, 0.5, 3.0]), min_size=1, max_size=9)


@given(ERRORS, st.booleans())
def test_a_pass_of_beams_never_exceeds_its_limit(errors, is_moe):
    searches = [beams.Search("", error, 0.1, 0.25, 0.25) for error in errors]
    verdict = decide("beams", beams.judge(searches, "float16", 0.001, is_moe))
    assert verdict.status != "passed" or (verdict.measured or 0) <= (verdict.limit or 0)


SCORES = st.sampled_from([0.0, 20.0, 100.0, 100.0])


@given(st.lists(st.tuples(SCORES, SCORES), min_size=20), st.sampled_from([0, 25]), st.booleans())
def test_a_pass_of_scores_never_exceeds_its_limit(pairs, worst, smooth):
    look = paired.Look(*zip(*pairs, strict=True), paired.Metric("", worst, smooth), 1.0, 0.01)
    verdict = decide("paired", paired.judge(look))
    assert verdict.status != "passed" or verdict.measured <= verdict.limit


WORDS = st.text("ab ", max_size=6)


@given(st.lists(st.builds(similarity.SimilaritySample, st.just(""), WORDS, WORDS, st.lists(WORDS))))
def test_a_pass_of_texts_is_never_under_its_threshold(samples):
    verdict = decide("similarity", similarity.judge(samples, 0.8))
    assert verdict.status != "passed" or verdict.measured is None or verdict.measured >= 0.8


@settings(max_examples=300)
@given(st.data(), st.integers(1, 12), RATIOS, FLOORS, st.sampled_from([1, 2, 9, 36]), CONDITIONS)
def test_less_evidence_never_turns_inconclusive_drift_into_a_pass(
    data, count, ratio, floor, steps, conditions
):
    crossings = data.draw(st.lists(st.integers(0, 1), min_size=count, max_size=count))
    requests = [drifts.request(ratio, steps, floor, crossings=n) for n in crossings]
    lengths = data.draw(st.lists(st.integers(0, steps), min_size=count, max_size=count))
    less = [replace(r, steps=r.steps[:n]) for r, n in zip(requests, lengths, strict=True)]
    known = data.draw(st.booleans())
    if drifts.judge(requests, **conditions).status == "inconclusive":
        assert drifts.judge(less, block_size_known=known, **conditions).status != "passed"


PART = st.builds(
    checklist.SubCheck, st.sampled_from(["held", "not checked"]), st.just(""), st.booleans()
)


@given(st.dictionaries(st.sampled_from("abcd"), PART), st.sets(st.sampled_from("abcd")))
def test_fewer_checked_parts_never_turn_inconclusive_into_a_pass(parts, lost):
    less = {n: replace(p, status="not checked") if n in lost else p for n, p in parts.items()}
    before, after = (decide("text", checklist.judge(each)).status for each in (parts, less))
    assert (before, after) != ("inconclusive", "passed")


@settings(max_examples=300)
@given(runs(), CONDITIONS, st.sampled_from([None, "int8"]), st.sampled_from([None, "a reason"]))
def test_accepting_cures_only_a_missing_baseline(requests, conditions, quantization, reason):
    """So with the new baseline, the very same run passes."""
    precision = replace(conditions["precision"], quantization=quantization)
    conditions |= {"precision": precision, "has_baseline": False}
    found = drifts.findings(requests, **conditions)
    objections = judging.objections(drifts.comparison(requests, **conditions), 8)
    if baseline_rules.refusals([*found, *objections], reason):
        return
    assert reason or decide("drift", found).status != "regression"
    own = [replace(r, steps=[replace(s, floor=s.drift) for s in r.steps]) for r in requests]
    verdict = drifts.judge(own, **conditions | {"has_baseline": True})
    # A baseline's own drift may be so high that nothing could fail by it.
    assert {one["rule"] for one in verdict.data["findings"]} <= {"unfailable", "blind"}


@settings(max_examples=100)
@given(runs(), st.none() | runs(), st.sampled_from([None, "unmet"]), CONDITIONS)
def test_judging_again_under_the_same_limits_changes_nothing(requests, again, missed, conditions):
    result = result_of(drifts.judge(requests, again, missed, **conditions))
    stored = RunResults.from_stored(json.loads(run_of(result).to_json()))
    [found] = rejudging.judge_again(stored, {"far_out": 4.0}).results
    assert (found.status, "could not be judged" in str(found.details)) == (result.status, False)
