"""Public files that other people wrote, each with every value that it should give."""

import json
import warnings

import pytest

from pytest_trtllm.core.deployment import ModelShape
from pytest_trtllm.core.spec import LLMSpec
from pytest_trtllm.formats import optimum
from pytest_trtllm.formats.checkpoints import with_checkpoint
from pytest_trtllm.formats.model_config import read_shape
from pytest_trtllm.formats.prompts import PromptRow, read_prompts
from pytest_trtllm.formats.specs import build_spec

POWERS = [1, 2, 4, 8, 16, 32, 64, 128, 256]
R1 = {
    "tp": 4,
    "ep": 4,
    "kv_cache_dtype": "fp8",
    "max_batch_size": 256,
    "max_num_tokens": 8448,
    "max_seq_len": 8448,
}
R1_OPTIONS = {
    "cuda_graph_config": {"enable_padding": True, "batch_sizes": POWERS},
    "print_iter_log": True,
}
OPTIONS = {
    "dynamo-2025-05-deepseek-r1.yaml": LLMSpec(
        "nvidia/DeepSeek-R1-FP4",
        **R1,
        options={
            **R1_OPTIONS,
            "enable_attention_dp": False,
            "kv_cache_config": {"free_gpu_memory_fraction": 0.85},
            "disable_overlap_scheduler": False,
        },
    ),
    "dynamo-2025-05-llama-8b.yaml": LLMSpec(
        "deepseek-ai/DeepSeek-R1-Distill-Llama-8B",
        max_batch_size=16,
        max_num_tokens=8192,
        trust_remote_code=True,
        options={
            "enable_attention_dp": False,
            "enable_chunked_prefill": True,
            "kv_cache_config": {"free_gpu_memory_fraction": 0.95},
            "disable_overlap_scheduler": False,
            "cuda_graph_config": {},
        },
    ),
    "dynamo-2025-06-deepseek-r1-mtp.yaml": LLMSpec(
        "m",
        **R1,
        options={
            **R1_OPTIONS,
            "enable_attention_dp": True,
            "kv_cache_config": {"free_gpu_memory_fraction": 0.3},
            "speculative_config": {"decoding_type": "MTP", "num_nextn_predict_layers": 1},
        },
    ),
    "dynamo-2026-03-gemma3-vswa.yaml": LLMSpec(
        "m", options={"kv_cache_config": {"max_attention_window": [512] * 5 + [32768]}}
    ),
    "dynamo-2026-03-gpt-oss-empty.yaml": LLMSpec("m"),
    "dynamo-2026-03-llama4-eagle.yml": LLMSpec(
        "m",
        tp=4,
        ep=4,
        max_batch_size=192,
        max_num_tokens=3072,
        options={
            "disable_overlap_scheduler": False,
            "speculative_config": {
                "decoding_type": "Eagle",
                "max_draft_len": 3,
                "speculative_model_dir": "nvidia/Llama-4-Maverick-17B-128E-Eagle3",
                "eagle3_one_model": True,
            },
            "kv_cache_config": {"free_gpu_memory_fraction": 0.2, "enable_block_reuse": False},
            "cuda_graph_config": {
                "enable_padding": True,
                "batch_sizes": [*range(1, 9), 16, 32, 48, 64, 128, 190, 191, 192],
            },
            "print_iter_log": True,
        },
    ),
    "gpu-recipes-qwen3-235b-fp8.yaml": LLMSpec(
        "m",
        tp=4,
        options={
            "moe_config": {"backend": "DEEPGEMM"},
            "print_iter_log": True,
            "cuda_graph_config": {"max_batch_size": 1762, "enable_padding": True},
            "torch_compile_config": {
                "capture_num_tokens": [*POWERS, *range(512, 3841, 256)],
                "enable_userbuffers": False,
                "max_num_streams": 2,
                "enable_piecewise_cuda_graph": True,
            },
            "enable_chunked_prefill": True,
            "kv_cache_config": {"enable_block_reuse": False, "free_gpu_memory_fraction": 0.9},
        },
    ),
    "trtllm-deepseek-r1-latency.yaml": LLMSpec(
        "m",
        tp=8,
        ep=2,
        max_batch_size=4,
        max_num_tokens=32768,
        trust_remote_code=True,
        options={
            "kv_cache_config": {"free_gpu_memory_fraction": 0.75},
            "moe_config": {"backend": "TRTLLM"},
            "cuda_graph_config": {},
            "speculative_config": {
                "decoding_type": "MTP",
                "num_nextn_predict_layers": 3,
                "use_relaxed_acceptance_for_thinking": True,
                "relaxed_topk": 10,
                "relaxed_delta": 0.6,
            },
        },
    ),
    "trtllm-gpt-oss-120b-throughput.yaml": LLMSpec(
        "m",
        tp=2,
        ep=2,
        max_batch_size=720,
        max_num_tokens=16384,
        trust_remote_code=True,
        options={
            "kv_cache_config": {"free_gpu_memory_fraction": 0.9},
            "enable_attention_dp": True,
            "cuda_graph_config": {"enable_padding": True, "max_batch_size": 720},
            "moe_config": {"backend": "TRTLLM"},
            "stream_interval": 20,
            "num_postprocess_workers": 4,
            "attention_dp_config": {
                "enable_balance": True,
                "batching_wait_iters": 50,
                "timeout_iters": 1,
            },
        },
    ),
}
# The fields besides the model and device, and the keys that are warned of.
OPTIMUM = {
    "examples/cuda_trt_llama.yaml": (
        {"no_weights": True, "max_batch_size": 4, "max_input_len": 64},
        ["device_ids=0", "max_new_tokens=32"],
    ),
    "test-configs/cuda_inference_tensorrt_llm.yaml": ({}, ["device_ids=0"]),
    "test-configs/cuda_inference_tensorrt_llm_pp.yaml": ({"pp": 2}, ["device_ids='0,1'"]),
    "test-configs/cuda_inference_tensorrt_llm_tp.yaml": ({"tp": 2}, ["device_ids='0,1'"]),
}
ENGINE_FIELDS = "dtype tp max_batch_size max_num_tokens max_input_len max_seq_len max_beam_width"
ENGINES = {
    "old-gpt-lora": ("float16", 1, 4, None, 512, 512 + 50, 1),
    "old-llama-tp4": ("float16", 4, 64, None, 4096, 4096 + 120, 1),
    "old-mistral-7b": ("float16", 1, 8, None, 2048, 2048 + 512, 1),
    "old-starcoder-tp2": ("float16", 2, 256, None, 2000, 2000 + 50, 1),
    "v0.11-gpt-lora": ("float16", 1, 4, 2048, 512, 562, 2),
    "v0.13-medusa-vicuna": ("float16", 1, 4, 8192, 1024, 2111, 1),
    "v1.2-llama-beam5": ("bfloat16", 1, 8, 1104, 128, 138, 5),
}
QUANTISED = {
    "DeepSeek-V4-Flash-NVFP4": {"quantization": "mixed_precision", "min_sm": 100},
    "Llama-3.1-70B-Instruct-FP8": {"quantization": "fp8", "kv_cache_dtype": "fp8"},
    "Qwen3-235B-A22B-NVFP4": {"quantization": "nvfp4", "kv_cache_dtype": "fp8"},
}
SHAPE_FIELDS = (
    "model_type layers hidden_size heads kv_heads head_dim vocab_size intermediate_size experts "
    "max_positions original_max_positions sliding_window"
)
# The shape, the end token, the dtype and the quantisation.
MODELS = {
    "DeepSeek-V3": (
        ("deepseek_v3", 61, 7168, 128, 128, 56, 129280, 18432, 256, 163840, 4096, None),
        (1, "bfloat16", "fp8_block_scales"),
    ),
    "Meta-Llama-3.1-70B": (
        ("llama", 80, 8192, 64, 8, 128, 128256, 28672, 0, 131072, 8192, None),
        (128001, "bfloat16", None),
    ),
    "Mixtral-8x7B-v0.1": (
        ("mixtral", 32, 4096, 32, 8, 128, 32000, 14336, 8, 32768, None, None),
        (2, "bfloat16", None),
    ),
    "Qwen3-0.6B": (
        ("qwen3", 28, 1024, 16, 8, 128, 151936, 3072, 0, 40960, None, None),
        (151645, "bfloat16", None),
    ),
    "Qwen3-VL-8B-Instruct": (
        ("qwen3_vl", 36, 4096, 32, 8, 128, 151936, 12288, 0, 262144, None, None),
        (151645, "bfloat16", None),
    ),
    "gpt-oss-20b": (
        ("gpt_oss", 24, 2880, 64, 8, 64, 201088, 2880, 32, 131072, 4096, 128),
        (200002, None, "mxfp4"),
    ),
}
DATASETS = {"in16_out40.json": (100, 16, 40)}


