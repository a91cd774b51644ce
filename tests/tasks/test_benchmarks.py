"""Each benchmark passes a healthy engine and fails a broken one."""

import copy
import math
from dataclasses import replace

import pytest

from pytest_trtllm.core.errors import ConfigError
from pytest_trtllm.core.spec import LLMSpec
from pytest_trtllm.gates.paired import Metric
from pytest_trtllm.tasks import suites
from tests.support.bench import Bench

from . import pupil as lessons


def task_of(suite, base=None, **settings):
    (task,) = suites.tasks(suite, settings, base)
    return task


class IgnoredGuide:
    """A real engine that takes schemas and does nothing with them."""

    def __init__(self, engine):
        self.engine, self.deployment, self.schemas = engine, engine.deployment, []
        self.info = replace(engine.info, features=[*engine.info.features, "json_schema"])

    def generate(self, requests):
        self.schemas += [request.sampling.json_schema for request in requests]
        return self.engine.generate(
            [replace(r, sampling=replace(r.sampling, json_schema=None)) for r in requests]
        )


@pytest.mark.parametrize("suite", lessons.SETTINGS)
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_model_that_lost_its_attention_fails_and_a_healthy_one_passes(exam, suite, dtype):
    assert exam(suite).verdict(dtype=dtype).status == "passed"
    verdict = exam(suite).verdict("lost-head", dtype=dtype)
    assert (verdict.status, verdict.gate) == ("regression", "paired")


def test_a_model_that_guesses_cannot_pass_mmlu(pupil, tmp_path):
    rows = (f"What is left of {n % 32} over fours?,0,1,2,3,{'ABCD'[n // 32]}\n" for n in range(128))
    (tmp_path / "mmlu" / "test").mkdir(parents=True)
    (tmp_path / "mmlu" / "test" / "counting_test.csv").write_text("".join(rows))
    verdict = Bench(pupil, task_of("mmlu", shots=0), datasets=tmp_path).verdict()
    assert verdict.status == "inconclusive"
    assert [finding["rule"] for finding in verdict.data["findings"]] == ["unfailable"]
    assert (verdict.data["score"], verdict.data["means"]["accuracy"]) == (25, 25)


def test_the_json_verdict_says_whether_decoding_was_guided(exam):
    bench = exam("json_schema")
    assert "decoding was not guided" in bench.verdict().summary
    llm = IgnoredGuide(bench.engine())
    baseline, guided = bench.accept(llm)
    assert guided.summary.endswith("decoding was guided")
    assert "tokens_after" not in guided.data
    assert "output lengths were not compared" in guided.details
    assert [schema["required"] for schema in llm.schemas] == [("size",)] * lessons.ITEMS
    assert bench.judge(bench.engine(), baseline).status == "inconclusive"


def test_one_finished_output_that_escapes_the_guide_is_a_regression(pupil, easy):
    bench = Bench(pupil, task_of("json_schema", max_new_tokens=8), datasets=easy)
    first, *rest = bench.task.items
    prose = replace(first.request, prompt="Question: Double 3 pears. Answer:")
    bench.task.items = [replace(first, request=prose), *rest]
    assert bench.verdict().status == "passed"
    baseline, verdict = bench.accept(IgnoredGuide(bench.engine()), "a reason")
    assert (verdict.status, verdict.gate, baseline) == ("regression", "guide", None)


def test_an_output_that_escapes_the_guide_ends_the_run_at_the_first_look(exam):
    bench = copy.copy(exam("json_schema"))
    bench.task = copy.copy(bench.task)
    first, *rest = bench.task.items
    prose = replace(first.request, prompt="Question: Double 3 pears. Answer:")
    bench.task.items = [replace(first, request=prose), *rest] * 6
    bench.reference = replace(bench.reference, rows=list(bench.reference.rows) * 6)
    llm = IgnoredGuide(bench.engine())
    verdict = bench.judge(llm)
    assert (verdict.status, verdict.gate, len(llm.schemas)) == ("regression", "guide", 64)


