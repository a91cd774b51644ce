"""The sampler workload on healthy engines, and on each fault that it is there to catch."""

from dataclasses import replace

import pytest

from pytest_trtllm.backends.transformers import faults
from pytest_trtllm.backends.transformers.quantize import quantize
from pytest_trtllm.core.precision import DTYPES, Precision
from pytest_trtllm.tasks.sampler.task import Sampling
from tests.standin.fixtures import load, release  # noqa: F401
from tests.support.bench import Bench

from .planting import damaged, parts, short_verdict

PENALTIES = {"repetition_penalty", "presence_penalty", "frequency_penalty"}


@pytest.fixture(scope="module")
def bench(pythia):
    return Bench(pythia, Sampling(), name="pythia-14m")


def verdict_on(bench, llm, *features):
    """With only these settings under test, which is quicker."""
    llm.info = replace(llm.info, features=["token_ids", "logprobs", "prefix", *features])
    return bench.judge(llm)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_healthy_engine_passes(bench, dtype):
    verdict = bench.verdict(dtype=dtype)
    # In bfloat16, rounding moves this model as far as some settings do.
    blind = dtype == "bfloat16"
    assert verdict.status == ("inconclusive" if blind else "passed"), verdict
    assert bool(parts(verdict, "not checked")) == blind, verdict


@pytest.mark.parametrize(
    ("fault", "features", "broken"),
    [
        ("ignored-temperature", ["temperature"], {"low temperature", "high temperature"}),
        ("hidden-top-k", ["temperature"], {"frequencies", "high temperature"}),
        ("ignored-top-k", ["top_k"], {"top_k"}),
        ("ignored-top-p", ["top_p"], {"top_p"}),
        ("leaking-settings", ["top_k", *PENALTIES], {"mixed batch"}),
        ("ignored-seed", ["top_k", "temperature"], {"seed"}),
    ],
)
def test_a_fault_breaks_its_own_parts_in_float16(bench, fault, features, broken):
    verdict = verdict_on(bench, bench.engine(fault, dtype="float16"), "seed", *features)
    assert verdict.status == "regression", verdict
    assert parts(verdict, "broken") <= broken, verdict


@pytest.mark.parametrize("penalty", sorted(PENALTIES))
def test_an_ignored_penalty_is_named(bench, penalty):
    llm = bench.engine(f"ignored-{penalty.replace('_', '-')}", dtype="float16")
    assert parts(verdict_on(bench, llm, *PENALTIES), "broken") == {penalty}


def test_penalties_must_count_the_generated_tokens(bench):
    llm = bench.engine("penalty-misses-output")
    assert parts(verdict_on(bench, llm, *PENALTIES), "broken") == PENALTIES


def test_short_misses_them_all(pythia):
    assert short_verdict(pythia, "sampler", "beams").status == "passed"


def test_quantised_weights_are_given_the_slack_of_their_own_logprobs(bench):
    llm = damaged(bench, ["ignored-top-k"])
    quantize(llm.engine.model, "int8")
    llm.info = replace(llm.info, precision=Precision("float32", "int8"))
    verdict = verdict_on(bench, llm, "seed", "top_k", "presence_penalty")
    assert parts(verdict, "broken") == {"top_k"}, verdict
    assert "presence_penalty" in parts(verdict, "held")
    llm.info = replace(llm.info, max_logprobs=0)
    assert verdict_on(bench, llm, "top_k").status == "inconclusive"


def test_an_engine_with_one_fixed_seed_is_not_blamed_for_its_frequencies(bench):
    llm = bench.engine()
    faults.mix_in(faults.decoding._overriding(seed=3), llm.engine)
    verdict = verdict_on(bench, llm, "top_k", "top_p")
    assert verdict.status == "inconclusive", verdict
    assert "the same random numbers" in str(verdict)


def test_a_sampler_that_honours_no_setting_is_inconclusive(bench, load):  # noqa: F811
    verdict = bench.judge(load("1.0"))
    assert verdict.status == "inconclusive"
    assert "enable_trtllm_sampler" in str(verdict)
