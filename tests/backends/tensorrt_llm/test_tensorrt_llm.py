"""Options, precision and stepping down, on the stand-in. tests/conformance has the contract."""

import importlib
import io
import json
import os
import tarfile
from dataclasses import fields

import pytest
from safetensors.torch import load_file, save_file

from pytest_trtllm.core.errors import ConfigError, EngineError, Unsupported
from pytest_trtllm.core.generation import Adapter
from pytest_trtllm.core.precision import Precision
from tests.conformance import truth
from tests.conformance.checks import STORY, ask, assert_greedy, assert_scores, run, true_rows
from tests.standin.fixtures import load, native, release, variant  # noqa: F401 - fixtures

# ruff: noqa: F811 - a fixture is used by its name
RELEASES = ["1.0", "1.2", "1.3", "1.4"]
MTP = {"speculative_config": {"decoding_type": "MTP", "num_nextn_predict_layers": 1}}
FP8 = {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}


@pytest.mark.parametrize("name", RELEASES)
def test_the_spec_and_the_options_reach_the_library(load, name):
    options = {
        "cuda_graph_config": None,
        "disable_overlap_scheduler": True,
        "enable_attention_dp": True,
        "enable_chunked_prefill": True,
        "kv_cache_config": {"max_tokens": 4096},
    }
    llm = load(name, tp=4, ep=2, kv_cache_dtype="fp8", max_batch_size=7, options=options)
    args = native(llm).args
    assert (args.tensor_parallel_size, args.moe_expert_parallel_size) == (4, 2)
    assert (args.kv_cache_config.dtype, args.kv_cache_config.max_tokens) == ("fp8", 4096)
    assert args.cuda_graph_config is None
    assert {
        args.disable_overlap_scheduler,
        args.enable_attention_dp,
        args.enable_chunked_prefill,
    } == {True}
    assert (llm.info.max_batch_size, llm.info.kv_cache_tokens) == (7, 4096)
    assert llm.info.precision == Precision("float32", kv_cache_dtype="fp8")
    assert llm.info.max_logprobs == {"1.0": 0, "1.2": 20, "1.3": 100, "1.4": 100}[name]
    assert any("only the chosen token" in note for note in llm.info.notes) == (name == "1.0")


@pytest.mark.parametrize(
    ("name", "spec", "error", "named"),
    [
        ("1.0", {"options": {"sampler_type": "auto"}}, Unsupported, "1.0.0 lacks .*sampler_type"),
        ("1.3", {"options": {"enable_trtllm_sampler": True}}, Unsupported, "enable_trtllm_sampler"),
        (
            "1.0",
            {"options": {"kv_cache_config": {"tokens_per_block": 8}}},
            Unsupported,
            "per_block",
        ),
        ("1.2", {"options": {"cuda_graph_config": {"mode": "full"}}}, EngineError, "mode"),
        (
            "1.0",
            {"options": {"speculative_config": {"decoding_type": "MTP", "depth": 1}}},
            Unsupported,
            "depth",
        ),
        ("1.2", {"options": {"speculative_config": {"decoding_type": "SA"}}}, ConfigError, "SA"),
        ("1.2", {"options": {"load_format": "DUMMY"}}, Unsupported, "no_weights"),
        ("1.2", {"options": {"tensor_parallel_size": 2}}, ConfigError, "tensor_parallel_size is 2"),
        ("1.2", {"quantization": "fp8"}, Unsupported, "not quantised"),
        ("1.2", {"kv_cache_dtype": "float16"}, Unsupported, "float16 KV cache"),
        ("1.2", {"device": "cpu"}, Unsupported, "needs a GPU"),
        ("1.2", {"lora": {"targets": ["query_key_value"]}}, Unsupported, "query_key_value"),
        ("1.3", {"flow": "engine"}, Unsupported, "no engine flow.*Set flow to 'pytorch'"),
    ],
)
def test_what_a_release_cannot_do_is_named(load, name, spec, error, named):
    with pytest.raises(error, match=named):
        load(name, **spec)


@pytest.mark.parametrize(("asked", "runs"), [("auto", "float16"), ("bfloat16", "bfloat16")])
def test_the_reported_dtype_is_the_one_that_runs(load, asked, runs):
    llm = load("1.2", dtype=asked)
    assert llm.info.precision == Precision(runs)
    assert str(native(llm).network.dtype) == f"torch.{runs}"


