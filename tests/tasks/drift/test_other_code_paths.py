"""`drift` reaches two code paths that one batch of short prompts does not, as real bugs needed."""

import copy
import json
from dataclasses import replace

import pytest

from pytest_trtllm.formats.model_config import read_shape
from tests.support.drifts import rules_of

from ..workloads.cache_rigs import short, told

CHUNK = 64


def with_recurrent_chunk():
    """Return the bench of `short`, with a task that takes pythia-14m to have recurrent layers."""
    bench = copy.copy(short())
    bench.task = copy.copy(bench.task)
    deployment = bench.task.deployment
    bench.task.deployment = replace(
        deployment, shape=replace(deployment.shape, recurrent_chunk=CHUNK)
    )
    return bench


def engine_that_forgets(is_hit):
    """Return an engine whose passes lose their first half of the context where `is_hit` says so."""

    def forget(_, args, inputs):
        if is_hit(*inputs["input_ids"].shape):
            mask = inputs["attention_mask"].clone()
            mask[:, : mask.shape[1] // 2] = 0
            inputs["attention_mask"] = mask
        return args, inputs

    llm = short().engine()
    llm.engine.model.register_forward_pre_hook(forget, with_kwargs=True)
    return llm


@pytest.mark.slow
def test_a_fault_in_a_batch_of_one_is_a_regression():
    verdict = short().judge(engine_that_forgets(lambda rows, tokens: rows == 1))
    assert verdict.status == "regression", verdict
    assert "outlier" in rules_of(verdict)


@pytest.mark.slow
def test_a_healthy_engine_passes_once_it_has_crossed_a_recurrent_chunk():
    run = with_recurrent_chunk().examine(short().engine())
    assert run.verdict().status == "passed", run.verdict()
    [refitted] = run.measured.output.refitted
    for path in refitted.paths:
        assert len(path.prompt) < CHUNK < len(path.prompt) + len(path.tokens)


@pytest.mark.slow
def test_a_prefill_that_loses_its_state_between_chunks_is_a_regression():
    llm = engine_that_forgets(lambda rows, tokens: tokens > CHUNK)
    verdict = with_recurrent_chunk().judge(llm)
    assert (verdict.status, rules_of(verdict)) == ("regression", ["refitted"])


@pytest.mark.slow
def test_an_engine_that_cannot_score_its_prefill_is_told_which_suite_crosses_a_chunk():
    verdict = with_recurrent_chunk().judge(told(short().engine(), ["prompt_logprobs"]))
    assert verdict.status == "passed", verdict
    assert f"chunk of {CHUNK} tokens; the long suite" in str(verdict)


@pytest.mark.parametrize(
    ("settings", "chunk"),
    [
        ({}, None),
        ({"chunk_size_feed_forward": 8}, None),
        ({"chunk_size": 128}, 128),
        ({"mamba_chunk_size": 256}, 256),
        ({"text_config": {"linear_conv_kernel_dim": 4}}, 64),
    ],
)
def test_the_chunk_is_read_from_the_config(tmp_path, settings, chunk):
    sizes = {"num_hidden_layers": 2, "hidden_size": 8, "vocab_size": 16}
    (tmp_path / "config.json").write_text(json.dumps(sizes | settings))
    assert read_shape(tmp_path).recurrent_chunk == chunk
