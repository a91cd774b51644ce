"""Towers, connectors and MTP heads, which no check runs, are compared with the model's."""

import io
import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from pytest_trtllm.core.components import components_of, speculates_with_mtp
from pytest_trtllm.core.settings import Settings
from pytest_trtllm.core.spec import LLMSpec
from pytest_trtllm.pool.exports import ExportHandle
from pytest_trtllm.pool.pool import Pool
from pytest_trtllm.runner.checkpoint.components import component_findings
from pytest_trtllm.tasks.export.task import Export
from tests.support import damage, exports

MTP = {"speculative_config": {"decoding_type": "MTP", "num_nextn_predict_layers": 1}}


@pytest.fixture
def pool():
    return Pool(Settings(), io.StringIO())


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    sizes["num_attention_heads"] = 2
    config = transformers.LlavaConfig(
        text_config={"model_type": "llama", "vocab_size": 64, **sizes},
        vision_config={"model_type": "clip_vision_model", "image_size": 28, **sizes},
    )
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("llava")
    transformers.LlavaForConditionalGeneration(config).bfloat16().save_pretrained(folder)
    return folder


def outcomes(pool, model, checkpoint, **fields):
    findings = component_findings(pool, exports.deployment(model, checkpoint, **fields))
    return {finding.rule: finding.kind for finding in findings}


@pytest.mark.parametrize(
    "change",
    [
        lambda n, t: t * 0 if "vision_tower" in n else t,
        lambda n, t: None if "vision_tower" in n else t,
        lambda n, t: t.flip(0) if "patch_embedding" in n else t,
        lambda n, t: t * 1.1 if "projector.linear_2.weight" in n else t,
    ],
    ids=["zeroed", "dropped", "convolution", "connector"],
)
def test_a_damaged_component_fails_unless_the_row_is_derived(pool, llava, tmp_path, change):
    folder = damage.everywhere(llava, tmp_path / "checkpoint", change)
    assert outcomes(pool, llava, folder)["damaged-component"] == "hard failure"
    assert outcomes(pool, llava, folder, derived=True) == {"untested-components": "notice"}


def test_a_run_fails_on_a_zeroed_tower_before_any_engine_loads(project, llava):
    folder = project.folder / "checkpoint"
    damage.everywhere(llava, folder, lambda n, t: t * 0 if "vision_tower" in n else t)
    flags = f"--trtllm-model={llava}", f"--trtllm-checkpoint={folder}", "--trtllm-record"
    outcome = project.run("--trtllm-backend=transformers", *flags)
    [result] = outcome.results
    assert (outcome.code, result["status"]) == (1, "regression"), outcome
    assert [finding["rule"] for finding in result["data"]["findings"]] == ["damaged-component"]


def test_a_cast_passes_and_the_notice_names_what_did_not_run(pool, llava, tmp_path):
    folder = damage.everywhere(llava, tmp_path / "checkpoint", lambda _, tensor: tensor.half())
    for checkpoint in (folder, llava):
        [notice] = component_findings(pool, exports.deployment(llava, checkpoint))
        assert notice.kind == "notice"
        assert "the connector, the vision tower" in notice.summary


def test_plain_components_beside_a_format_that_we_do_not_read(pool, llava, tmp_path):
    def change(name, tensor):
        if name.endswith("fc1.weight"):
            return tensor.to(torch.uint8)
        return tensor * 0 if name.endswith("projector.linear_1.weight") else tensor

    folder = damage.everywhere(llava, tmp_path / "checkpoint", change)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    (folder / "config.json").write_text(json.dumps(config))
    failure, _ = component_findings(pool, exports.deployment(llava, folder))
    [tensor] = failure.data["tensors"]
    assert tensor.endswith("projector.linear_1.weight")


def test_a_text_model_needs_no_worker(pythia, tmp_path):
    assert outcomes(None, pythia, shutil.copytree(pythia, tmp_path / "copy")) == {}


def test_the_comparison_is_cached_on_disk_by_content(pool, llava, tmp_path, monkeypatch):
    def compared(pool, folder):
        return ExportHandle(pool, exports.deployment(llava, folder)).tensors("values")

    folder = damage.everywhere(
        llava, tmp_path / "first", lambda n, t: t * 2 if "q_proj" in n else t
    )
    expected = compared(pool, folder)
    assert expected[1]
    later = Pool(Settings(), io.StringIO())
    with monkeypatch.context() as patch:
        patch.setattr(later, "file_worker", None)
        assert compared(later, shutil.copytree(folder, tmp_path / "moved")) == expected
    shutil.copy(llava / "model.safetensors", folder)
    assert not compared(pool, folder)[1]


def test_a_dropped_mtp_head_is_named_and_fails_a_row_that_speculates(pool, shared, tmp_path):
    case = exports.made_case(shared / "cases/mtp-head-dropped", tmp_path)
    model, export = case / "model", case / "export"
    assert exports.LocalExport(model, export).verdict(Export()).status == "passed"
    assert outcomes(pool, model, export) == {"mtp-head-missing": "notice"}
    assert outcomes(pool, model, export, options=MTP) == {"mtp-head-missing": "hard failure"}
    spec = Export().spec_for(LLMSpec(str(model), checkpoint=str(export), options=MTP))
    assert speculates_with_mtp(spec)

    # Exporters put the head back in a file of its own, which only the index names.
    head = {n: t for n, t in load_file(model / "model.safetensors").items() if "mtp" in n}
    index = {"weight_map": dict.fromkeys(head, "mtp.safetensors")}
    (export / "model.safetensors.index.json").write_text(json.dumps(index))
    save_file(head | {"mtp.fc.weight": head["mtp.fc.weight"] * 0}, export / "mtp.safetensors")
    assert outcomes(pool, model, export, options=MTP) == {}
    assert exports.LocalExport(model, export).verdict(Export()).data["tensors"] == (
        "mtp.fc.weight",
    )


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (["vllm", "--speculative-config", '{"method": "deepseek_mtp"}'], True),
        (["vllm", "--speculative-config.method=mtp"], True),
        (["sglang", "--speculative-algorithm", "NEXTN"], True),
        (["vllm", "--speculative-config", '{"method": "mtp", "model": "./head"}'], False),
        (["vllm", "--speculative-config", '{"method": "ngram"}', "./model-mtp"], False),
    ],
)
def test_a_server_command_says_whether_it_drafts_with_the_head(command, expected):
    spec = LLMSpec("model", backend="openai", server=[*command, "--port={port}"])
    assert speculates_with_mtp(spec) is expected


def test_components_are_told_by_their_names():
    expected = {
        "model.language_model.layers.1.mlp.up_proj.weight": None,
        "lm_head.weight": None,
        "model.language_model.layers.4.eh_proj.weight": "MTP head",
        "model.language_model.layers.3.cross_attn.q_proj.weight": "connector",
        "model.language_model.layers.3.mlp.up_proj.weight": "connector",
        "model.visual.blocks.0.attn.qkv.weight": "vision tower",
        "model.visual.merger.mlp.0.weight": "connector",
        "model.audio_tower.layers.9.fc1.weight": "audio tower",
        "model.depth_encoder.fc.weight": "module depth_encoder",
    }
    components = components_of(expected, layers=4)
    assert {name: components.get(name) for name in expected} == expected
