"""What goes wrong on the retry of an outlier counts, as it is the retry that gets accepted."""

import math
from dataclasses import replace

import pytest

from pytest_trtllm.gates import baseline_rules
from tests.support.drifts import findings, noisy, request

OUTLIER = request(8)
NAN = replace(OUTLIER, steps=[replace(step, actual={1: math.nan}) for step in OUTLIER.steps])
CUT_SHORT = replace(OUTLIER, broken="the output ends early")


@pytest.mark.parametrize(("retried", "rule"), [(NAN, "not-finite"), (CUT_SHORT, "cut-short")])
def test_no_reason_accepts_a_retry_with_a_hard_failure(retried, rule):
    both = findings([*noisy(1), OUTLIER], [*noisy(1), retried])
    assert rule in [finding.rule for finding in both]
    assert [refusal.rule for refusal in baseline_rules.refusals(both, "a reason")] == ["incurable"]


def test_a_reason_accepts_an_outlier_that_merely_stays():
    requests = [*noisy(1), OUTLIER]
    assert not baseline_rules.refusals(findings(requests, requests), "a reason")
