import json
from dataclasses import replace

import pytest

from pytest_trtllm.commands.bisect.features import features_of, with_only
from pytest_trtllm.core.frozen import thaw
from tests.support import models

DEFAULTS = ["batching", "block reuse", "CUDA graphs", "the overlap scheduler", "the autotuner"]
OFF = {
    "kv_cache_config": {"enable_block_reuse": False},
    "cuda_graph_config": None,
    "disable_overlap_scheduler": True,
    "enable_autotuner": False,
}


@pytest.fixture
def switched(pythia):
    """The names of what is on and of what is fixed, and the spec with everything off."""

    def look(weights=None, **fields):
        deployment = models.deployment(pythia, **{"backend": "tensorrt-llm", **fields})
        if weights:
            deployment = models.with_weights(deployment, weights)
        features, fixed = features_of(deployment)
        names = [feature.name for feature in features]
        assert with_only(deployment.spec, features, names) == deployment.spec
        return names, fixed, with_only(deployment.spec, features, [])

    return look


def test_what_the_library_has_on_by_default_is_switched_off_by_name(switched):
    names, _, off = switched()
    assert (names, thaw(off.options), off.max_batch_size) == (DEFAULTS, OFF, 1)
    assert switched(flow="engine")[0] == ["batching", "block reuse"]


def test_an_option_that_switches_something_off_stays(switched):
    names, _, off = switched(options=OFF, max_batch_size=1)
    assert (names, thaw(off.options)) == ([], OFF)


def test_every_other_setting_is_a_feature(switched):
    options = {
        "enable_chunked_prefill": True,
        "speculative_config": {"decoding_type": "NGram"},
        "attn_backend": "FLASHINFER",
        "cuda_graph_config": {"enable_padding": True},
        "kv_cache_config": {"max_tokens": 4096},
        "stream_interval": 4,
    }
    sizes = {"tp": 2, "pp": 2, "ep": 2, "max_num_tokens": 64}
    names, _, off = switched(
        options=options, checkpoint="x/tuned", quantization="int8", kv_cache_dtype="fp8", **sizes
    )
    assert ", ".join(name for name in names if name not in DEFAULTS) == (
        "the checkpoint tuned, int8 quantisation, fp8 KV cache, tp=2, pp=2, ep=2, chunked prefill, "
        "speculation, FLASHINFER attention, the option kv_cache_config.max_tokens, "
        "the option stream_interval"
    )
    assert off == replace(switched()[2], kv_cache_dtype="auto")


def test_the_opt_in_features_of_1_3_are_switched_off_by_name(switched):
    options = {
        "enable_in_graph_sampling": True,
        "prefill_cuda_graph_backend": "breakable",
        "kv_cache_compression_config": {"algorithm": "any"},
        "sparse_attention_config": {"algorithm": "rocket"},
    }
    names, _, off = switched(options=options)
    added = ["in-graph sampling", "prefill CUDA graphs", "KV cache compression", "sparse attention"]
    assert (names, thaw(off.options)) == ([*DEFAULTS, *added], OFF)


def test_cache_manager_v2_stays_off_where_the_user_switched_it_off(switched):
    names, _, off = switched(options={"kv_cache_config": {"use_kv_cache_manager_v2": False}})
    assert (names, off.options["kv_cache_config"]["use_kv_cache_manager_v2"]) == (DEFAULTS, False)


def test_what_the_files_keep_on_is_never_said_to_be_off(switched, tmp_path):
    stated = {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(stated))
    (tmp_path / "config.json").write_text("{}")
    assert switched(tmp_path)[:2] == (DEFAULTS, ["fp8 quantisation", "fp8 KV cache"])
    names, fixed, off = switched(tmp_path, checkpoint="FP8")
    assert (names[0], fixed) == ("the checkpoint FP8 (with its fp8 quantisation, fp8 KV cache)", [])
    assert (off.checkpoint, off.quantization, off.kv_cache_dtype) == (None, None, "auto")


def test_of_a_server_only_what_its_command_takes_is_switched(switched):
    declared = {"backend": "openai", "tp": 2, "pp": 2, "kv_cache_dtype": "fp8"}
    assert switched(url="http://127.0.0.1:1", **declared)[0] == ["batching"]
    assert switched(server=["serve", "--tp={tp}", "{port}"], **declared)[0] == ["tp=2", "batching"]
