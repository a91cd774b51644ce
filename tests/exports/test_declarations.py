"""An export's tensors agree with its config and with what engines require of them."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from pytest_trtllm.backends.transformers.backend import TransformersBackend
from pytest_trtllm.core import input_limits
from pytest_trtllm.core.errors import ConfigError, Unsupported
from pytest_trtllm.formats.quant_config import read_quant_config
from pytest_trtllm.tasks.export.task import Export, from_config
from tests.support import damage
from tests.support.exports import LocalExport, deployment, made_case

BRIEF = Export(samples=2, tokens=48)


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config["quantization_config"])
    (folder / "config.json").write_text(json.dumps(config))


def test_fused_nvfp4_matrices_with_different_global_scales_are_named(shared, tmp_path):
    case = made_case(shared / "cases/nvfp4-gate-up-scales-differ", tmp_path)
    verdict = LocalExport(case / "model", case / "export").verdict(BRIEF)
    assert (verdict.status, len(verdict.data["tensors"])) == ("regression", 8), verdict
    assert "experts.0.gate_proj.weight " in verdict.summary
    assert "experts.0.up_proj.weight " in verdict.summary


def test_an_export_of_only_the_kv_cache_is_checked_and_runs(shared, tmp_path):
    case = made_case(shared / "cases/kv-cache-only-export", tmp_path)
    sound, damaged = (LocalExport(case / "model", case / name) for name in ("export", "damaged"))
    assert sound.deployment.is_export
    assert sound.deployment.oracle_can_simulate
    assert TransformersBackend(sound.deployment).info.precision.kv_cache_dtype == "fp8"
    for task in from_config(None):
        assert sound.verdict(task).status == "passed"
        assert damaged.verdict(task).data["tensors"] == ("model.layers.2.self_attn.k_scale",)


def test_mlx_is_named(shared, tmp_path):
    case = made_case(shared / "cases/mlx-quantization-config", tmp_path)
    config = read_quant_config(case / "export")
    assert (config.quantization, config.bits) == ("mlx", 4)
    with pytest.raises(Unsupported, match="MLX"):
        LocalExport(case / "model", case / "export").verdict(BRIEF)
    with pytest.raises(Unsupported, match="MLX"):
        TransformersBackend(deployment(case / "model", case / "export"))


def left_plain(originals, export, folder, suffix):
    """Copy the export, with the original's weights in the modules whose names end in `suffix`."""
    tensors = damage.copy_of(export, folder)
    tensors = {name: tensor for name, tensor in tensors.items() if f"{suffix}." not in name}
    plain = load_file(originals["smollm"] / "model.safetensors")
    tensors |= {name: tensor for name, tensor in plain.items() if f"{suffix}." in name}
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("recipe", "suffix", "count"),
    [
        ("llmcompressor-fp8-dynamic", "1.mlp.down_proj", 1),
        ("llmcompressor-int4", "mlp.down_proj", 2),
        ("modelopt-nvfp4", "0.self_attn.o_proj", 1),
        ("autoround-awq", "1.self_attn.v_proj", 1),
    ],
)
def test_a_plain_matrix_that_the_config_quantises_is_named(
    originals, exported, tmp_path, recipe, suffix, count
):
    folder = left_plain(originals, exported["smollm", recipe], tmp_path / "export", suffix)
    tensors = LocalExport(originals["smollm"], folder).verdict(BRIEF).data["tensors"]
    assert len(tensors) == count
    assert all(name.endswith(f"{suffix}.weight") for name in tensors)


@pytest.mark.parametrize(
    "name", ["re:.*1.mlp.down_proj", "model.language_model.layers.1.mlp.down_proj"]
)
def test_a_plain_matrix_that_the_config_excludes_passes(originals, exported, tmp_path, name):
    export = exported["smollm", "llmcompressor-int4"]
    folder = left_plain(originals, export, tmp_path / "export", "1.mlp.down_proj")
    edit_config(folder, lambda config: config["ignore"].append(name))
    assert LocalExport(originals["smollm"], folder).verdict(BRIEF).status == "passed"


def test_a_kv_scale_of_zero_beside_a_fused_projection_is_named(pythia, exported, tmp_path):
    tensors = damage.copy_of(exported["pythia", "llmcompressor-fp8"], folder := tmp_path / "export")
    name = "gpt_neox.layers.0.attention.k_scale"
    save_file(tensors | {name: torch.zeros(1)}, folder / "model.safetensors")
    assert [fault.tensor for fault in LocalExport(pythia, folder).tensors()[1]] == [name]


@pytest.mark.parametrize("key", ["ignore", "targets"])
def test_a_pattern_that_backtracks_is_stopped(pythia, exported, tmp_path, monkeypatch, key):
    monkeypatch.setattr(input_limits, "PATTERN_SECONDS", 0.1)
    folder = shutil.copytree(exported["pythia", "llmcompressor-int4"], tmp_path / "export")

    def change(config):
        [group] = config["config_groups"].values()
        (config if key == "ignore" else group)[key] = ["re:(.*.*)*lm_head$"]

    edit_config(folder, change)
    with pytest.raises(ConfigError, match=r"lm_head\$' in the quantisation config took over"):
        LocalExport(pythia, folder).tensors()


@pytest.mark.parametrize("recipe", ["llmcompressor-fp8", "llmcompressor-int4", "autoround-gptq"])
def test_whole_numbers_may_be_written_as_floats(exported, tmp_path, recipe):
    export = exported["smollm", recipe]
    config = json.loads((export / "config.json").read_text(), parse_int=float)
    (tmp_path / "config.json").write_text(json.dumps(config))
    expected = read_quant_config(export)
    assert replace(read_quant_config(tmp_path), path=expected.path) == expected


def test_a_head_may_be_left_out_only_if_it_is_tied(originals, tmp_path):
    def faults(model):
        folder = damage.everywhere(
            model, tmp_path / f"{model.name}-export", lambda n, t: None if "lm_head" in n else t
        )
        return [fault.tensor for fault in LocalExport(model, folder).tensors()[1]]

    untied = originals["mixtral"]
    assert faults(untied) == ["lm_head.weight"]
    tensors = damage.copy_of(untied, tied := tmp_path / "tied")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    save_file(tensors, tied / "model.safetensors")
    assert faults(tied) == []
