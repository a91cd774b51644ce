"""A checkpoint fails if its config.json or tokenizer.json would make an engine behave otherwise."""

import io
import json
import shutil

import numpy as np
import pytest
import tokenizers
import transformers
from safetensors.numpy import save_file

from pytest_trtllm import LLMSpec
from pytest_trtllm.backends.loaded_config import loaded_configs
from pytest_trtllm.core.settings import Settings
from pytest_trtllm.formats.config_changes import config_changes, engine_config_changes
from pytest_trtllm.runner.session import Session

LLAMA3 = {
    "rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
    "original_max_position_embeddings": 256,
}  # fmt: skip
MODEL = {
    "architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": 2,
    "hidden_size": 64, "num_attention_heads": 4, "vocab_size": 256, "hidden_act": "silu",
    "max_position_embeddings": 2048, "rms_norm_eps": 1e-5, "rope_theta": 500000.0,
    "rope_scaling": LLAMA3, "tie_word_embeddings": True, "torch_dtype": "bfloat16",
}  # fmt: skip
ABSENT = object()


def write(folder, changes, tensor="model.embed_tokens.weight"):
    folder.mkdir()
    config = {key: value for key, value in (MODEL | changes).items() if value is not ABSENT}
    (folder / "config.json").write_text(json.dumps(config))
    save_file({tensor: np.zeros((2, 2), np.float32)}, folder / "model.safetensors")
    return folder


def changed_keys(model, checkpoint):
    configs = loaded_configs([str(model), str(checkpoint)], trusted=False)
    return [change.key for change in config_changes(*configs)]


def differences(model, checkpoint, **fields):
    session = Session(Settings(), io.StringIO())
    spec = LLMSpec(str(model), checkpoint=str(checkpoint), backend="transformers", **fields)
    return session.checkpoints.differences(session.resolver.deployment(spec))


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"max_position_embeddings": 512}, "max_position_embeddings"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rms_norm_eps": ABSENT}, "rms_norm_eps"),
        ({"rope_theta": ABSENT}, "rope_parameters.rope_theta"),
        ({"rope_scaling": LLAMA3 | {"factor": 8.0}}, "rope_parameters.factor"),
        ({"rope_scaling": None}, "rope_parameters.rope_type"),
        ({"sliding_window": 128}, "sliding_window"),
        ({"attention_bias": True}, "attention_bias"),
        ({"architectures": ["MistralForCausalLM"]}, "architectures"),
    ],
)
def test_a_change_of_behaviour_is_named(tmp_path, changes, key):
    assert key in changed_keys(write(tmp_path / "a", {}), write(tmp_path / "b", changes))


@pytest.mark.parametrize(
    "changes",
    [
        {
            "torch_dtype": ABSENT,
            "dtype": "float16",
            "transformers_version": "9",
            "use_cache": False,
        },
        {"quantization_config": {"quant_method": "fp8"}, "pad_token_id": 3, "unsloth_fixed": True},
        {"head_dim": 16, "mlp_bias": False, "num_key_value_heads": 4, "sliding_window": None},
        {"hidden_act": ABSENT, "attention_dropout": 0.1, "a_tools_remark": "calibrated"},
        {"rope_theta": ABSENT, "rope_scaling": ABSENT}
        | {"rope_parameters": LLAMA3 | {"rope_theta": 500000}},
    ],
)
def test_another_spelling_of_the_same_model_is_no_change(tmp_path, changes):
    assert changed_keys(write(tmp_path / "a", {}), write(tmp_path / "b", changes)) == []


def test_real_configs_saved_again_by_transformers_are_unchanged(shared, tmp_path):
    folders = sorted((shared / "formats/model-configs").iterdir())
    for folder in folders:
        transformers.AutoConfig.from_pretrained(folder).save_pretrained(tmp_path / folder.name)
        assert changed_keys(folder, tmp_path / folder.name) == []
    assert folders


@pytest.mark.parametrize(
    ("changes", "keys"),
    [
        ({"max_position_embeddings": 128}, []),
        ({"rotary_base": 10000}, ["rotary_base"]),
        ({"rotary_scaling": None}, ["rotary_scaling"]),
        ({"rotary_scaling": LLAMA3 | {"factor": 8}}, ["rotary_scaling.factor"]),
        ({"norm_epsilon": 1e-6}, ["norm_epsilon"]),
    ],
)
def test_a_built_engine_may_differ_only_in_its_limits(changes, keys):
    converted = {"rotary_base": 500000, "rotary_scaling": LLAMA3, "norm_epsilon": 1e-5} | changes
    engine = {"pretrained_config": converted, "build_config": {"max_seq_len": 128}}
    assert [change.key for change in engine_config_changes(MODEL, engine)] == keys


@pytest.mark.slow
def test_untying_needs_an_output_head_to_load(tmp_path):
    model, untied = write(tmp_path / "model", {}), {"tie_word_embeddings": False}
    assert differences(model, write(tmp_path / "with", untied, "lm_head.weight")) == []
    [finding] = differences(model, write(tmp_path / "without", untied))
    assert (finding.rule, "tie_word_embeddings" in finding.summary) == ("config-differs", True)


@pytest.mark.slow
def test_a_cut_context_fails_every_suite_unless_the_row_says_derived(project):
    model = write(project.folder / "model", {})
    export = write(project.folder / "export", {"max_position_embeddings": 512})
    flags = ("--trtllm-model=model", "--trtllm-checkpoint=export", "--trtllm-suites=drift,long")
    accept = ("--trtllm-record", "--trtllm-accept", "--trtllm-accept-reason=fine")
    outcome = project.run(*flags, *accept, "--trtllm-backend=transformers")
    assert (outcome.code, {*outcome.statuses}) == (1, {"regression"}), outcome
    for result in outcome.results:
        assert [finding["rule"] for finding in result["data"]["findings"]] == ["config-differs"]
    assert "max_position_embeddings is 512 where the model has 2048" in outcome.text
    assert differences(model, export, derived=True) == []


@pytest.mark.parametrize("setting", ["truncation", "padding"])
def test_a_length_saved_in_the_tokenizer_is_named(tmp_path, pythia, setting):
    export = shutil.copytree(pythia, tmp_path / "export")
    saved = tokenizers.Tokenizer.from_file(str(export / "tokenizer.json"))
    if setting == "truncation":
        saved.enable_truncation(16)
    else:
        saved.enable_padding(length=16)
    saved.save(str(export / "tokenizer.json"))
    [finding] = differences(pythia, export)
    assert finding.summary.endswith("see tokenizer.json")
    assert f"`{setting}`" in finding.details[0]
