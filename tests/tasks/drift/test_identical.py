"""Against a baseline, a verdict says when the logprobs are identical."""

from dataclasses import replace

import pytest

from pytest_trtllm.tasks.drift import identical

from ..workloads.cache_rigs import short

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def baseline():
    return short().accept(short().engine())[0]


def test_the_same_engine_is_identical(baseline):
    verdict = short().judge(short().engine(), baseline)
    assert (verdict.status, verdict.data["shown"][0]) == ("passed", "identical to baseline")
    assert verdict.data["identical_steps"] == verdict.data["shared_steps"] == verdict.data["steps"]


def test_other_rounding_is_not_identical_even_in_float32(baseline):
    run = short().examine(short().engine(options={"attention": "eager"}), baseline)
    verdict = run.verdict()
    assert (verdict.status, verdict.data["shown"][0]) != ("passed", "identical to baseline")
    assert verdict.data["identical_steps"] < verdict.data["shared_steps"] / 2

    facts = {name: fact for name, fact in baseline.facts.items() if name != identical.FACT}
    earlier = replace(run.inputs, baseline=replace(run.inputs.baseline, facts=facts))
    verdict = replace(run, inputs=earlier).verdict()
    assert (verdict.status, "identical_steps" in verdict.data) == ("passed", False)
