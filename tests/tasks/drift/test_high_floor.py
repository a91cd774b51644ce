"""Gross faults under a noise floor of 0.19, which pythia-14m has in bfloat16."""

import copy
from dataclasses import replace

import pytest

from ..workloads.cache_rigs import short

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def simulated():
    """Return a bench whose floor counts as simulated, as an NVFP4 export's does."""
    bench = copy.copy(short())
    bench.reference = replace(bench.reference, facts={**bench.reference.facts, "simulated": True})
    return bench


@pytest.fixture(scope="module")
def accepted(simulated):
    return simulated.accept(simulated.engine(dtype="bfloat16"))


def test_a_high_simulated_floor_needs_a_baseline_and_then_passes(simulated, accepted):
    baseline, verdict = accepted
    assert [finding["rule"] for finding in verdict.data["findings"]] == ["high-floor"]
    assert simulated.judge(simulated.engine(dtype="bfloat16"), baseline).status == "passed"


@pytest.mark.parametrize("fault", ["lost-head", "decode-position", "bad-row"])
def test_a_gross_fault_does_not_pass_against_that_baseline(simulated, accepted, fault):
    verdict = simulated.judge(simulated.engine(fault, dtype="bfloat16"), accepted[0])
    assert verdict.status != "passed", verdict
