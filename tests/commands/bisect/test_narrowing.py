import math
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from pytest_trtllm.commands.bisect.narrowing import FAILS, NO_VERDICT, PASSES, Cause, FeatureSearch

FEATURES = list("abcdefghijklmnop")


def narrowed(outcome, features=FEATURES):
    tried = []

    def trial(on):
        tried.append(on)
        return outcome(on)

    causes, rest = FeatureSearch(features, trial).run()
    assert len(set(tried)) == len(tried)
    return SimpleNamespace(causes=causes, rest=rest), len(tried)


def failing_under(*causes):
    return lambda on: FAILS if any(on.issuperset(cause) for cause in causes) else PASSES


def test_one_feature_of_sixteen_takes_at_most_seven_loads():
    for name in FEATURES:
        finding, loads = narrowed(failing_under(name))
        assert (finding.causes, finding.rest) == ([Cause([name], [])], PASSES)
        assert loads <= math.log2(len(FEATURES)) + 3


def test_features_that_fail_together_are_one_cause_and_those_that_fail_alone_are_two():
    assert narrowed(failing_under("cn"))[0].causes == [Cause(["c", "n"], [])]
    assert narrowed(failing_under("c", "n"))[0].causes == [Cause(["c"], []), Cause(["n"], [])]


def test_a_failure_with_everything_off_takes_one_load():
    finding, loads = narrowed(lambda on: FAILS)
    assert (finding.causes, finding.rest, loads) == ([Cause([], [])], FAILS, 1)
    assert narrowed(lambda on: FAILS, [])[1] == 0


def test_a_feature_that_cannot_be_tried_off_is_not_blamed():
    finding, _ = narrowed(lambda on: failing_under("k")(on) if "b" in on else NO_VERDICT)
    assert (finding.causes, finding.rest) == ([Cause(["b", "k"], ["b"])], PASSES)


def test_no_verdict_is_never_taken_for_a_pass():
    finding, _ = narrowed(lambda on: FAILS if "k" in on else NO_VERDICT)
    assert (finding.causes, finding.rest) == ([Cause(["k"], ["k"])], NO_VERDICT)


@given(st.lists(st.sampled_from([FAILS, PASSES, NO_VERDICT]), min_size=31, max_size=31))
def test_whatever_the_engine_does_each_claim_was_seen(table):
    def outcome(on):
        return [*table, FAILS][sum(2 ** FEATURES.index(name) for name in on)]

    finding, _ = narrowed(outcome, FEATURES[:5])
    assert finding.causes
    for cause in finding.causes:
        assert outcome(cause.features) == FAILS
        for name in cause.unproven:
            assert outcome(set(cause.features) - {name}) == NO_VERDICT
    off = {name for cause in finding.causes for name in cause.suspects}
    assert finding.rest == outcome(set(FEATURES[:5]) - off)