def test_a_quantised_checkpoint_sets_the_precision(load, pythia, tmp_path):
    folder = variant(pythia, tmp_path / "fp8", hf_quant_config=FP8)
    for stated in (None, "fp8"):
        precision = load("1.2", folder, quantization=stated).info.precision
        assert precision == Precision("float32", "fp8", "fp8")
    with pytest.raises(ConfigError, match="has quantization=fp8"):
        load("1.2", folder, quantization="nvfp4")
    with pytest.raises(ConfigError, match="has kv_cache_dtype=fp8"):
        load("1.2", folder, kv_cache_dtype="float32")


@pytest.mark.parametrize("name", RELEASES)
def test_speculation_stays_on_and_the_evidence_steps_down(load, name):
    llm = load(name, options=MTP)
    assert native(llm).args.speculative_config.decoding_type == "MTP"
    assert llm.info.best_logprobs(5) is None
    with pytest.raises(Unsupported, match="One-model speculation"):
        run(llm, logprobs=0)
    assert_greedy(llm, run(llm))


def test_ngram_speculation_keeps_its_logprobs(load):
    llm = load(
        "1.2", options={"speculative_config": {"decoding_type": "NGram", "max_draft_len": 3}}
    )
    assert llm.info.best_logprobs(5) == 5


@pytest.mark.parametrize(
    ("name", "options"),
    [("1.0", {"enable_trtllm_sampler": True}), ("1.2", {"sampler_type": "TRTLLMSampler"})],
)
def test_the_cpp_sampler_adds_settings_and_logprobs_stay_raw(load, name, options):
    llm = load(name, options=options)
    assert llm.info.max_logprobs == 0
    output = run(llm, temperature=3.0, seed=1, repetition_penalty=2.0, logprobs=0)
    assert_scores(llm, output.logprobs, true_rows(llm, output), output.token_ids, 0)


def test_combinations_that_a_sampler_ignores_are_refused(load):
    mixed = load("1.0", options={"enable_mixed_sampler": True})
    assert {"top_k", "top_p", "temperature"} & set(mixed.info.features) == {"top_k", "top_p"}
    with pytest.raises(Unsupported, match="top_k together with top_p"):
        run(mixed, top_k=5, top_p=0.5)
    with pytest.raises(Unsupported, match="set max_beam_width to 2"):
        run(load("1.2", max_beam_width=3), beam_width=2)


@pytest.mark.parametrize("name", ["1.0", "1.3"])
def test_every_end_token_of_the_model_ends_a_text(load, pythia, tmp_path, name):
    tokens = run(load(name)).token_ids
    ends = {"eos_token_id": [0, tokens[2]]}
    llm = load(name, variant(pythia, tmp_path / "two-ends", generation_config=ends))
    ended, endless = llm.generate([ask(logprobs=0), ask(ignore_eos=True, stop_words=["zebra"])])
    assert (ended.token_ids, ended.finish_reason) == (tokens[:3], "stop")
    assert ended.text == llm.decode(tokens[:2])
    assert endless.token_ids == tokens


def test_text_is_read_by_the_engines_own_tokenizer(load, monkeypatch):
    llm = load("1.2")
    encode = native(llm).tokenizer.encode
    monkeypatch.setattr(native(llm).tokenizer, "encode", lambda *a, **k: [0, *encode(*a, **k)])
    assert run(llm).prompt_token_ids == (0, *llm.encode(STORY))


def test_a_silently_shortened_output_is_an_error(load):
    llm = load("1.2")
    native(llm).max_seq_len = len(llm.encode(STORY)) + 2
    with pytest.raises(EngineError, match="gave 2 of 5 tokens"):
        run(llm)


def test_missing_rows_of_context_logits_are_an_error(load):
    llm = load("1.3", options={"kv_cache_config": {"enable_block_reuse": False}})
    native(llm).cache.reuses = True
    run(llm, [7] * 40, max_new_tokens=1)
    with pytest.raises(EngineError, match="misaligned"):
        run(llm, [7] * 40, max_new_tokens=1, prompt_logprobs=0)


