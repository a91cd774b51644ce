"""A verdict's row shows the rule that decided it, and not another rule's figures."""

import re

import pytest

from pytest_trtllm.core.verdict import NEEDS_BASELINE, PASSED, REGRESSION, Finding
from pytest_trtllm.gates import checklist
from pytest_trtllm.gates.rules import decide
from tests.report.samples import texts
from tests.support.drifts import judge, noisy, request

STATISTICS = Finding("", measured=1.07, limit=1.47, shown=("drift 1.07x floor", "1.47x"))


@pytest.mark.parametrize(
    ("decisive", "cells"),
    [
        (Finding("", kind=PASSED, rule="within"), STATISTICS.shown),
        (Finding("", kind=REGRESSION, rule="cut-short"), ("-", "-")),
        (Finding("", kind=NEEDS_BASELINE, rule="high-floor"), ("-", "-")),
        (Finding("", kind=REGRESSION, rule="wrong-token", shown=("0.9", "0.1")), ("0.9", "0.1")),
    ],
)
def test_the_row_is_the_deciding_rules_and_the_numbers_stay_the_gates(decisive, cells):
    verdict = decide("drift", [decisive, STATISTICS])
    assert tuple(verdict.data["shown"]) == cells
    assert verdict.data.get("rule") == (None if decisive.kind == PASSED else decisive.rule)
    assert (verdict.measured, verdict.limit) == (1.07, 1.47)


@pytest.mark.parametrize(
    ("rule", "requests", "fields"),
    [
        ("over-margin", noisy(3), {}),
        ("outlier", [*noisy(1), request(9)], {}),
        ("some-outliers", [*noisy(1), request(9)], {"is_moe": True}),
        ("gross-request", [*[request(1, floor=0.05)] * 23, request(3.2, floor=0.05)], {}),
        ("unresolved", [request(2), request(3.9)], {}),
        ("high-floor", [request(0.5, floor=0.2)] * 24, {}),
        ("blind", [request(0.5, floor=0.4)] * 24, {}),
        ("unlike-baseline", [request(0.5, floor=0.2)] * 24, {"has_baseline": True}),
        ("unlike-prefill", [request(0.9, floor=0.2)] * 24, {"against_own_prefill": True}),
    ],
)
def test_a_drift_row_that_does_not_pass_is_over_its_limit(rule, requests, fields):
    verdict = judge(requests, **fields)
    measured, limit = (float(re.search(r"\d[\d.]*", cell)[0]) for cell in verdict.data["shown"])
    assert (verdict.data["rule"], measured > limit) == (rule, True), verdict.data["shown"]


def test_a_checklists_row_counts_the_parts_that_its_rule_objects_to():
    parts = {"a": checklist.SubCheck(checklist.HELD, ""), "b": checklist.SubCheck("broken", "")}
    verdict = decide("checklist", checklist.judge(parts))
    assert tuple(verdict.data["shown"]) == ("1 of 2 parts broken", "0")
    parts["b"] = checklist.SubCheck(checklist.UNCHECKED, "", required=False)
    assert decide("checklist", checklist.judge(parts)).data["shown"][0] == "1 passed, 1 not checked"


def test_a_similarity_just_under_the_threshold_does_not_read_as_equal_to_it():
    verdict = texts("a" * 51, "a" * 51 + "b" * 26)
    assert (verdict.status, *verdict.data["shown"]) == (REGRESSION, "similarity 0.79", "0.80")
