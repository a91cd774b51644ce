"""Each module's number format comes from the checkpoint's config, never from a name."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_trtllm.formats.quant_config import read_quant_config
from pytest_trtllm.formats.recipes import quantization_of

_LINEAR = "model.layers.3.mlp.experts.7.up_proj"


@pytest.mark.parametrize(
    ("folder", "module", "formats", "excluded"),
    [
        ("cases/compressed-tensors-four-bits/checkpoint", _LINEAR, "INT4 (1, 128) None", "lm_head"),
        ("formats/quant-configs/Llama-3.1-70B-Instruct-FP8", _LINEAR, "FP8 (0, 0) FP8", "lm_head"),
        (
            "formats/quant-configs/Qwen3-235B-A22B-NVFP4",
            "model.layers.1.mlp.gate_proj",
            "NVFP4 (1, 16) NVFP4",
            "model.layers.1.mlp.gate",
        ),
        (
            "formats/quant-configs/DeepSeek-V4-Flash-NVFP4",
            "layers.10.ffn.experts.3.w1",
            "NVFP4 (1, 16) NVFP4",
            None,
        ),
        ("formats/model-configs/DeepSeek-V3", _LINEAR, "FP8 (128, 128) FP8", None),
        (
            "formats/model-configs/gpt-oss-20b",
            _LINEAR,
            "MXFP4 (1, 32) None",
            "model.layers.3.self_attn.q_proj",
        ),
    ],
)
def test_published_configs(shared, folder, module, formats, excluded):
    quantization = read_quant_config(shared / folder).recipes
    recipe = quantization.recipes_of([module])[module]
    assert f"{recipe.weights} {recipe.weights.block} {recipe.inputs}" == formats
    assert not quantization.excluded.among([module])
    assert excluded is None or quantization.excluded.among([excluded]) == {excluded}


def test_gptq_changes_modules_by_pattern():
    dynamic = {r"+:.*\.3\..*": {"bits": 8}, "-:.*down_proj": {}}
    quantization = quantization_of({"quant_method": "gptq", "bits": 4, "dynamic": dynamic})
    modules = (_LINEAR, "model.layers.4.up_proj")
    recipes = quantization.recipes_of(modules)
    assert [recipes[module].weights.bits for module in modules] == [8, 4]
    assert quantization.excluded.among(["model.layers.4.mlp.down_proj"])


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"quant_method": "hqq"}, "hqq"),
        ({"quant_algo": "W4A8_QSERVE_PER_GROUP"}, "W4A8_QSERVE_PER_GROUP"),
        ({"quant_method": "awq", "bits": 4, "version": "gemv"}, "awq gemv"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "gptq marlin"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fp8 e5m2"),
    ],
)
def test_an_unknown_format_is_named(config, name):
    quantization = quantization_of(config)
    assert (quantization.unknown, quantization.recipes) == (f"the format {name}", ())


_KEYS = """bits group_size config_groups weights targets ignore dynamic quantized_layers quant_algo
    weight_block_size kv_cache_scheme transform_config exclude_modules format version"""
_VALUES = st.recursive(
    st.none() | st.integers(-1, 9) | st.sampled_from(["FP8", "re:(", "*", "pack-quantized"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(_KEYS.split()), inner, max_size=3)
    ),
)


@given(
    st.sampled_from(["compressed-tensors", "fp8", "mxfp4", "gptq", "awq"]),
    st.dictionaries(st.sampled_from(_KEYS.split()), _VALUES, max_size=4),
)
def test_any_config_is_read_or_named_as_unknown(method, config):
    quantization = quantization_of({"quant_method": method, **config})
    assert not (quantization.unknown and quantization.recipes)
    assert quantization.recipes_of([_LINEAR]).get(_LINEAR) in (None, *quantization.recipes)
