"""A verdict's row shows the rule that decided it, and not another rule's figures."""

import pytest

from pytest_trtllm.core.verdict import INCONCLUSIVE, PASSED, REGRESSION, Finding
from pytest_trtllm.gates.rules import decide

STATISTICS = Finding("", measured=1.07, limit=1.47, shown=("drift 1.07x floor", "1.47x"))


@pytest.mark.parametrize(
    ("decisive", "cells"),
    [
        (Finding("", kind=PASSED, rule="within"), STATISTICS.shown),
        (Finding("", kind=REGRESSION, rule="cut-short"), ("rule cut-short", "-")),
        (Finding("", kind=INCONCLUSIVE, rule="high-floor"), ("rule high-floor", "-")),
        (Finding("", kind=REGRESSION, rule="wrong-token", shown=("0.9", "0.1")), ("0.9", "0.1")),
    ],
)
def test_the_row_is_the_deciding_rules_and_the_numbers_stay_the_gates(decisive, cells):
    verdict = decide("drift", [decisive, STATISTICS])
    assert tuple(verdict.data["shown"]) == cells
    assert (verdict.measured, verdict.limit) == (1.07, 1.47)
