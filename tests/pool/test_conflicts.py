from dataclasses import replace

import pytest

from pytest_trtllm.core.deployment import Gpu, ModelShape, RequiredLengths
from pytest_trtllm.core.errors import ConfigError, Unavailable
from pytest_trtllm.core.spec import LLMSpec
from pytest_trtllm.pool.conflicts import check_layout, check_lengths
from pytest_trtllm.pool.placement import for_engine

DENSE = ModelShape(
    model_type="llama",
    layers=30,
    hidden_size=768,
    heads=12,
    kv_heads=2,
    head_dim=64,
    vocab_size=100,
    intermediate_size=1536,
    max_positions=1024,
)
MOE = replace(DENSE, heads=16, experts=6)
SEQ2SEQ = replace(DENSE, encoder_decoder=True)
CHUNKED = {"enable_chunked_prefill": True}


def gpus(*sms, memory=80.0):
    return [Gpu(id=str(n), name="card", memory=memory, sm=sm) for n, sm in enumerate(sms)]


@pytest.mark.parametrize(
    ("shape", "allowed", "refused", "message"),
    [
        (DENSE, {"tp": 4}, {"tp": 5}, "12 attention heads; use 1, 2, 4, 6 or 12$"),
        (DENSE, {"tp": 6}, {"tp": 3}, "2 KV heads.*use 1, 2, 4, 6 or 12$"),
        (replace(DENSE, intermediate_size=1000), {"tp": 4}, {"tp": 6}, "1000; use 1, 2 or 4$"),
        (DENSE, {"pp": 7}, {"pp": 31}, "30 layers; use at most 30"),
        (DENSE, {"pp": 30}, {"pp": 3, "no_weights": True, "layers": 2}, "at most 2"),
        (DENSE, {"tp": 2}, {"tp": 2, "ep": 2}, "has none; leave ep out"),
        (MOE, {"tp": 4, "ep": 2}, {"tp": 4, "ep": 4}, "6 experts; with tp=4, use 1 or 2$"),
        (MOE, {"tp": 3, "options": {"enable_attention_dp": True}}, {"tp": 3}, "16 attention heads"),
        (
            MOE,
            {"tp": 4, "ep": 2, "options": {"moe_tensor_parallel_size": 2}},
            {"tp": 4, "ep": 2, "options": {"moe_tensor_parallel_size": 4}},
            "set it to 2",
        ),
        (
            DENSE,
            {"options": {"context_parallel_size": 1}},
            {"options": {"context_parallel_size": 2}},
            "needs more GPUs",
        ),
    ],
)
def test_layouts(shape, allowed, refused, message):
    check_layout(LLMSpec("m", **allowed), shape)
    with pytest.raises(ConfigError, match=message):
        check_layout(LLMSpec("m", **refused), shape)


@pytest.mark.parametrize(
    ("shape", "fields", "longest", "message"),
    [
        (DENSE, {}, 1004, "output has 1025 tokens, but m's number of positions is 1024"),
        (DENSE, {"max_seq_len": 120}, 100, "has 121 tokens, but max_seq_len is 120"),
        (DENSE, {"max_num_tokens": 100}, 100, "max_num_tokens is 100.*enable_chunked_prefill"),
        (DENSE, {"max_num_tokens": 100, "options": CHUNKED}, 1004, "positions"),
        (DENSE, {"max_num_tokens": 100, "backend": "transformers"}, 1004, "positions"),
        (DENSE, {"max_input_len": 100}, 1004, "positions"),
        (DENSE, {"max_input_len": 100, "flow": "engine"}, 100, "101 tokens, but max_input_len"),
        (DENSE, {"max_input_len": 100, "flow": "engine", "options": CHUNKED}, 1004, "positions"),
        (DENSE, {"max_input_len": 100, "backend": "transformers"}, 100, "max_input_len is 100"),
        (SEQ2SEQ, {}, 1024, "prompt has 1025 tokens, but m's number of positions"),
        (SEQ2SEQ, {"max_seq_len": 100}, 100, "prompt has 101 tokens, but max_seq_len"),
        (SEQ2SEQ, {"max_seq_len": 21, "flow": "engine"}, 1024, "positions"),
        (SEQ2SEQ, {"max_num_tokens": 100, "options": CHUNKED}, 100, "max_num_tokens is 100"),
    ],
)
def test_the_longest_prompt_passes_and_one_token_more_is_refused(shape, fields, longest, message):
    spec = LLMSpec("m", **fields)
    check_lengths(spec, shape, RequiredLengths.of([(5, 20), (longest, 20)]))
    with pytest.raises(ConfigError, match=message):
        check_lengths(spec, shape, RequiredLengths.of([(5, 20), (longest + 1, 20)]))


def test_a_decoder_engine_counts_its_start_token():
    spec = LLMSpec("m", flow="engine", max_seq_len=20)
    with pytest.raises(ConfigError, match="output has 21 tokens, but max_seq_len is 20"):
        check_lengths(spec, SEQ2SEQ, RequiredLengths.of([(500, 20)]))


@pytest.mark.parametrize(
    ("fields", "enough", "lacking", "message"),
    [
        ({}, gpus(80), [], "needs 1 GPU, and this run has none"),
        ({"tp": 2, "pp": 2}, gpus(*[90] * 4), gpus(90, 90), "4 GPUs for tp=2 x pp=2, .* has 2"),
        ({"min_gpu_memory": 80}, gpus(90), gpus(90, memory=39.5), "80 GiB, .* has 39.5 GiB"),
        ({"min_sm": 90, "tp": 2}, gpus(80, 90, 90), gpus(80, 90), "SM 90 or later.*only 1 fit"),
        ({"quantization": "FP8"}, gpus(89), gpus(86), "fp8 weights .SM 89 or later., .* SM 86"),
        ({"quantization": "nvfp4"}, gpus(120), gpus(90), "nvfp4 weights"),
        ({"quantization": "fp8_block_scales"}, gpus(100), gpus(120), "but not 120"),
        ({"quantization": "mxfp4"}, gpus(90), gpus(89), "mxfp4"),
        ({"kv_cache_dtype": "nvfp4"}, gpus(103), gpus(120), "nvfp4 KV caches"),
        ({"backend": "transformers", "device": "cuda"}, gpus(75), [], "has none"),
        ({"backend": "transformers", "tp": 2}, [], gpus(90), "needs 2 GPUs"),
        ({"backend": "transformers", "min_gpu_memory": 8}, gpus(90), [], "has none"),
    ],
)
def test_hardware(fields, enough, lacking, message):
    spec = LLMSpec("m", **fields)
    for_engine(spec, enough, False)
    with pytest.raises(Unavailable, match=message):
        for_engine(spec, lacking, False)


@pytest.mark.parametrize(
    "change",
    [
        {"backend": "transformers", "tp": 1},
        {"backend": "transformers", "device": "cpu"},
        {"backend": "openai", "url": "http://localhost:1", "min_sm": 100},
        {"quantization": "a_recipe_of_next_year", "tp": 1},
    ],
)
def test_what_does_not_run_in_its_kernels_is_not_held_to_them(change):
    spec = LLMSpec("m", tp=8, quantization="nvfp4")
    with pytest.raises(Unavailable):
        for_engine(spec, gpus(80), False)
    for_engine(replace(spec, **change), gpus(80), False)