@pytest.fixture(scope="module")
def samples(shared):
    return shared / "formats"


@pytest.mark.parametrize(
    ("folder", "covered"),
    [
        ("llm-options", OPTIONS),
        ("engine-configs", ENGINES),
        ("quant-configs", QUANTISED),
        ("model-configs", MODELS),
        ("bench-datasets", DATASETS),
    ],
)
def test_every_sample_is_covered(samples, folder, covered):
    assert {path.name for path in (samples / folder).iterdir()} == set(covered)


@pytest.mark.filterwarnings("ignore:.* is not used")
def test_every_optimum_sample_is_covered_or_a_fragment_of_one(samples, monkeypatch):
    folder, read = samples / "optimum-benchmark", optimum.read_yaml_frozen
    seen = {folder / name for name in OPTIMUM}
    monkeypatch.setattr(optimum, "read_yaml_frozen", lambda path: seen.add(path) or read(path))
    for name in OPTIMUM:
        build_spec({"options": name}, folder)
    assert {path for path in folder.rglob("*") if path.is_file()} == seen


@pytest.mark.parametrize(("name", "expected"), OPTIONS.items(), ids=OPTIONS)
def test_llm_options(samples, name, expected):
    row = {"model": "m"} if expected.model == "m" else {}
    assert build_spec({**row, "options": name}, samples / "llm-options") == expected


