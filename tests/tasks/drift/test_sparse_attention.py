"""`drift` reaches the indexer of a model with sparse attention, which short prompts do not."""

import json

import pytest

from pytest_trtllm import Drift
from pytest_trtllm.core.deployment import ModelShape
from pytest_trtllm.core.sampling import SamplingConfig
from pytest_trtllm.formats.model_config import read_shape
from pytest_trtllm.runner.planning import Plan
from pytest_trtllm.tasks.drift import sparse
from tests.oracle.conftest import TINY, with_random_weights
from tests.support.bench import Bench, context_of

BUDGET = 256
GLM5 = TINY | {
    "model_type": "glm_moe_dsa", "kv_lora_rank": 32, "q_lora_rank": 32, "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16, "v_head_dim": 16, "index_n_heads": 8, "index_head_dim": 32,
    "index_topk": BUDGET, "num_hidden_layers": 1,
}  # fmt: skip


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    folder = with_random_weights(tmp_path_factory.mktemp("sparse") / "glm5", GLM5)
    task = Drift.short()
    task.probed = False
    return Bench(folder, task)


@pytest.mark.slow
def test_a_healthy_engine_passes_on_prompts_beyond_the_indexers_budget(bench):
    run = bench.examine(bench.engine())
    assert run.verdict().status == "passed", run.verdict()
    assert all(request.steps for request in run.measured.output.stages["sparse"])
    lengths = [len(bench.reference.rows[index]["prompt"]) for index in bench.task.long_indices]
    assert lengths == [384] * 4


@pytest.mark.slow
def test_a_broken_indexer_is_a_regression_and_is_named_as_the_likely_cause(bench):
    llm = bench.engine()
    indexer = llm.engine.model.model.layers[0].self_attn.indexer
    indexer.wk.weight.data.neg_()
    verdict = bench.judge(llm)
    assert verdict.status == "regression", verdict
    assert "the indexer" in str(verdict)


@pytest.mark.slow
def test_an_engine_with_a_short_context_is_told_that_its_indexer_was_not_tested(bench):
    verdict = bench.verdict(max_seq_len=BUDGET)
    assert verdict.status == "passed", verdict
    assert "was not tested, as that needs a context of 420 tokens" in str(verdict)


@pytest.mark.slow
@pytest.mark.parametrize("recording", [False, True])
def test_a_reference_without_long_prompts_serves_until_the_next_recording(bench, recording):
    plan = Plan(None, context_of, recording=recording)
    plan._is_recorded = lambda bound: not bound.task.long_indices
    task = plan.bound(bench.deployment, Drift.short()).task
    assert bool(task.long_indices) == recording
    reason = task._reason_for_short_only(bench.engine().info, None)
    assert reason == (None if recording else sparse.NOT_RECORDED)


@pytest.mark.parametrize(
    ("max_positions", "lengths"), [(None, {3072}), (2560, {2524}), (2048, set())]
)
def test_the_long_prompts_fit_the_models_context(max_positions, lengths):
    sizes = dict.fromkeys(
        ("layers", "hidden_size", "vocab_size", "heads", "kv_heads", "head_dim"), 8
    )
    shape = ModelShape(model_type="", indexer_budget=2048, max_positions=max_positions, **sizes)
    requests = sparse.long_requests(shape, SamplingConfig(max_new_tokens=36))
    assert {request.max_prompt_tokens for request in requests} == lengths


@pytest.mark.parametrize(
    ("settings", "budget"),
    [
        ({}, None),
        ({"index_topk": 2048}, 2048),
        ({"model_type": "deepseek_v4", "index_topk": 512}, 2048),
        ({"text_config": {"indexer_budget": 1024}}, 1024),
        ({"index_topk_blocks": 16, "index_block_size": 128}, 2048),
        ({"sparse_attention_config": {"sparse_topk_blocks": 8, "sparse_block_size": 64}}, 512),
    ],
)
def test_the_budget_is_read_from_the_config(tmp_path, settings, budget):
    sizes = {"num_hidden_layers": 2, "hidden_size": 8, "vocab_size": 16}
    (tmp_path / "config.json").write_text(json.dumps(sizes | settings))
    assert read_shape(tmp_path).indexer_budget == budget
