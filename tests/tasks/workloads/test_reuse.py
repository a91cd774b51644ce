import pytest

from pytest_trtllm.core.precision import DTYPES
from pytest_trtllm.core.spec import LLMSpec
from pytest_trtllm.tasks import suites
from pytest_trtllm.tasks.workloads.reuse import Reuse
from tests.support.bench import Bench
from tests.support.drifts import rules_of

from .cache_rigs import REUSING, shipped, short

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return shipped(tmp_path_factory, Reuse())


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_healthy_engine_passes_having_reused_in_every_stage(tiny, dtype):
    verdict = tiny.verdict(dtype=dtype)
    assert verdict.status == "passed", verdict
    assert "warm 766 in 8" in str(verdict)
    assert "not cold" not in str(verdict)
    assert "Not reached" not in str(verdict)


def test_a_near_identical_prefix_is_caught_here_and_not_by_short(tiny):
    verdict = tiny.verdict("cache-near-prefix", dtype="float16")
    failing = [
        name for name, stage in verdict.data["stages"].items() if stage["status"] != "passed"
    ]
    assert (verdict.status, failing[0]) == ("regression", "near-identical")
    assert verdict.data["pattern"].startswith("warm cache only")
    assert short().verdict("cache-near-prefix", REUSING).status == "passed"


def test_a_cache_that_ignores_the_adapter_is_caught_by_lora_and_not_by_short(tiny, tmp_path):
    [task] = suites.tasks("lora", {"variants": ["switching"]}, tmp_path)
    switching = Bench(tiny.folder, task, options=REUSING)
    assert switching.verdict().status == "passed"
    assert switching.verdict("cache-ignores-adapter").status == "regression"
    assert short().verdict("cache-ignores-adapter", REUSING).status == "passed"


def test_an_engine_that_has_seen_the_prompts_is_said_not_to_be_cold(tiny):
    llm = tiny.engine()
    tiny.judge(llm)
    assert "8 requests were not cold" in str(tiny.judge(llm))


@pytest.mark.parametrize(
    ("config", "rule"),
    [({"enable_block_reuse": False}, "obstacle"), ({"max_tokens": 160}, "coverage")],
)
def test_no_reuse_is_inconclusive(tiny, config, rule):
    baseline, verdict = tiny.accept(tiny.engine(options={"kv_cache_config": config}), "a reason")
    assert (verdict.status, baseline) == ("inconclusive", None)
    assert rules_of(verdict)[0] == rule


@pytest.mark.parametrize(
    ("fields", "derived"),
    [
        ({"backend": "auto"}, True),
        ({"backend": "transformers"}, True),
        ({"backend": "auto", "options": {"kv_cache_config": {"enable_block_reuse": False}}}, False),
        ({"backend": "tensorrt-llm"}, False),
        ({"backend": "openai"}, False),
    ],
)
def test_another_engine_is_only_loaded_where_reuse_needs_asking_for(fields, derived):
    spec = LLMSpec("model", **fields)
    assert (Reuse().spec_for(spec) != spec) is derived
