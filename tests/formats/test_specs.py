from pathlib import Path

import pytest

from pytest_trtllm.core.errors import ConfigError
from pytest_trtllm.core.spec import LLMSpec
from pytest_trtllm.formats import text
from pytest_trtllm.formats.specs import build_spec

HERE = Path("/nowhere")


def spec_of(options, **row):
    return build_spec({"model": "org/m", "options": options, **row}, HERE)


def test_keys_have_common_spellings():
    row = {
        "Model": "m",
        "tensor_parallel_size": 4,
        "tp": 4,
        "pp-size": 2,
        "moe_expert_parallel_size": 2,
        "torch_dtype": "BF16",
        "quant_algo": "FP8",
        "checkpoint": None,
        "extra_llm_api_options": {"stream_interval": 2},
    }
    assert build_spec(row, HERE) == LLMSpec(
        "m", tp=4, pp=2, ep=2, dtype="bfloat16", quantization="fp8", options={"stream_interval": 2}
    )


def test_three_styles_of_one_configuration_share_an_engine():
    flat = {
        "use_cuda_graph": True,
        "cuda_graph_batch_sizes": [1, 2],
        "kv_cache_dtype": "fp8",
        "moe_backend": "TRTLLM",
        "autotuner_enabled": False,
    }
    cache = {"free_gpu_memory_fraction": 0.5}
    rest = {
        "cuda_graph_config": {"batch_sizes": [1, 2]},
        "moe_config": {"backend": "TRTLLM"},
        "enable_autotuner": False,
        "disable_overlap_scheduler": True,
        "kv_cache_config": cache,
    }
    old = {"pytorch_backend_config": {**flat, "enable_overlap_scheduler": False}}
    styles = (
        {**old, "kv_cache_config": cache},
        {**flat, "disable_overlap_scheduler": True, "kv_cache_free_gpu_memory_fraction": 0.5},
        {**rest, "kv_cache_config": {**cache, "dtype": "FP8"}},
    )
    expected = LLMSpec("org/m", kv_cache_dtype="fp8", options=rest)
    assert [spec_of(style) for style in styles] == [expected] * 3
    assert {spec_of(style).key for style in styles} == {expected.key}


@pytest.mark.parametrize(
    ("options", "fields"),
    [
        ({"use_cuda_graph": False, "cuda_graph_max_batch_size": 8}, {"cuda_graph_config": None}),
        ({"cuda_graph_config": None}, {"cuda_graph_config": None}),
        ({"cuda_graph_config": {}}, {"cuda_graph_config": {}}),
        ({"kv_cache_config": None, "tensor_parallel_size": None, "backend": None}, {}),
        ({"attention": "eager", "threads": 1, "fault": {"x": [1]}, "a.b": None}, None),
    ],
)
def test_what_stays_among_the_options(options, fields):
    assert spec_of(options) == LLMSpec("org/m", options=options if fields is None else fields)


def test_autodeploy_is_refused():
    with pytest.raises(ConfigError, match=r"AutoDeploy.*--trtllm-url"):
        spec_of({"backend": "_autodeploy"})


def test_engine_options_are_lifted():
    options = {
        "backend": "TensorRT",
        "max_batch_size": 8,
        "use_cuda_graph": True,
        "build_config": {"max_batch_size": 64, "max_seq_len": 512, "max_beam_width": 4},
        "quant_config": {
            "quant_algo": "W4A16_AWQ",
            "kv_cache_quant_algo": "INT8",
            "group_size": 64,
        },
    }
    assert spec_of(options) == LLMSpec(
        "org/m",
        flow="engine",
        quantization="w4a16_awq",
        kv_cache_dtype="int8",
        max_batch_size=8,
        max_seq_len=512,
        max_beam_width=4,
        options={
            "build_config": {"max_batch_size": 64},
            "quant_config": {"group_size": 64},
            "extended_runtime_perf_knob_config": {"cuda_graph_mode": True},
        },
    )


def test_another_spelling_or_auto_is_no_conflict():
    assert spec_of({"dtype": "half"}, dtype="float16").dtype == "float16"
    assert spec_of({"dtype": "auto"}, dtype="fp16").dtype == "float16"
    assert spec_of({"dtype": "bf16"}, dtype="auto").dtype == "bfloat16"
    assert spec_of({"kv_cache_config": {"dtype": "auto"}}).kv_cache_dtype == "auto"


