import pytest

from pytest_trtllm.core.errors import ConfigError
from pytest_trtllm.core.frozen import changed_fields
from pytest_trtllm.core.spec import LLMSpec
from pytest_trtllm.formats.checkpoints import with_checkpoint
from pytest_trtllm.formats.model_config import read_shape

CONVERTED = {
    "architecture": "MixtralForCausalLM",
    "dtype": "bfloat16",
    "mapping": {"world_size": 8, "tp_size": 4, "pp_size": 2, "moe_ep_size": 2},
    "quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": None},
}
LAYOUT = {"flow": "engine", "dtype": "bfloat16", "quantization": "fp8", "tp": 4, "pp": 2, "ep": 2}
LIMITS = {
    "max_batch_size": 8,
    "max_num_tokens": 512,
    "max_input_len": 128,
    "max_seq_len": 256,
    "max_beam_width": 4,
}
SMALL = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "vocab_size": 99}


def engine(**build):
    return {"version": "1.0.0", "pretrained_config": CONVERTED, "build_config": LIMITS | build}


def filled(path, **given):
    """The fields that are set after reading the file's folder. A second reading changes nothing."""
    folder = path if path.is_dir() else path.parent
    spec = with_checkpoint(LLMSpec("m", **given), folder)
    assert with_checkpoint(spec, folder) == spec
    return {name: value for name, value in changed_fields(spec).items() if name != "model"}


def test_a_plain_folder_changes_nothing(write, tmp_path):
    given = {"tp": 2, "quantization": "int8"}
    assert filled(tmp_path, **given) == filled(write("config.json", SMALL), **given) == given


def test_a_converted_checkpoint_fixes_the_layout_but_no_limits(write):
    path = write("config.json", CONVERTED)
    assert filled(path, max_seq_len=9) == LAYOUT | {"max_seq_len": 9}


def test_an_engine_fixes_both_and_implies_no_fp8_cache(write):
    assert filled(write("config.json", engine())) == LAYOUT | LIMITS


def test_an_engine_runs_with_a_smaller_batch_or_fewer_beams(write):
    lower = {"max_batch_size": 2, "max_num_tokens": 256}
    found = filled(write("config.json", engine()), tp=4, max_beam_width=2, **lower)
    assert found == LAYOUT | LIMITS | lower


def test_an_engine_that_ignores_its_input_limit_takes_another(write):
    packed = engine(plugin_config={"remove_input_padding": True, "context_fmha": True})
    assert filled(write("config.json", packed), max_input_len=200)["max_input_len"] == 200


def test_an_engine_gets_its_own_switch_for_cuda_graphs(write):
    found = filled(write("config.json", engine()), options={"cuda_graph_config": None})
    assert found["options"] == {"extended_runtime_perf_knob_config": {"cuda_graph_mode": False}}


@pytest.mark.parametrize(
    ("name", "ours", "theirs"),
    [
        ("tp", 2, 4),
        ("pp", 4, 2),
        ("dtype", "float16", "bfloat16"),
        ("quantization", "nvfp4", "fp8"),
        ("kv_cache_dtype", "fp8", "bfloat16"),
        ("max_batch_size", 9, 8),
        ("max_num_tokens", 513, 512),
        ("max_input_len", 129, 128),
        ("max_seq_len", 255, 256),
        ("max_beam_width", 5, 4),
    ],
)
def test_disagreeing_with_an_engine_names_both_values(write, name, ours, theirs):
    path = write("config.json", engine())
    message = f"says {name}={ours}, but the engine in {path.parent} has {name}={theirs};"
    with pytest.raises(ConfigError, match=message):
        filled(path, **{name: ours})


def test_an_encoder_and_a_decoder_give_one_set_of_limits(write):
    folder = write("encoder/config.json", engine(max_batch_size=4, max_seq_len=128)).parents[1]
    with pytest.raises(ConfigError, match="decoder has no engine config"):
        filled(folder)
    write("decoder/config.json", engine(max_input_len=1, max_num_tokens=8), folder)
    assert filled(folder) == LAYOUT | LIMITS | {"max_batch_size": 4}
    other = engine() | {"pretrained_config": CONVERTED | {"dtype": "float16"}}
    write("decoder/config.json", other, folder)
    with pytest.raises(ConfigError, match="encoder has dtype=bfloat16 and the decoder dtype=fl"):
        filled(folder)


@pytest.mark.parametrize(
    ("mode", "weights", "cache"),
    [
        (2, "w8a16", None),
        (1, "w4a16", None),
        (1 + 32, "w4a16_awq", None),
        (2 + 4 + 8 + 64, "w8a8_sq_per_channel", "int8"),
        (256 + 128, "fp8", "fp8"),
    ],
)
def test_the_old_styles_quantisation_bits(write, mode, weights, cache):
    old = {"builder_config": {"precision": "float16", "quant_mode": mode, "pipeline_parallel": 2}}
    found = filled(write("config.json", old))
    assert (found["quantization"], found.get("kv_cache_dtype"), found["pp"]) == (weights, cache, 2)


