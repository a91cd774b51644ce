import re

import pytest

from pytest_trtllm.backends.tokenizer import Tokenizer
from pytest_trtllm.core.errors import ConfigError
from pytest_trtllm.core.precision import DTYPES
from pytest_trtllm.tasks import suites
from pytest_trtllm.tasks.drift.prompts import Drift
from pytest_trtllm.tasks.filler import Filler, Item
from pytest_trtllm.tasks.workloads.long import Long
from tests.support.bench import Bench
from tests.support.drifts import rules_of

from .cache_rigs import REUSING, WINDOW, bound, shipped, told

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    return shipped(tmp_path_factory, Long(256))


def lengths(task):
    return {item.length for item in task.items}


def around(limit):
    return {limit - 1, limit, limit + 1}


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_healthy_engine_passes(windowed, dtype):
    verdict = windowed.verdict(dtype=dtype)
    assert verdict.status == "passed", verdict
    assert "reached a cache block (32), four cache blocks (128)" in str(verdict)
    assert "Not reached: the model's positions (1024)" in str(verdict)
    assert "the setting max_length (256)" in str(verdict)


def test_a_window_off_by_one_is_caught_here_and_not_by_short(windowed):
    verdict = windowed.verdict("window-off-by-one")
    assert verdict.status == "regression"
    assert f"the sliding window ({WINDOW})" in str(verdict)
    assert "129 1.0x, 174 " in str(verdict)
    assert Bench(windowed.folder, Drift.short()).verdict("window-off-by-one").status == "passed"


def test_a_limit_beyond_the_engines_context_is_named(windowed):
    verdict = windowed.judge(windowed.engine(max_seq_len=160))
    assert verdict.status == "passed"
    assert f"Not reached: the sliding window ({WINDOW})" in str(verdict)
    assert "6 of 16 requests are too long for the engine" in str(verdict)


def test_reaching_no_limit_is_inconclusive(windowed):
    baseline, verdict = windowed.accept(windowed.engine(max_seq_len=56), "a reason")
    assert (verdict.status, baseline) == ("inconclusive", None)
    assert rules_of(verdict)[0] == "coverage"
    assert "no limit was reached" in verdict.summary


def test_stopping_short_of_the_window_is_inconclusive_and_says_how_far_to_go(windowed):
    short = Bench(windowed.folder, Long(WINDOW - 8))
    baseline, verdict = short.accept(short.engine(), "a reason")
    assert (verdict.status, baseline) == ("inconclusive", None)
    assert rules_of(verdict)[0] == "coverage"
    needed = int(re.search(r"the sliding window .*set max_length to (\d+)", verdict.summary)[1])
    assert Bench(windowed.folder, Long(needed)).verdict().status == "passed"


def test_stopping_short_of_a_prefill_chunk_is_inconclusive(windowed):
    settings = {"enable_chunked_prefill": True, "max_num_tokens": 512}
    verdict = windowed.judge(told(windowed.engine(), settings=settings))
    assert (verdict.status, rules_of(verdict)) == ("inconclusive", ["coverage"])
    assert "max_num_tokens (512); set max_length to 537" in verdict.summary


def test_limits_that_only_the_engine_reports_are_named(windowed):
    settings = {"enable_chunked_prefill": True, "max_num_tokens": 2048}
    llm = told(windowed.engine(max_seq_len=64), tokens_per_block=48, settings=settings)
    text = str(windowed.judge(llm))
    assert "own cache block (48), the unstated max_num_tokens (2048)" in text


def test_lengths_follow_the_model_and_options():
    options = {"enable_chunked_prefill": True, "kv_cache_config": {"tokens_per_block": 64}}
    shape = {"original_max_positions": 4096, "max_positions": 131072}
    task = bound(Long(), shape, backend="tensorrt-llm", options=options, max_num_tokens=1000)
    assert set().union(*map(around, (64, 256, WINDOW, 1000, 4096))) <= lengths(task)
    assert max(item.total for item in task.items) == 32768
    assert max(lengths(bound(Long(131072), shape))) > 131000
    assert around(8192) <= lengths(bound(Long(9000), shape | {"sliding_window": 8192}))


@pytest.mark.parametrize(
    ("fields", "longest"),
    [
        ({}, 1023),
        ({"max_seq_len": 300}, 299),
        ({"max_num_tokens": 300}, 1023),
        ({"max_num_tokens": 300, "backend": "tensorrt-llm"}, 299),
        ({"options": {"kv_cache_config": {"max_tokens": 300}}}, 287),
        ({"options": {"kv_cache_config": {"max_attention_window": [WINDOW, 500]}}}, 499),
    ],
)
def test_no_request_passes_a_ceiling(fields, longest):
    assert max(item.total for item in bound(Long(), **fields).items) == longest


def test_dtypes_and_layouts_share_a_reference():
    other = bound(Long(), dtype="bfloat16", tp=2, backend="tensorrt-llm", options=REUSING)
    assert other.identity() == bound(Long()).identity()


def test_prompts_have_their_exact_length_and_the_tokenizers_own_ends(t5):
    text = Filler.of(Tokenizer(str(t5)))
    prompt = text.request(Item("any", 700, 1)).prompt
    assert (len(prompt), prompt.index(1)) == (700, 699)
    assert Filler(range(5, 99), first=[2]).request(Item("any", 40, 1)).prompt.count(2) == 1


@pytest.mark.parametrize("settings", [{"max_length": 10}, {"decode": 8}, {"decode": "long"}])
def test_bad_settings_are_refused(settings, tmp_path):
    with pytest.raises(ConfigError, match=f"{next(iter(settings))} is .*whole number"):
        suites.tasks("long", settings, tmp_path)


def test_a_ceiling_too_low_for_long_prompts_is_refused():
    with pytest.raises(ConfigError, match=r"max_seq_len \(64\) leaves no room"):
        bound(Long(), max_seq_len=64)
