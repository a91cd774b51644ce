"""An engine whose cache blocks are larger than the stored plans', as a server's may be."""

from dataclasses import replace

import pytest

from pytest_trtllm.tasks.drift import refitting
from pytest_trtllm.tasks.workloads.pressure import Pressure
from pytest_trtllm.tasks.workloads.reuse import Reuse
from tests.support.drifts import rules_of

from ..workloads.cache_rigs import shipped, short, told

pytestmark = pytest.mark.slow


def blocks(size=128, **more):
    return {"kv_cache_config": {"tokens_per_block": size, **more}}


def test_drift_passes_once_decodes_have_crossed_such_a_block():
    run = short().examine(short().engine(options=blocks(), dtype="float16"))
    verdict = run.verdict()
    assert verdict.status == "passed", verdict
    [refitted] = run.measured.output.refitted
    assert [request.crossings > 0 for request in refitted.run.stages[""]].count(True) >= 3
    assert "8 more requests for blocks of 128, against its own prefill" in str(verdict)


def test_a_fault_at_the_edge_of_such_a_block_is_a_regression():
    def within_the_block(_, args, named):
        if named["position_ids"].shape[-1] == 1:
            named["position_ids"] = named["position_ids"] % 128
        return args, named

    llm = short().engine(options=blocks(), dtype="float16")
    llm.engine.model.register_forward_pre_hook(within_the_block, with_kwargs=True)
    verdict = short().judge(llm)
    assert (verdict.status, verdict.data["findings"][0]["rule"]) == ("regression", "refitted")


def test_without_prompt_logprobs_or_beyond_the_budget_it_stays_inconclusive(monkeypatch):
    llm = short().engine(options=blocks())
    with monkeypatch.context() as patch:
        patch.setattr(refitting, "MAX_TOKENS", 1000)
        verdicts = [short().judge(llm)]
    for verdict in (*verdicts, short().judge(told(llm, ["prompt_logprobs"]))):
        assert (verdict.status, rules_of(verdict)) == ("inconclusive", ["few-crossings"])
        assert "Set max_new_tokens to more than 128" in str(verdict)


def test_a_prefill_that_reads_what_the_decode_wrote_is_no_oracle():
    llm = short().engine(options=blocks())
    run = llm.run
    llm.run = lambda requests: [replace(output, cached_tokens=128) for output in run(requests)]
    examined = short().examine(llm)
    verdict = examined.verdict()
    assert (verdict.status, rules_of(verdict)) == ("inconclusive", ["few-crossings"])
    assert [attempt.is_cold for attempt in examined.measured.output.refitted] == [False]
    assert "never cold" in str(verdict)


@pytest.mark.parametrize(
    ("task", "fault"), [(Reuse, "cache-near-prefix"), (Pressure, "stale-block")]
)
def test_the_cache_workloads_pass_and_find_their_faults(tmp_path_factory, task, fault):
    tiny = shipped(tmp_path_factory, task())
    options = blocks(enable_block_reuse=True, max_tokens=4096 if task is Pressure else 16384)
    healthy = tiny.verdict(options=options, dtype="float16")
    assert healthy.status == "passed", healthy
    assert "more requests for blocks of 128" in str(healthy)
    broken = tiny.verdict(fault, options, dtype="float16")
    assert broken.status == "regression", broken
    assert "warm cache only" in str(broken)
