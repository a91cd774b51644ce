"""The sampler suite on an engine whose penalties leave out the prompt."""

from dataclasses import replace

import pytest

from pytest_trtllm.backends.transformers.sampler import Sampler
from pytest_trtllm.core.errors import Unsupported
from pytest_trtllm.core.sampling import OutputConfig, SamplingConfig
from pytest_trtllm.tasks.sampler.task import Sampling
from tests.support.bench import Bench
from tests.support.openai_fixtures import connect  # noqa: F401
from tests.support.openai_servers import VLLM, SGLang

from .planting import parts

BOTH = {"presence_penalty", "frequency_penalty"}
OUTPUT_ONLY = {f"output_{name}" for name in BOTH}


@pytest.fixture(scope="module")
def bench(pythia):
    return Bench(pythia, Sampling(), name="pythia-14m")


def verdict_with(bench, rewrite, **info):
    """Judge an engine with vLLM's penalties, whose sampler gets `rewrite(presence, frequency)`."""

    class Rewriting(Sampler):
        def __init__(self, config, *arguments):
            asked = config.output_presence_penalty, config.output_frequency_penalty
            plain = replace(config, output_presence_penalty=0, output_frequency_penalty=0)
            super().__init__(replace(plain, **rewrite(*asked)), *arguments)

    llm = bench.engine()
    llm.engine.sampler_class = Rewriting
    features = ["token_ids", "logprobs", "prefix", "ignore_eos", *OUTPUT_ONLY]
    llm.info = replace(llm.info, features=features, **info)
    return bench.judge(llm)


def output_only(presence, frequency):
    return {"output_presence_penalty": presence, "output_frequency_penalty": frequency}


def test_they_hold_on_a_healthy_engine(bench):
    assert parts(verdict_with(bench, output_only), "held") == BOTH | {"mixed batch"}


@pytest.mark.parametrize(
    ("rewrite", "broken"),
    [
        (lambda presence, frequency: output_only(0, frequency), {"presence_penalty"}),
        (lambda presence, frequency: output_only(presence, frequency / 2), {"frequency_penalty"}),
        (lambda presence, frequency: output_only(frequency, presence), BOTH),
        (lambda p, f: {"presence_penalty": p, "frequency_penalty": f}, BOTH),
    ],
    ids=["ignored", "halved", "swapped", "counting the prompt"],
)
def test_a_wrong_penalty_is_broken(bench, rewrite, broken):
    verdict = verdict_with(bench, rewrite)
    assert (verdict.status, parts(verdict, "broken")) == ("regression", broken), verdict


@pytest.mark.parametrize(
    ("settings", "status"),
    [
        ({"output_repetition_penalty": 2.0}, "held"),
        ({"output_repetition_penalty": 1.0}, "not checked"),
        ({"output_repetition_penalty": 0.5}, "broken"),
        ({"output_repetition_penalty": 1.0, "repetition_penalty": 2.0}, "broken"),
    ],
    ids=["healthy", "ignored", "inverted", "counting the prompt"],
)
def test_a_repetition_penalty_holds_only_if_it_lowers_just_the_repeats(bench, settings, status):
    class Rewriting(Sampler):
        def __init__(self, config, *arguments):
            is_penalised = config.output_repetition_penalty != 1
            super().__init__(replace(config, **settings) if is_penalised else config, *arguments)

    llm = bench.engine()
    llm.engine.sampler_class = Rewriting
    features = ["token_ids", "logprobs", "prefix", "ignore_eos", "output_repetition_penalty"]
    llm.info = replace(llm.info, features=features)
    assert "repetition_penalty" in parts(bench.judge(llm), status)


def test_they_are_not_checked_without_top_logprobs(bench):
    assert parts(verdict_with(bench, output_only, max_logprobs=1), "not checked") >= BOTH


def test_servers_get_them_under_openais_names(connect, smollm):  # noqa: F811
    sampling = SamplingConfig(output_presence_penalty=1.5, output_frequency_penalty=0.5)
    vllm, sglang = VLLM(smollm), SGLang(smollm)
    with pytest.raises(Unsupported, match="--disable-overlap-schedule"):
        connect(sglang).generate([[1]], sampling)
    sglang.pages["/server_info"]["disable_overlap_schedule"] = True
    with pytest.raises(Unsupported, match="logprobs come after"):
        connect(sglang).generate([[1]], sampling, OutputConfig(logprobs=1))
    for app in (vllm, sglang):
        llm = connect(app)
        llm.generate([[1]], sampling)
        sent = app.bodies[-1].get("sampling_params", app.bodies[-1])
        assert (sent["presence_penalty"], sent["frequency_penalty"]) == (1.5, 0.5)
        with pytest.raises(Unsupported, match="honour presence_penalty"):
            llm.generate([[1]], SamplingConfig(presence_penalty=1.5))
