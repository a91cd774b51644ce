"""vLLM's CUDA build, healthy and with faults, as a user would run it.

With a GPU, ./run vllm starts the real servers. Elsewhere their replies are replayed, and whatever
needs the oracle is left out. A test asserts last, so that a failure does not hide its later runs.
"""

import json

import pytest

from tests.support.openai_servers import serving
from tests.support.replies import Gateway

from ..runs import assert_passed, said
from .servers import EAGER, GRAPHS, IS_LIVE, Disaggregated, command, connector_flags, running

pytestmark = pytest.mark.slow

ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 110_000}}


def test_the_default_configuration_passes(run, replayed, smollm):
    with running(command(smollm)) as [server]:
        with replayed("default", server) as url:
            results = run(url, ["drift", "sampler", "ragged", "reuse"])
        if IS_LIVE:
            others = run(server, ["similarity", "text", "chat", "long", "pressure", "audit"])
    assert_passed(results, "short", "sampler", "ragged", "reuse")
    assert [*results["sampler"]["data"]["parts"].values()] == ["held"] * 10
    if IS_LIVE:
        tasks = "similarity", "text", "chat", "long", "long-decode", "pressure", "audit"
        assert_passed(others, *tasks)


def test_float16_passes_and_a_rope_base_that_is_a_tenth_off_is_named(run, replayed, smollm):
    """They share a test, as `parity` compares each with a third server."""
    commands = (
        command(smollm, *GRAPHS, dtype="float16"),
        command(smollm, *GRAPHS, "--hf-overrides", json.dumps(ROPE)),
        command(smollm, *GRAPHS, "--attention-backend", "TRITON_ATTN"),
    )
    with running(*commands) as [float16, faulty, triton]:
        with replayed("float16", float16) as url:
            healthy = run(url, ["drift"], dtype="float16")
        with replayed("rope", faulty) as url:
            [rope] = run(url, ["drift"]).values()
        if IS_LIVE:
            parity = {"parity": {"against": "triton"}}
            beside = [{"name": "triton", "dtype": "bfloat16", "url": triton}]
            others = run(float16, [parity, "audit"], dtype="float16", beside=beside)
            [apart] = run(faulty, [parity], beside=beside).values()
    assert_passed(healthy, "short")
    assert (rope["status"], rope["data"]["fault"]) == ("regression", "rope-base")
    base = rope["summary"].removeprefix("the RoPE base acts like ").split(", not 100,000")[0]
    assert 106_000 < int(base.replace(",", "")) < 114_000
    if IS_LIVE:
        assert_passed(others, "parity-triton", "audit")
        assert apart["status"] == "regression"


def test_an_fp8_kv_cache_passes_only_if_it_is_declared(run, replayed, smollm):
    with running(command(smollm, *GRAPHS, "--kv-cache-dtype", "fp8")) as [server]:
        with replayed("fp8-kv-cache", server) as url:
            declared = run(url, ["drift"], kv_cache_dtype="fp8")
            [refused] = run(url, ["drift"]).values()
            # Behind a gateway, nothing but the logprobs gives the cache's format away.
            with serving(Gateway(url, hidden=["/metrics"])) as gateway:
                options = {"kv_cache_config": {"tokens_per_block": 16}}
                [undeclared] = run(gateway, ["drift"], options=options).values()
        if IS_LIVE:
            audit = run(server, ["audit"], kv_cache_dtype="fp8")
    assert_passed(declared, "short")
    assert "no kv_cache_dtype, but /metrics reports fp8" in said(refused)
    assert undeclared["status"] == "regression"
    if IS_LIVE:
        assert undeclared["data"]["fault"] == "fp8-kv"
        assert_passed(audit, "audit")


def test_fp8_at_load_passes_only_if_it_is_declared(run, replayed, smollm):
    with running(command(smollm, *GRAPHS, "--quantization", "fp8")) as [server]:
        with replayed("fp8-at-load", server) as url:
            declared = run(url, ["drift"], quantization="fp8")
            [undeclared] = run(url, ["drift"]).values()
        if IS_LIVE:
            audit = run(server, ["audit"], quantization="fp8")
    assert_passed(declared, "short")
    assert undeclared["status"] == "regression"
    if IS_LIVE:
        assert undeclared["data"]["fault"] == "fp8-weights"
        assert_passed(audit, "audit")


def test_speculation_passes_until_it_loses_its_gain(run, replayed, smollm):
    def with_ngrams(length):
        """Return the command of a server that drafts after a match of at least this length."""
        config = {"method": "ngram_gpu", "num_speculative_tokens": 3}
        config |= {"prompt_lookup_min": length, "prompt_lookup_max": length + 2}
        return command(smollm, *EAGER, "--speculative-config", json.dumps(config))

    with running(with_ngrams(1), with_ngrams(20)) as [healthy, faulty]:
        with replayed("speculation", healthy) as url:
            accepted = run(url, ["speculation"], "--trtllm-accept")
            again = run(url, ["speculation"])
        with replayed("speculation-lost", faulty) as url:
            [lost] = run(url, ["speculation"]).values()
    assert_passed(accepted, "speculation")
    assert again["speculation"]["status"] == "passed"
    assert [finding["rule"] for finding in lost["data"]["findings"]] == ["fewer-accepted"]


def swap_two_layers(folder):
    """Give layers 10 and 11 each other's keys and values, in a prompt's folder of cache files."""
    first, second = (next(folder.glob(f"*.layers.{layer}.*")) for layer in (10, 11))
    contents = first.read_bytes(), second.read_bytes()
    second.write_bytes(contents[0])
    first.write_bytes(contents[1])


def test_a_prefill_and_decode_pair_passes_until_its_transfer_breaks(
    run, replayed, smollm, tmp_path
):
    (store := tmp_path / "store").mkdir()
    commands = (
        command(smollm, *EAGER, *connector_flags("kv_producer", store)),
        command(smollm, *EAGER, *connector_flags("kv_consumer", store)),
    )
    with (
        running(*commands) as pair,
        serving(Disaggregated(*pair, store)) as sound,
        serving(Disaggregated(*pair, store, swap_two_layers)) as faulty,
    ):
        with replayed("disaggregated", sound if IS_LIVE else None) as url:
            healthy = run(url, ["drift"])
        with replayed("broken-transfer", faulty if IS_LIVE else None) as url:
            [damaged] = run(url, ["drift"]).values()
        if IS_LIVE:
            # The connector hands over only whole blocks, which few of drift's prompts fill.
            long_prompts = run(sound, [{"long": {"max_length": 1024, "decode": 0}}])
    assert_passed(healthy, "short")
    assert damaged["status"] == "regression"
    if IS_LIVE:
        assert_passed(long_prompts, "long")
