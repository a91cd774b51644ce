import io
import json
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

from pytest_trtllm.core.errors import ConfigError
from pytest_trtllm.formats.adapters import read_settings
from pytest_trtllm.store.adapters import make_adapter
from pytest_trtllm.store.fingerprints import Fingerprints

KQV = "model.layers.1.self_attention.adapter_layer.lora_kqv_adapter"


def test_the_bytes_are_fixed_as_references_are_keyed_by_them(pythia, tmp_path):
    def made(name, **settings):
        path = Path(make_adapter(tmp_path / name, pythia, **settings).path)
        return Fingerprints(tmp_path).adapter(path)

    assert [made("a"), made("a.nemo")] == ["c11d9932535e1146", "814964b075c9281d"]
    assert made("b", seed=1) != made("a")


def test_making_one_imports_no_torch(pythia, tmp_path):
    code = (
        "import sys; from pytest_trtllm.store.adapters import make_adapter\n"
        "import pytest_trtllm.tasks.lora.suite\n"
        "for name in 'a', 'a.nemo': make_adapter(name, sys.argv[1])\n"
        "assert not {'torch', 'transformers', 'peft'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, pythia], cwd=tmp_path, check=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "a.nemo"]


def test_an_archive_is_what_tensorrt_llm_reads_with_grouped_queries(smollm, tmp_path):
    adapter = make_adapter(tmp_path / "a.nemo", smollm, rank=4, alpha=32)
    with tarfile.open(adapter.path) as archive:
        config = yaml.safe_load(archive.extractfile("model_config.yaml"))
        data = archive.extractfile("model_weights.ckpt").read()
    weights = torch.load(io.BytesIO(data), weights_only=True)
    assert len(weights) == 2 * 30
    assert weights[f"{KQV}.linear_in.weight"].shape == (4, 576)
    assert weights[f"{KQV}.linear_out.weight"].shape == (576 + 2 * 3 * 64, 4)
    assert config["num_query_groups"] == 3
    settings = read_settings(adapter)
    assert (settings.rank, settings.alpha) == (4, 4)


@pytest.mark.parametrize("alpha", [2, 64])
def test_the_change_is_in_proportion_to_the_weight_whatever_the_alpha(tiny, tmp_path, alpha):
    made = load_file(
        make_adapter(tmp_path, tiny("llama"), alpha=alpha).path + "/adapter_model.safetensors"
    )
    name = "model.layers.0.mlp.down_proj"
    down, up = (made[f"base_model.model.{name}.lora_{half}.weight"].float() for half in "AB")
    weight = load_file(tiny("llama") / "model.safetensors")[f"{name}.weight"].float()
    assert (alpha / 8 * up @ down).std() / weight.abs().median() == pytest.approx(0.5, rel=0.2)


def test_targets_limit_the_modules(tiny, tmp_path):
    adapter = make_adapter(tmp_path, tiny("phi3"), targets=["qkv_proj", "gate_up_proj"], rank=2)
    assert read_settings(adapter).targets == ("gate_up_proj", "qkv_proj")
    assert json.loads((tmp_path / "adapter_config.json").read_text())["r"] == 2


@pytest.mark.parametrize("name", ["a", "a.nemo"])
def test_it_is_made_again_but_never_written_over(tiny, tmp_path, name):
    path, prints = tmp_path / name, Fingerprints(tmp_path.parent)
    assert make_adapter(path, tiny("llama")) == make_adapter(path, tiny("llama"))
    before = prints.adapter(path)
    with pytest.raises(ConfigError, match="already holds something else"):
        make_adapter(path, tiny("llama"), seed=1)
    assert prints.adapter(path) == before
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("a", {"targets": ["qproj"]}, "Did you mean 'q_proj'"),
        ("a", {"targets": "q_proj"}, "give a list"),
        ("a", {"rank": 0}, "rank is 0"),
        ("a", {"alpha": 0}, "alpha is 0"),
        ("a.nemo", {"targets": ["o_proj"]}, "leave out targets"),
    ],
)
def test_bad_arguments_write_nothing(tiny, tmp_path, name, settings, message):
    with pytest.raises(ConfigError, match=message):
        make_adapter(tmp_path / name, tiny("llama"), **settings)
    assert not list(tmp_path.iterdir())


def test_a_model_that_is_cut_off_or_has_no_safetensors_is_named(tiny, tmp_path):
    (tmp_path / "config.json").write_bytes((tiny("llama") / "config.json").read_bytes())
    with pytest.raises(ConfigError, match="saved as safetensors"):
        make_adapter(tmp_path / "a", tmp_path)
    whole = (tiny("llama") / "model.safetensors").read_bytes()
    (tmp_path / "model.safetensors").write_bytes(whole[:-100])
    with pytest.raises(ConfigError, match="safetensors is not valid safetensors"):
        make_adapter(tmp_path / "a", tmp_path)
