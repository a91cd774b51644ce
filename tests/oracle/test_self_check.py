"""The oracle's checks of itself, with faults planted in the library."""

import json

import pytest
import torch
from transformers import AutoConfig
from transformers.models.llama import modeling_llama

from pytest_trtllm.backends.oracle import offloading
from pytest_trtllm.backends.oracle.backend import OracleBackend
from pytest_trtllm.backends.oracle.self_check import computation, settings, tokenization
from pytest_trtllm.backends.tokenizer import Tokenizer
from tests.support import models

from .conftest import TINY, edit_json, with_random_weights

pytestmark = pytest.mark.slow
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}


def verdict(folder):
    return OracleBackend(models.deployment(folder)).check_itself()


@pytest.mark.parametrize("model", ["pythia", "t5"])
def test_trained_models_are_accepted(request, model):
    assert verdict(request.getfixturevalue(model)) is None


def test_a_model_that_amplifies_rounding_gets_a_wider_limit(pythia, monkeypatch):
    """Rounding alone moves pythia-14m a hundred times as far as most models."""
    monkeypatch.setattr(computation, "TOLERANCE", 1e-5)
    assert verdict(pythia) is None


def test_longrope_is_checked_within_one_regime(tmp_path):
    factors = {"type": "longrope", "short_factor": [1.0] * 16, "long_factor": [9.0] * 16}
    config = {"model_type": "phi3", "original_max_position_embeddings": 22, "rope_scaling": factors}
    assert verdict(with_random_weights(tmp_path / "phi3", TINY | config)) is None


def test_an_attention_kernel_that_differs_is_named(tiny, monkeypatch):
    eager = modeling_llama.eager_attention_forward

    def scaled_wrongly(*arguments, scaling, **keywords):
        return eager(*arguments, scaling=1.02 * scaling, **keywords)

    monkeypatch.setattr(modeling_llama, "eager_attention_forward", scaled_wrongly)
    assert "eager attention" in verdict(tiny)


@pytest.mark.parametrize(
    ("way", "applies"),
    [
        ("decoding from the KV cache", lambda hidden: hidden.shape[1] == 1),
        ("a padded batch", lambda hidden: len(hidden) > 1),
    ],
)
def test_a_decode_or_a_batch_that_differs_is_named(tiny, monkeypatch, way, applies):
    forward = modeling_llama.LlamaMLP.forward

    def faulty(mlp, hidden):
        return forward(mlp, hidden) * (1.02 if applies(hidden) else 1)

    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", faulty)
    assert way in verdict(tiny)


def test_a_difference_that_other_tokens_do_not_show_is_a_routing_flip(tiny, monkeypatch):
    monkeypatch.setattr(computation, "distances", lambda *_, seed: {"a way": 0.0 if seed else 0.2})
    assert verdict(tiny) is None


def test_a_streamed_model_is_read_four_times(tiny, monkeypatch):
    monkeypatch.setattr(offloading, "_RESERVE_SHARE", 1e3)
    brought, bring = [], offloading.OffloadedModel._convert
    monkeypatch.setattr(
        offloading.OffloadedModel,
        "_convert",
        lambda held, layer: brought.append(layer) or bring(held, layer),
    )
    assert OracleBackend(models.deployment(tiny), memory=1).check_itself() is None
    layers = [layer for layer in brought if isinstance(layer, torch.nn.Module)]
    assert len(layers) == 4 * (TINY["num_hidden_layers"] + 1)


def misread_setting(folder, stored, **overrides):
    (folder / "config.json").write_text(json.dumps(stored))
    return settings.misread_setting(str(folder), AutoConfig.from_pretrained(folder, **overrides))


def test_a_setting_that_is_not_in_effect_is_named(tmp_path):
    stored = TINY | {"rms_norm_eps": 1e-5}
    assert misread_setting(tmp_path, stored) is None
    assert "rms_norm_eps to 1e-05" in misread_setting(tmp_path, stored, rms_norm_eps=1e-6)


def test_rope_scaling_that_is_added_to_a_newer_config_loses_its_base(tmp_path):
    """Model cards advise this edit for long contexts, and transformers 5 then takes 10,000."""
    assert misread_setting(tmp_path, TINY | {"rope_theta": 5e5, "rope_scaling": YARN}) is None
    newer = TINY | {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}
    assert misread_setting(tmp_path, newer) is None
    assert "rope_theta to 500000.0" in misread_setting(tmp_path, newer | {"rope_scaling": YARN})


def test_olmo3_has_the_files_base_in_every_type_of_layer(tmp_path):
    stored = TINY | {"model_type": "olmo3", "rope_theta": 1e6}
    (tmp_path / "config.json").write_text(json.dumps(stored))
    config = AutoConfig.from_pretrained(tmp_path)
    for base, is_right in ((5e5, False), (1e6, True)):
        config.rope_parameters["sliding_attention"]["rope_theta"] = base
        assert (settings.misread_setting(str(tmp_path), config) is None) is is_right


def test_saved_truncation_and_padding_are_no_difference(tiny):
    truncation = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    edit_json(tiny / "tokenizer.json", truncation=truncation)
    assert tokenization.misread_text(Tokenizer(str(tiny))) is None


def test_a_special_token_that_the_loaded_tokenizer_adds_is_a_difference(tiny):
    tokenizer = Tokenizer(str(tiny))
    tokenizer.raw.add_eos_token = True
    assert "<|end|>" in tokenization.misread_text(tokenizer)
    edit_json(tiny / "tokenizer_config.json", add_eos_token=True)
    assert tokenization.misread_text(tokenizer) is None