def test_passkey_fails_a_real_model_with_a_layer_missing(pythia):
    bench = Bench(pythia, task_of("passkey", samples=40, lines=2, max_new_tokens=6))
    assert bench.verdict().status == "passed"
    assert bench.verdict("skipped-feed-forward").status == "regression"


@pytest.fixture(scope="module")
def perplexity(pythia, tmp_path_factory):
    from pytest_trtllm.tasks.task import DATA

    settings = {"samples": 32, "max_prompt_tokens": 24}
    return Bench(pythia, task_of("perplexity", DATA, file="summaries.jsonl", **settings))


def test_perplexity_fails_a_real_model_with_a_layer_missing(perplexity):
    assert perplexity.verdict().status == "passed"
    assert perplexity.verdict("skipped-feed-forward").status == "regression"


def test_perplexity_is_that_of_transformers_own_loss(perplexity):
    import torch

    llm = perplexity.engine()
    ids = torch.tensor([llm.prompt_ids(perplexity.task.items[0].request)])
    loss = llm.engine.model(ids, labels=ids).loss.item()
    assert perplexity.reference.rows[0]["scores"] == pytest.approx(
        [-100 * loss, math.exp(loss)], rel=1e-3
    )


def test_nan_fails_perplexity_and_cannot_be_accepted(perplexity):
    baseline, verdict = perplexity.accept(perplexity.engine("nan"), "a reason")
    assert (verdict.status, baseline) == ("regression", None)


def test_perplexity_is_inconclusive_without_prompt_logprobs(perplexity):
    llm = perplexity.engine()
    llm.info = replace(llm.info, features=["token_ids"])
    assert perplexity.judge(llm).status == "inconclusive"


@pytest.mark.parametrize("budget", [2, "10%"])
def test_a_perplexity_budget_is_in_perplexity(budget):
    points = Metric("log-likelihood", smooth=True).allowed(budget, -100 * math.log(20))
    assert 20 * math.exp(points / 100) == pytest.approx(22)


def test_perplexity_refuses_an_encoder_decoder_model(t5):
    with pytest.raises(ConfigError, match="decoder-only"):
        Bench(t5, task_of("perplexity"))


def test_only_tensorrt_llm_gets_derived_specs_and_keeps_its_other_options():
    spec = LLMSpec("m", options={"kv_cache_config": {"max_tokens": 4096}})
    scoring, guiding = task_of("perplexity"), task_of("json_schema")
    cache = scoring.spec_for(spec).options["kv_cache_config"]
    assert dict(cache) == {"max_tokens": 4096, "enable_block_reuse": False}
    assert dict(guiding.spec_for(spec).options) == {
        **spec.options,
        "guided_decoding_backend": "xgrammar",
    }
    chosen = LLMSpec("m", options={"guided_decoding_backend": "llguidance"})
    assert guiding.spec_for(chosen) == chosen
    embedded = LLMSpec("m", backend="transformers")
    assert scoring.spec_for(embedded) == guiding.spec_for(embedded) == embedded


def test_a_guided_engine_needs_a_baseline_where_the_unguided_oracle_is_often_invalid(exam):
    bench = copy.copy(exam("json_schema"))
    llm = IgnoredGuide(bench.engine())
    assert bench.judge(llm).status == "passed"
    rows = [
        {**row, "scores": [0, 0, 100]} if index % 6 == 0 else row
        for index, row in enumerate(bench.reference.rows)
    ]
    bench.reference = replace(bench.reference, rows=rows)
    verdict = bench.judge(llm)
    assert verdict.status == "inconclusive"
    assert [finding["rule"] for finding in verdict.data["findings"]] == ["unguided-reference"]
    baseline, _ = bench.accept(llm)
    assert bench.judge(llm, baseline).status == "passed"
