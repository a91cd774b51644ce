"""The LLM API's arguments and calls on the stand-in for TensorRT-LLM, and on mock servers.

The name LLM is not imported, as the plugin would then report on these tests.
"""

import importlib

import pytest

from pytest_trtllm import KvCacheConfig, LoraConfig, LoRARequest, SamplingParams, make_adapter
from pytest_trtllm.backends.standalone.llm_api import lora_config_class
from pytest_trtllm.backends.transformers import paging
from pytest_trtllm.core.errors import ConfigError, Unsupported
from pytest_trtllm.core.spec import LoraSlots
from pytest_trtllm.llmapi import llm as llm_api
from pytest_trtllm.llmapi.arguments import parse_arguments
from tests.standin.fixtures import load, native, phi, release  # noqa: F401
from tests.support import models
from tests.support.openai_fixtures import connect  # noqa: F401
from tests.support.openai_servers import SCRIPT, VLLM, Plain


@pytest.mark.parametrize("version", ["1.0", "1.3"])
def test_the_librarys_own_objects_reach_it_again(release, load, phi, tmp_path, version):  # noqa: F811
    release(version)
    llm_args = importlib.import_module("tensorrt_llm.llmapi.llm_args")
    path = make_adapter(tmp_path / "adapter", phi, targets=["qkv_proj"]).path
    cache = llm_args.KvCacheConfig(free_gpu_memory_fraction=0.4)
    cache.enable_block_reuse = False
    policy = llm_args.CapacitySchedulerPolicy.MAX_UTILIZATION
    keywords = {
        "kv_cache_config": cache,
        "cuda_graph_config": None,
        "speculative_config": None,
        "scheduler_config": {"capacity_scheduler_policy": policy},
        "lora_config": lora_config_class()(lora_dir=[path], max_lora_rank=8, max_loras=2),
    }
    arguments = parse_arguments(phi, [phi], keywords)
    engine = load(version, phi, **arguments.fields, options=arguments.options)
    loaded = native(engine).args
    assert loaded.kv_cache_config.model_dump() == cache.model_dump()
    assert loaded.cuda_graph_config is None
    assert loaded.scheduler_config.capacity_scheduler_policy == policy
    lora = loaded.lora_config
    assert (lora.lora_target_modules, lora.max_lora_rank, lora.max_loras) == (["attn_qkv"], 8, 2)

    params = importlib.import_module("tensorrt_llm").SamplingParams(max_tokens=5)
    request_class = importlib.import_module("tensorrt_llm.executor.request").LoRARequest
    adapters = [None, request_class("a", 0, path), request_class("b", 7, path)]
    outputs = llm_api.LLM.of(engine).generate(["The ferry"] * 3, params, lora_request=adapters)
    base, adapted, again = (output.outputs[0].token_ids for output in outputs)
    assert (len(base), base == adapted, adapted == again) == (5, False, True)
    assert len(engine._engine._adapters._ids) == 2


def test_nested_objects_keep_only_what_was_set(release):  # noqa: F811
    release("1.2")
    llm_args = importlib.import_module("tensorrt_llm.llmapi.llm_args")
    build = llm_args.BuildConfig(max_beam_width=3)
    build.plugin_config.tokens_per_block = 64
    keywords = {
        "backend": "tensorrt",
        "build_config": build,
        "quant_config": llm_args.QuantConfig(quant_algo=llm_args.QuantAlgo.FP8),
        "speculative_config": llm_args.DraftTargetDecodingConfig(max_draft_len=2),
    }
    arguments = parse_arguments("model", [], keywords)
    assert arguments.fields == {"flow": "engine", "max_beam_width": 3, "quantization": "fp8"}
    assert arguments.options == {
        "build_config": {"plugin_config": {"tokens_per_block": 64}},
        "speculative_config": {"max_draft_len": 2, "decoding_type": "Draft_Target"},
    }