@pytest.mark.parametrize("name", ["1.0", "1.2"])
def test_a_prompt_beyond_max_num_tokens_names_the_limit(load, name):
    llm = load(name, max_num_tokens=16)
    with pytest.raises(ConfigError, match="max_num_tokens"):
        llm.generate([ask(), ask([7] * 17)])
    assert not native(llm).pending


def test_an_engine_that_dies_in_the_probe_does_not_pass_for_a_weaker_one(load, monkeypatch):
    monkeypatch.setattr(
        "pytest_trtllm.backends.tensorrt_llm.samplers.speculates_in_one_model", lambda _: False
    )
    with pytest.raises(EngineError, match="MTPSampler"):
        load("1.2", options=MTP)


def test_usage_statistics_are_off_and_the_users_log_level_stands(load, monkeypatch):
    monkeypatch.delenv("TRTLLM_NO_USAGE_STATS", raising=False)
    monkeypatch.setenv("TLLM_LOG_LEVEL", "DEBUG")
    load("1.3")
    assert (os.environ["TRTLLM_NO_USAGE_STATS"], os.environ["TLLM_LOG_LEVEL"]) == ("1", "DEBUG")


@pytest.fixture(scope="module")
def llama(tmp_path_factory, smollm):
    return truth.write_llama(tmp_path_factory.mktemp("llama"), smollm)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"use_dora": True}, "ignore use_dora"),
        ({"alpha_pattern": {"q_proj": 4}}, "ignore alpha_pattern"),
        ({"modules_to_save": ["lm_head"]}, "ignore modules_to_save"),
        ({"init_lora_weights": "pissa"}, "ignore init_lora_weights=pissa"),
        ({"bias": "all"}, "ignore bias"),
        ({"rank_pattern": {"q_proj": 32}}, "raise lora.max_rank to 32"),
        ({"targets": ("q_proj", "down_proj"), "target_modules": "all-linear"}, "skip down_proj"),
    ],
)
def test_an_adapter_that_would_be_served_wrongly_is_refused(load, llama, tmp_path, change, named):
    llm = load("1.2", llama, lora={"max_rank": 8, "targets": ["q_proj", "v_proj"]})
    truth.write_adapter(tmp_path / "adapter", llama, 0, **{"targets": ("q_proj",), **change})
    with pytest.raises(Unsupported, match=named):
        run(llm, adapter=Adapter(tmp_path / "adapter"))


def test_an_adapter_for_experts_is_not_served_as_one_for_a_dense_mlp(load, llama, tmp_path):
    truth.write_adapter(tmp_path / "adapter", llama, 0, targets=("up_proj",))
    path = tmp_path / "adapter" / "adapter_model.safetensors"
    save_file({k.replace(".mlp.", ".mlp.experts.0."): v for k, v in load_file(path).items()}, path)
    with pytest.raises(Unsupported, match="experts of a mixture"):
        run(load("1.4", llama, lora={}), adapter=Adapter(path.parent))


def test_a_nemo_adapter_whose_alpha_would_be_dropped_is_refused(load, llama, tmp_path):
    config = b"peft: {lora_tuning: {adapter_dim: 8, alpha: 16}}"
    member = tarfile.TarInfo("./model_config.yaml")
    member.size = len(config)
    with tarfile.open(tmp_path / "a.nemo", "w") as archive:
        archive.addfile(member, io.BytesIO(config))
    for source, named in (("nemo", "ignore alpha"), ("hf", "set lora.source to 'nemo'")):
        with pytest.raises(Unsupported, match=named):
            run(load("1.2", llama, lora={"source": source}), adapter=Adapter(tmp_path / "a.nemo"))


def test_the_stand_in_has_no_name_that_1_3_lacks(release, shared):
    names = json.loads((shared / "tensorrt-llm" / "api.json").read_text())["releases"]["1.3"]
    release("1.3")
    package = importlib.import_module("tensorrt_llm")
    args = package.llmapi.llm_args
    for listed, found in (
        ("llm_kwargs_pytorch", args.TorchLlmArgs.model_fields),
        ("kv_cache_config", args.KvCacheConfig.model_fields),
        ("cuda_graph_config", args.CudaGraphConfig.model_fields),
        ("sampling_params", [field.name for field in fields(package.SamplingParams)]),
    ):
        assert set(found) <= set(names[listed]["names"])
