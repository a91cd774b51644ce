import pytest

from pytest_trtllm.core.precision import DTYPES
from pytest_trtllm.core.spec import LLMSpec
from pytest_trtllm.tasks.workloads.pressure import Pressure
from tests.support.drifts import rules_of

from .cache_rigs import REUSING, batches_of, shipped, short, told

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return shipped(tmp_path_factory, Pressure())


def cache(**config):
    return {"kv_cache_config": config}


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_healthy_engine_passes(tiny, dtype):
    verdict = tiny.verdict(dtype=dtype)
    assert verdict.status == "passed", verdict
    assert "submitted at once to a cache of 1024" in str(verdict)


def test_a_wrong_block_after_eviction_is_caught_here_and_not_by_short(tiny):
    verdict = tiny.verdict("stale-block", dtype="float16")
    assert verdict.status == "regression"
    assert "blocks that are found after they were given away" in verdict.data["pattern"]
    assert short().verdict("stale-block", REUSING).status == "passed"


def test_requests_really_are_paused_and_read_again(tiny):
    llm = tiny.engine(options=cache(max_tokens=1024, enable_block_reuse=False))
    shapes = batches_of(llm)
    verdict = tiny.judge(llm)
    assert verdict.status == "passed"
    assert "Not reached: eviction" in str(verdict)
    assert sum(tokens > 1 for _, tokens in shapes) > 2 * len(tiny.task.items)


def test_a_background_load_overfills_a_larger_cache(tiny):
    verdict = tiny.verdict(options=cache(max_tokens=3072))
    assert verdict.status == "passed"
    assert "to a cache of 3072" in str(verdict)
    assert "of 16 prompts had lost blocks" in str(verdict)
    assert " 0 of 16 prompts" not in str(verdict)


def test_eviction_is_seen_in_requests_that_are_resumed_and_so_cached_again(tiny):
    """A noisy engine, as one with an FP8 KV cache, leaves the oracle's path in most requests."""
    llm = tiny.engine("int4-weights", options=cache(max_tokens=8192))
    verdict = tiny.judge(told(llm, without=["forced"]))
    # The load is half as large again as the cache. Only one of the eight is not resumed.
    assert "8 of 16 prompts had lost blocks" in str(verdict)


@pytest.mark.parametrize(("size", "status"), [(1024, "passed"), (8192, "inconclusive")])
def test_a_cache_of_unreported_size_must_be_seen_to_evict(tiny, size, status):
    llm = told(tiny.engine(options=cache(max_tokens=size)), kv_cache_tokens=None)
    verdict = tiny.judge(llm)
    assert (verdict.status, "pausing cannot be shown" in str(verdict)) == (status, True)


@pytest.mark.parametrize(
    ("info", "rule", "next_step"),
    [
        ({"kv_cache_tokens": 500_000}, "obstacle", "a smaller cache"),
        (
            {"kv_cache_tokens": None, "without": ["cached_tokens"]},
            "obstacle",
            "the setting cache_tokens",
        ),
        ({"max_batch_size": 2, "without": ["cached_tokens"]}, "coverage", "raise the batch size"),
    ],
)
def test_no_pressure_is_inconclusive(tiny, info, rule, next_step):
    verdict = tiny.judge(told(tiny.engine(), **info))
    assert (verdict.status, rules_of(verdict)[0]) == ("inconclusive", rule)
    assert next_step in verdict.summary


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, {"max_tokens": 1024}),
        ({"max_tokens": 4096}, {"max_tokens": 4096}),
        ({"max_tokens": 10**6}, {"max_tokens": 1024}),
        ({"tokens_per_block": 64}, {"tokens_per_block": 64, "max_tokens": 2048}),
    ],
)
def test_only_the_size_of_the_cache_is_changed(given, expected):
    spec = LLMSpec("model", options={"enable_chunked_prefill": True, **cache(**given)})
    assert Pressure().spec_for(spec).options == {
        "enable_chunked_prefill": True,
        **cache(**expected),
    }


def test_a_servers_options_stay():
    spec = LLMSpec("model", backend="openai")
    assert Pressure().spec_for(spec) == spec
