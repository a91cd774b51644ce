import pytest

from pytest_trtllm.core.errors import ConfigError
from pytest_trtllm.core.precision import Precision
from pytest_trtllm.core.spec import LLMSpec
from pytest_trtllm.formats.checkpoints import with_checkpoint
from pytest_trtllm.formats.quant_config import fewest_bits


def group(bits, inputs=None):
    activations = inputs and {"type": "int", "num_bits": inputs}
    return {"weights": {"type": "int", "num_bits": bits}, "input_activations": activations}


def compressed(*groups):
    named = {f"group_{number}": one for number, one in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "config_groups": named}


def mixed(*recipes):
    layers = {f"layers.{number}": {"quant_algo": one} for number, one in enumerate(recipes)}
    return {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


def bits_of(folder):
    spec = with_checkpoint(LLMSpec("m"), folder)
    return fewest_bits(Precision("bfloat16", spec.quantization, spec.kv_cache_dtype), folder)


@pytest.mark.parametrize(
    ("weights", "cache", "bits"),
    [
        (None, None, 16),
        (None, "float16", 16),
        ("w8a16_gptq", None, 8),
        ("w4a16_gptq", "fp8", 4),
        ("fp8", "nvfp4", 4),
        (None, "q8_0", 8),
        ("q5_k_m", None, 5),
        ("gptq", None, None),
        ("mixed_precision", None, None),
        ("my_int4_export", None, None),
        ("fp8", "homemade", None),
    ],
)
def test_without_a_checkpoint_only_an_exact_name_has_a_width(tmp_path, weights, cache, bits):
    precision = Precision("bfloat16", weights, cache)
    assert fewest_bits(precision, None) == fewest_bits(precision, tmp_path) == bits


@pytest.mark.parametrize(
    ("config", "bits"),
    [
        ({"quant_method": "gptq", "bits": 8}, 8),
        ({"quant_method": "gptq", "bits": 3}, 3),
        ({"quant_method": "auto-round", "bits": 2}, 2),
        ({"quant_method": "bitsandbytes", "load_in_4bit": False, "load_in_8bit": True}, 8),
        ({"quant_method": "fp8"}, 8),
        ({"quant_method": "new4bit"}, None),
        ({"quant_method": "exl3", "bits": "some"}, None),
        (compressed(group(8), group(4)), 4),
        (compressed(group(8, inputs=4)), 4),
        (compressed(group(8), group(None)), None),
        (mixed("FP8", "FP8_BLOCK_SCALES", None), 8),
        (mixed("FP8", "NVFP4"), 4),
        (mixed("FP8", "FP6"), None),
        (mixed(), None),
    ],
)
def test_a_checkpoint_states_its_width(write, config, bits):
    assert bits_of(write("config.json", {"quantization_config": config}).parent) == bits


def test_a_mixed_engine_keeps_its_recipes_in_a_file_of_their_own(write):
    model = {"dtype": "float16", "quantization": {"quant_algo": "MIXED_PRECISION"}}
    folder = write("config.json", {"pretrained_config": model, "build_config": {}}).parent
    assert bits_of(folder) is None
    write("quant_cfg.json", mixed("FP8", "W4A16_AWQ"), folder)
    assert bits_of(folder) == 4


@pytest.mark.parametrize("said", [None, "int4", "w4a16", "compressed-tensors"])
def test_compressed_tensors_of_four_bits(shared, said):
    folder = shared / "cases/compressed-tensors-four-bits/checkpoint"
    spec = with_checkpoint(LLMSpec("m", quantization=said), folder)
    assert (spec.quantization, bits_of(folder)) == ("compressed-tensors", 4)


@pytest.mark.parametrize(
    ("groups", "said"),
    [([group(4)], "int8"), ([group(4, inputs=8)], "w4a16"), ([group(4), group(8)], "int4")],
)
def test_another_width_than_the_checkpoints_is_a_conflict(write, groups, said):
    folder = write("config.json", {"quantization_config": compressed(*groups)}).parent
    with pytest.raises(ConfigError, match=f"says quantization={said}, but"):
        with_checkpoint(LLMSpec("m", quantization=said), folder)