def test_a_conflict_names_the_row_and_the_file(write):
    path = write("prod.yaml", "tensor_parallel_size: 4")
    with pytest.raises(ConfigError) as caught:
        spec_of(path, tp=2)
    assert str(caught.value) == (
        f"tp and tensor_parallel_size in {path} disagree: tp cannot be both 2 and 4; keep one"
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("- a", "give a mapping of LLM options"),
        ("tp_size: 2\nllm_api_args: {tensor_parallel_size: 4}", "tp_size and tensor_parallel_size"),
        ("kv_cache_dtype: fp8\nkv_cache_config: {dtype: nvfp4}", "both 'fp8' and 'nvfp4'"),
        ("use_cuda_graph: false\ncuda_graph_config: {}", "use_cuda_graph and cuda_graph_config"),
        ("enable_overlap_scheduler: true\ndisable_overlap_scheduler: true", "disagree"),
        ("use_cuda_graph: 'no'", "give true or false"),
        ("tensor_parallel_size: two", "tensor_parallel_size is 'two'"),
        ("kv_cache_config: 0.9", "give a mapping, indented"),
        ("backend: vllm", "unknown backend 'vllm'"),
        ("since: 2025-01-01", "since is datetime.date"),
        ("on: 1", "has the key True; put it in quotes"),
        ("tp: 2\nworld_size: 4", r"asks for 4 GPUs \(world_size\), but tp=2 x pp=1 is 2"),
        ("model_name: org/m-FP8", "set checkpoint: org/m-FP8"),
        ("backend: {world_size: 2, tp: 2, gpus_per_node: 8}", "gpus_per_node is 8 but world_size"),
        ("backend: {gpus_per_node: 2}", "asks for 2 GPUs"),
        ("backend: {max_input_len: 8, max_prompt_length: 9}", "max_input_len and max_prompt_len"),
        ("backend: {dtype: '${oc.env:DTYPE}'}", "only Hydra fills in"),
        ("defaults: [{backend: pytorch}]", "its backend is 'pytorch'"),
        ("defaults: [gone]", "cannot read .*gone.yaml"),
        ("defaults: [o]", "includes itself"),
        ("defaults: []\nhydra: {sweeper: {params: {backend.tp: '1,2'}}}", "varies backend.tp"),
    ],
)
def test_a_bad_file_is_named(write, content, message):
    path = write("o.yaml", content)
    with pytest.raises(ConfigError, match=message) as caught:
        spec_of(path)
    assert str(path) in str(caught.value)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"model": "m", "dtpye": "fp16"}, "Did you mean 'dtype'"),
        ({"tp": 2}, "no model is named"),
        ({"model": "m", "tp": 2, "tp_size": 4}, "tp and tp_size disagree"),
        ({"model": "m", "options": {"x": object()}}, "give a number, quoted text"),
        ({"model": "m", "flow": "engine", "options": {"backend": "pytorch"}}, "flow and backend"),
    ],
)
def test_a_bad_row_is_named(row, message):
    with pytest.raises(ConfigError, match=message):
        build_spec(row, HERE)


def test_a_files_model_may_be_the_checkpoint_or_a_local_copy():
    options = {"model_name": "nvidia/m-FP8", "model_path": None, "served_model_name": "prod"}
    expected = LLMSpec("org/m", checkpoint="/models/m-FP8")
    for style in (options, {"llm_api_args": options}):
        assert spec_of(style, checkpoint="/models/m-FP8") == expected


def test_paths_are_relative_to_the_file_that_names_them(write):
    base = write("local/config.json", {}).parents[1]
    write("sub/o.yaml", "model_name: org/m\nmodel_path: ./weights", base)
    assert build_spec({"options": "sub/o.yaml"}, base).model == str(base / "sub/weights")
    spec = build_spec({"model": "local", "checkpoint": "org/remote"}, base)
    assert (spec.model, spec.checkpoint) == (str(base / "local"), "org/remote")


def test_every_optimum_key_is_used_or_warned_of():
    backend = {
        "name": "tensorrt-llm",
        "tp": 2,
        "pp": 2,
        "world_size": 4,
        "gpus_per_node": 4,
        "dtype": "bfloat16",
        "use_fp8": True,
        "use_cuda_graph": False,
        "max_prompt_length": 128,
        "max_output_len": 256,
        "max_batch_size": 4,
        "max_new_tokens": 64,
        "optimization_level": 2,
        "model_kwargs": {"trust_remote_code": True},
        "processor": "org/tokenizer",
        "never_heard_of": 1,
    }
    expected = LLMSpec(
        "org/m",
        tp=2,
        pp=2,
        dtype="bfloat16",
        quantization="fp8",
        max_input_len=128,
        max_seq_len=256,
        max_batch_size=4,
        trust_remote_code=True,
        options={"cuda_graph_config": None, "tokenizer": "org/tokenizer", "never_heard_of": 1},
    )
    for options in ({"backend": backend}, backend):
        with pytest.warns(UserWarning, match="is not used") as caught:
            assert spec_of(options) == expected
        unused = [str(warning.message).split()[1] for warning in caught]
        assert unused == ["max_new_tokens=64", "optimization_level=2"]


@pytest.mark.parametrize(("order", "tp"), [("part", 4), ("part, _self_", 4), ("_self_, part", 2)])
def test_the_later_of_hydras_defaults_wins(write, order, tp):
    path = write("main.yaml", f"defaults: [{order}]\nbackend: {{tp: 4}}")
    write("part.yaml", "backend: {tp: 2, pp: 3}", path.parent)
    assert spec_of(path) == LLMSpec("org/m", tp=tp, pp=3)


def test_many_rows_parse_their_file_once(write, monkeypatch):
    path, reads, read = write("o.yaml", "use_cuda_graph: true"), [], text.read_text
    monkeypatch.setattr(
        text, "read_text", lambda path, most: reads.append(path) or read(path, most)
    )
    assert len({spec_of(path, max_batch_size=n) for n in range(1, 51)}) == 50
    assert reads == [path]