def test_a_lora_config_becomes_slots():
    config = LoraConfig(lora_target_modules=["attn_q", "mlp_gate"], max_loras=1, max_cpu_loras=3)
    config.swap_gate_up_proj_lora_b_weight = False
    arguments = parse_arguments("model", [], {"lora_config": config, "load_format": "dummy"})
    slots = LoraSlots(targets=["k_proj", "q_proj", "up_proj", "v_proj"], gpu=1, cpu=3)
    assert arguments.fields == {"lora": slots, "no_weights": True}
    assert arguments.options == {"lora_config": {"swap_gate_up_proj_lora_b_weight": False}}


@pytest.mark.parametrize(
    ("keywords", "named"),
    [
        ({"tokenizer": "another"}, "tokenizer is 'another'"),
        ({"batched_logits_processor": print}, "batched_logits_processor"),
        ({"kv_cache_config": KvCacheConfig(hook=object())}, "kv_cache_config.hook"),
        ({"lora_config": LoraConfig(lora_target_modules=["attn_x"])}, "attn_x"),
        ({"lora_config": LoraConfig(lora_dir=["nowhere"])}, "nowhere"),
        ({"lora_config": {"trtllm_modules_to_hf_modules": {"mlp_gate": "gate_proj"}}}, "mlp_gate"),
    ],
)
def test_an_argument_that_would_be_dropped_is_refused_by_name(keywords, named):
    with pytest.raises((ConfigError, Unsupported), match=named):
        parse_arguments("model", [], keywords)


def test_the_embedded_engine_takes_only_the_switches_that_are_true_of_it(pythia):
    options = {"cuda_graph_config": None, "disable_overlap_scheduler": True}
    options["extended_runtime_perf_knob_config"] = {"cuda_graph_mode": False}
    options["kv_cache_config"] = {"free_gpu_memory_fraction": 0.5}
    model = models.engine(pythia, dtype="float32", options=options).engine.model
    for name, value in (("cuda_graph_config", {}), ("disable_overlap_scheduler", False)):
        with pytest.raises(Unsupported, match=f"cannot honour {name}"):
            models.engine(pythia, options={name: value})
    # A token takes 6 KiB: keys and values of 6 layers, 128 wide, in float32.
    settings = {"free_gpu_memory_fraction": 0.5, "max_tokens": 100}
    paging._check_memory(settings, model, free_bytes=200 * 6144)
    with pytest.raises(ConfigError, match="room for 99 tokens"):
        paging._check_memory(settings, model, free_bytes=199 * 6144)


def test_a_server_streams_stops_and_loads_each_id(connect, smollm, tmp_path):  # noqa: F811
    server = VLLM(smollm)
    server.adapter_routes = "/v1"
    path = make_adapter(tmp_path / "adapter", smollm, rank=1, targets=["q_proj"]).path
    server.add_adapter("preloaded", path)
    llm = llm_api.LLM.of(connect(server))
    future = llm.generate_async("Say", SamplingParams(stop=" The"), streaming=True)
    steps = [step.outputs[0] for step in future]
    assert [step.text for step in steps] == [llm.decode(step.token_ids) for step in steps]
    assert (steps[-1].text, steps[-1].stop_reason) == (" It is 世界.", " The")
    llm.generate(["Say"] * 3, lora_request=[LoRARequest("a", number, path) for number in range(3)])
    names = {body["model"] for body in server.bodies[-3:]}
    assert (len(names), "preloaded" in names) == (3, True)


def test_a_server_without_token_ids_gives_no_empty_ones(connect, smollm):  # noqa: F811
    llm = llm_api.LLM.of(connect(Plain(smollm)))
    [sequence] = llm.generate_async("Say", streaming=True).result().outputs
    assert sequence.text == SCRIPT
    with pytest.raises(Unsupported, match="token_ids"):
        _ = sequence.token_ids
    with pytest.raises(Unsupported, match="stop_token_ids"):
        llm.generate("Say", SamplingParams(stop_token_ids=[5]))