@pytest.mark.parametrize("name", OPTIMUM)
def test_optimum_benchmark(samples, name):
    fields, unused = OPTIMUM[name]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        spec = build_spec({"options": name}, samples / "optimum-benchmark")
    assert spec == LLMSpec("TinyLlama/TinyLlama-1.1B-Chat-v1.0", device="cuda", **fields)
    assert [str(one.message).split(".yaml: ")[1].split()[0] for one in caught] == unused


@pytest.mark.parametrize("name", ENGINES)
def test_engines(samples, name):
    fields = dict(zip(ENGINE_FIELDS.split(), ENGINES[name], strict=True))
    expected, folder = LLMSpec("m", flow="engine", **fields), samples / "engine-configs" / name
    assert with_checkpoint(LLMSpec("m"), folder) == expected == with_checkpoint(expected, folder)


@pytest.mark.parametrize("name", QUANTISED)
def test_quantised_checkpoints(samples, name):
    expected, folder = LLMSpec("m", **QUANTISED[name]), samples / "quant-configs" / name
    assert with_checkpoint(LLMSpec("m"), folder) == expected == with_checkpoint(expected, folder)


@pytest.mark.parametrize("name", MODELS)
def test_models(samples, name):
    folder, (sizes, (end, dtype, quantization)) = samples / "model-configs" / name, MODELS[name]
    fields = dict(zip(SHAPE_FIELDS.split(), sizes, strict=True))
    assert read_shape(folder) == ModelShape(**fields, end_ids=(end,), dtype=dtype)
    assert with_checkpoint(LLMSpec("m"), folder) == LLMSpec("m", quantization=quantization)


@pytest.mark.parametrize("name", DATASETS)
def test_bench_datasets(samples, name):
    path, (count, read, written) = samples / "bench-datasets" / name, DATASETS[name]
    rows = read_prompts(path)
    ids = [json.loads(line)["input_ids"] for line in path.read_text().splitlines()]
    assert rows == [PromptRow(one, written) for one in ids]
    assert [len(row.prompt) for row in rows] == [read] * count
