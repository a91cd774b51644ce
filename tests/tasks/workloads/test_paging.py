"""The paged engine gives what the plain one does, whatever it reuses, evicts or pauses."""

import random

import pytest

from pytest_trtllm.core.errors import ConfigError, Unsupported
from pytest_trtllm.core.generation import Adapter, Request
from pytest_trtllm.core.sampling import OutputConfig, SamplingConfig
from tests.support import models

from .cache_rigs import WINDOW, batches_of, tiny_mistral

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    return tiny_mistral(tmp_path_factory)


def paged(folder, fault=None, **config):
    options = {"kv_cache_config": config} | ({"fault": fault} if fault else {})
    return models.engine(folder, dtype="float32", options=options)


def prompt(seed, length):
    return random.Random(seed).choices(range(256), k=length)


def request(tokens, steps=4, **sampling):
    config = SamplingConfig(max_new_tokens=steps, ignore_eos=True, **sampling)
    return Request(tokens, config, OutputConfig(logprobs=0))


def cached(llm, *prompts):
    return [llm.generate([request(tokens)])[0].cached_tokens for tokens in prompts]


def assert_same(outputs, expected):
    for ours, theirs in zip(outputs, expected, strict=True):
        assert ours.token_ids == theirs.token_ids
        for step, wanted in zip(ours.logprobs, theirs.logprobs, strict=True):
            assert dict(step) == pytest.approx(dict(wanted), abs=1e-3)


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"max_tokens": 320, "tokens_per_block": 8},
        {"max_tokens": 320, "enable_partial_reuse": False},
        {"max_tokens": 320, "enable_block_reuse": False},
    ],
    ids=str,
)
def test_outputs_are_the_plain_engines(mistral, config):
    stem = prompt(0, WINDOW + 9)
    requests = [
        *(request(stem[:length], 24) for length in (1, 31, 32, 33, WINDOW - 4, WINDOW + 9)),
        *(request([*stem[:20], *prompt(n, 9 * n)], 7 * n + 1) for n in range(6)),
        request(prompt(9, 40), 30, temperature=1.0, seed=3, repetition_penalty=1.3),
        request(prompt(9, 40), 1),
    ]
    expected = models.engine(mistral, dtype="float32").generate(requests)
    llm = paged(mistral, **config)
    assert_same(llm.generate(requests), expected)
    assert_same(llm.generate(requests[::-1]), expected[::-1])
    assert len(llm.engine.pool.idle) * llm.info.tokens_per_block == llm.info.kv_cache_tokens


@pytest.mark.parametrize(("partial", "expected"), [(True, [0, 69, 40, 0]), (False, [0, 64, 32, 0])])
def test_cached_tokens_are_the_shared_prefix(mistral, partial, expected):
    first = prompt(1, 70)
    llm = paged(mistral, enable_partial_reuse=partial)
    assert cached(llm, first, first, [*first[:40], 300, *first[41:]], [300, *first[1:]]) == expected


def test_cached_tokens_are_not_read_again(mistral):
    llm = paged(mistral)
    shapes = batches_of(llm)
    cached(llm, prompt(1, 70), prompt(1, 70))
    assert shapes == [(1, 70), *[(1, 1)] * 7]


def test_generated_tokens_are_reused(mistral):
    llm, first = paged(mistral), prompt(1, 20)
    [output] = llm.generate([request(first, 30)])
    assert cached(llm, [*first, *output.token_ids, 1, 2]) == [49]


def test_the_least_recently_used_prefix_is_evicted(mistral):
    llm = paged(mistral, max_tokens=160, enable_partial_reuse=False)
    a, b, c = (prompt(seed, 40) for seed in range(3))
    assert cached(llm, a, b, a, c, a, b) == [0, 0, 32, 0, 32, 0]


def test_the_newest_request_is_paused_when_the_cache_fills(mistral):
    llm = paged(mistral, max_tokens=64, enable_block_reuse=False)
    shapes = batches_of(llm)
    llm.generate([request(prompt(seed, 30), 6) for seed in range(2)])
    together, alone = [(2, 1)] * 2, [(1, 1)]
    assert shapes == [(1, 30), (1, 30), *together, *alone * 3, (1, 33), *alone * 2]


def test_without_reuse_no_count_is_claimed(mistral):
    llm = paged(mistral, enable_block_reuse=False)
    assert "cached_tokens" not in llm.info.features
    assert cached(llm, prompt(1, 70), prompt(1, 70)) == [None, None]


def test_a_scored_prompt_is_read_in_full(mistral):
    llm, tokens = paged(mistral), prompt(1, 70)
    cached(llm, tokens)
    [output] = llm.generate([Request(tokens, output=OutputConfig(prompt_logprobs=0))])
    assert (output.cached_tokens, len(output.prompt_logprobs)) == (0, 69)


@pytest.mark.parametrize(("fault", "expected"), [(None, 0), ("cache-ignores-adapter", 64)])
def test_each_adapter_has_its_own_prefixes(mistral, fault, expected):
    pool, tokens = paged(mistral, fault).engine.pool, tuple(prompt(1, 64))
    pool.publish(pool.root(Adapter("a")), tokens, pool.claim((), 2))
    assert pool.find(pool.root(Adapter("a")), tokens)[1] == 64
    assert [pool.find(pool.root(other), tokens)[1] for other in (None, Adapter("b"))] == [
        expected
    ] * 2


def test_a_request_larger_than_the_cache_is_refused(mistral):
    llm = paged(mistral, max_tokens=70)
    assert len(llm.generate([request(prompt(1, 60))])[0].token_ids) == 4
    with pytest.raises(ConfigError, match="needs 65 tokens of a KV cache that holds 64"):
        llm.generate([request(prompt(1, 61))])


@pytest.mark.parametrize(
    ("config", "error", "message"),
    [
        ({"host_cache_size": 1}, Unsupported, "cannot honour kv_cache_config.host_cache_size"),
        ({"max_tokens": 31}, ConfigError, "max_tokens is 31; give a whole number of at least 32"),
        ({"tokens_per_block": 0}, ConfigError, "tokens_per_block is 0"),
        ({"enable_block_reuse": "no"}, ConfigError, "enable_block_reuse is 'no'"),
        ({"enable_block_reuse": False, "fault": "stale-block"}, Unsupported, "a prefix cache"),
    ],
)
def test_bad_settings_are_refused(mistral, config, error, message):
    with pytest.raises(error, match=message):
        paged(mistral, **config)


def test_an_encoder_decoder_model_is_refused(t5):
    with pytest.raises(Unsupported, match="only for decoder-only models"):
        paged(t5)