@pytest.mark.parametrize(
    ("algo", "stated", "given", "weights", "cache"),
    [
        ("FP8", None, {}, "fp8", None),
        ("NVFP4", None, {}, "nvfp4", None),
        ("FP8", None, {"kv_cache_dtype": "auto"}, "fp8", "auto"),
        ("FP8", "FP8", {"kv_cache_dtype": "auto"}, "fp8", "auto"),
        ("NVFP4", None, {"kv_cache_dtype": "nvfp4"}, "nvfp4", "nvfp4"),
        ("FP8", None, {"backend": "openai"}, "fp8", None),
        ("W4A16_AWQ", None, {}, "w4a16_awq", None),
        ("fp8_pb_wo", None, {}, "fp8_block_scales", None),
        (None, "FP8", {}, None, "fp8"),
    ],
)
def test_hf_quant_config(write, algo, stated, given, weights, cache):
    config = {"quantization": {"quant_algo": algo, "kv_cache_quant_algo": stated}}
    path = write("hf_quant_config.json", config)
    write("config.json", {"quantization_config": {"quant_method": "loses"}}, path.parent)
    found = filled(path, **given)
    assert (found.get("quantization"), found.get("kv_cache_dtype")) == (weights, cache)


@pytest.mark.parametrize("name", ["quantization", "kv_cache_dtype"])
def test_disagreeing_with_a_quantised_checkpoint(write, name):
    config = {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}
    with pytest.raises(ConfigError, match=f"{name}=nvfp4, but .*hf_quant_config.json has {name}="):
        filled(write("hf_quant_config.json", config), **{name: "nvfp4"})


def compressed(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"g": {"weights": weights}}}


@pytest.mark.parametrize(
    ("config", "weights", "cache"),
    [
        ({"quant_method": "fp8"}, "fp8", None),
        ({"quant_method": "awq", "bits": 4}, "w4a16_awq", None),
        ({"quant_method": "gptq", "bits": 8}, "w8a16_gptq", None),
        ({"load_in_4bit": True}, "bitsandbytes", None),
        (
            compressed(type="float", num_bits=8, strategy="channel"),
            "fp8_per_channel_per_token",
            None,
        ),
        (compressed(type="int", num_bits=4, strategy="group"), "compressed-tensors", None),
        (
            {"quant_algo": "NVFP4", "kv_cache_scheme": {"type": "float", "num_bits": 8}},
            "nvfp4",
            "fp8",
        ),
    ],
)
def test_quantization_config(write, config, weights, cache):
    found = filled(write("config.json", {"quantization_config": config}))
    assert (found["quantization"], found.get("kv_cache_dtype")) == (weights, cache)


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        (
            "config.json",
            CONVERTED | {"mapping": {"world_size": 4, "tp_size": 2}},
            "world_size is 4",
        ),
        ("config.json", CONVERTED | {"mapping": [1]}, "mapping is .* JSON object"),
        ("config.json", engine(max_batch_size="8"), "max_batch_size is '8'"),
        ("config.json", {"builder_config": {}}, "dtype is None"),
        ("config.json", {"quantization_config": {"bits": 4}}, "no quant_method"),
        ("hf_quant_config.json", {"producer": {}}, "no quantization.quant_algo"),
        ("hf_quant_config.json", '{"quantization": {"quant_al', "cut off"),
    ],
)
def test_a_bad_file_is_named(write, name, config, message):
    with pytest.raises(ConfigError, match=f"{name}.*{message}"):
        filled(write(name, config))


def test_shapes_under_other_names(write):
    gpt2 = {"n_layer": 6, "n_embd": 768, "n_head": 12, "n_positions": 1024, "vocab_size": 9}
    path = write("config.json", gpt2 | {"multi_query": True, "eos_token_id": 2})
    write("generation_config.json", {"eos_token_id": [7, 2]}, path.parent)
    shape = read_shape(path.parent)
    assert (shape.layers, shape.heads, shape.kv_heads, shape.head_dim) == (6, 12, 1, 64)
    assert (shape.max_positions, shape.end_ids) == (1024, (2, 7))


def test_yarn_stretches_the_positions(write):
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    path = write("config.json", SMALL | {"max_position_embeddings": 32768, "rope_scaling": yarn})
    shape = read_shape(path.parent)
    assert (shape.max_positions, shape.original_max_positions) == (131072, 32768)


def test_a_text_model_may_leave_out_its_familys_sizes(write):
    inner = {"model_type": "gemma3_text", "hidden_size": 2560, "num_hidden_layers": 34}
    shape = read_shape(write("config.json", {"text_config": inner}).parent)
    assert (shape.heads, shape.kv_heads, shape.head_dim, shape.vocab_size) == (8, 4, 256, 262208)


@pytest.mark.parametrize(
    ("config", "message"),
    [(engine(), "give it as the checkpoint"), ({"r": 8}, "Hugging Face language model")],
)
def test_other_folders_have_no_shape(write, config, message):
    with pytest.raises(ConfigError, match=message):
        read_shape(write("config.json", config).parent)
