import pytest

from pytest_trtllm.core.precision import DTYPES, Precision
from pytest_trtllm.core.spec import LLMSpec
from pytest_trtllm.tasks import suites
from pytest_trtllm.tasks.workloads.unbroken import UnbrokenDecode
from tests.support.drifts import rules_of

from .cache_rigs import REUSING, WINDOW, bound, shipped, short, told

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return shipped(tmp_path_factory, UnbrokenDecode(96, 256))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_healthy_engine_passes(tiny, dtype):
    verdict = tiny.verdict(dtype=dtype)
    assert verdict.status == "passed", verdict
    assert "7 of 7 requests ran 96 steps unbroken" in str(verdict)


def test_a_fault_late_in_a_decode_is_caught_here_and_not_by_short(tiny):
    verdict = tiny.verdict("decode-forgets", dtype="float16")
    assert verdict.status == "regression"
    assert "by position: from 0 0." in str(verdict)
    assert short().verdict("decode-forgets").status == "passed"


@pytest.mark.parametrize("max_logprobs", [5, 0])
@pytest.mark.parametrize(("fault", "status"), [(None, "passed"), ("decode-forgets", "regression")])
def test_without_prompt_logprobs_the_prefill_is_probed(tiny, fault, status, max_logprobs):
    llm = told(tiny.engine(fault), without=["prompt_logprobs"], max_logprobs=max_logprobs)
    assert tiny.judge(llm).status == status


def test_a_server_that_scores_only_short_prompts_is_probed_too(tiny):
    llm, asked = told(tiny.engine(), max_scored_tokens=8), set()
    run = llm.run
    llm.run = lambda requests: (
        asked.update(r.output.prompt_logprobs for r in requests) or run(requests)
    )
    assert (tiny.judge(llm).status, asked) == ("passed", {None})


def test_a_prefill_from_the_decodes_own_blocks_is_inconclusive(tiny):
    baseline, verdict = tiny.accept(
        told(tiny.engine(options=REUSING), without=["prompt_logprobs"]), "a reason"
    )
    assert (verdict.status, baseline) == ("inconclusive", None)
    assert rules_of(verdict)[0] == "coverage"
    assert "reused the blocks that the decode wrote" in verdict.summary


def test_tokens_alone_are_inconclusive(tiny):
    verdict = tiny.judge(told(tiny.engine(), without=["logprobs"]))
    assert (verdict.status, rules_of(verdict)) == ("inconclusive", ["obstacle"])
    assert "logprobs" in verdict.summary


def test_a_quantised_cache_needs_a_baseline_and_can_then_fail(tiny):
    def engine(fault=None):
        return told(tiny.engine(fault), precision=Precision("float32", kv_cache_dtype="fp8"))

    baseline, first = tiny.accept(engine())
    assert (first.status, rules_of(first)) == ("inconclusive", ["no-floor"])
    assert tiny.judge(engine(), baseline).status == "passed"
    assert tiny.judge(engine("decode-forgets"), baseline).status == "regression"


def test_a_decode_crosses_the_window():
    items = bound(UnbrokenDecode(128, 640)).items
    assert any(item.length < WINDOW - 32 and item.total > WINDOW + 32 for item in items)


@pytest.mark.parametrize(
    ("fields", "reuse"),
    [
        ({}, False),
        ({"backend": "auto"}, False),
        ({"options": REUSING}, True),
        ({"backend": "transformers"}, None),
        ({"backend": "openai"}, None),
    ],
)
def test_only_reuse_that_nobody_asked_for_is_switched_off(fields, reuse):
    spec = UnbrokenDecode(128, 640).spec_for(LLMSpec("model", **fields))
    assert spec.options.get("kv_cache_config", {}).get("enable_block_reuse") is reuse


def test_it_can_be_left_out(tmp_path):
    assert [task.name for task in suites.tasks("long", {}, tmp_path)] == ["long", "long-decode"]
    assert [task.name for task in suites.tasks("long", {"decode": 0}, tmp_path)] == ["long"]
