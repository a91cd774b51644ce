"""The export suite passes sound exports, and names what is damaged."""

import json
from pathlib import Path

import pytest
import torch
import transformers

from pytest_trtllm.backends.quantized.checkpoint import Checkpoint
from pytest_trtllm.core.errors import Unsupported
from pytest_trtllm.tasks.export.cost_rules import Cost
from pytest_trtllm.tasks.export.task import Export, from_config
from tests.support import damage
from tests.support.exports import LocalExport

from .conftest import MIXTURES, OF_MIXTURES, OF_PYTHIA, OF_SMOLLM

BRIEF = Export(samples=2, tokens=48)
# Enough text to rule out a gross fault, where an export is judged by its cost.
FILES, COST = from_config(None, samples=4, max_prompt_tokens=64)
SOUND = [
    *(("smollm", recipe) for recipe in OF_SMOLLM),
    *(("pythia", recipe) for recipe in OF_PYTHIA),
    *((family, recipe) for family in MIXTURES for recipe in OF_MIXTURES),
]
# GPTQ moves values by more than that of itself.
SEEN = {name: kind for name, kind in damage.KINDS.items() if "one GPTQ group" not in name}


@pytest.mark.parametrize(("model", "recipe"), SOUND)
def test_a_sound_export_passes(originals, exported, model, recipe):
    task = FILES if "rotated" in recipe else BRIEF
    verdict = LocalExport(originals[model], exported[model, recipe]).verdict(task)
    assert verdict.status == "passed", verdict
    assert ("notices" in verdict.data) == ("rotated" in recipe)


@pytest.mark.parametrize("kind", SEEN.values(), ids=SEEN)
def test_damage_is_named(originals, exported, tmp_path, kind):
    folder = kind.apply(exported["smollm", kind.recipe], tmp_path / "export")
    verdict = LocalExport(originals["smollm"], folder).verdict(BRIEF)
    assert verdict.status == "regression", verdict
    [tensor] = verdict.data["tensors"]
    assert tensor.startswith(kind.expected), verdict


@pytest.fixture
def changed(originals, exported, tmp_path):
    """`changed(model, recipe, change)` is the export with `change(name, tensor)` for each."""

    def make(model, recipe, change, **fields):
        folder = damage.everywhere(exported[model, recipe], tmp_path / "export", change)
        return LocalExport(originals[model], folder, **fields)

    return make


def test_one_of_stacked_experts_is_named(changed):
    def change(name, tensor):
        wrong = name.endswith("1.mlp.experts.down_proj_weight_scale")
        return damage.times(1.25, 2)(tensor, None) if wrong else tensor

    verdict = changed("gpt_oss", "modelopt-nvfp4", change).verdict(BRIEF)
    assert verdict.data["tensors"] == ("model.layers.1.mlp.experts.down_proj[2]",), verdict


def test_a_matrix_that_a_folded_scale_did_not_reach(changed):
    export = changed(
        "smollm",
        "llmcompressor-int4",
        lambda n, t: t * 2 if "0.input_layernorm" in n else t / 2 if _halved(n) else t,
    )
    summary = export.verdict(BRIEF).summary
    assert summary.startswith("model.layers.0.self_attn.k_proj.weight_packed lacks the scale")


def _halved(name):
    return name.endswith(("0.self_attn.q_proj.weight_scale", "0.self_attn.v_proj.weight_scale"))


@pytest.mark.parametrize(("rows", "status"), [(1, "passed"), (4, "regression")])
def test_gptq_may_wreck_a_row_as_it_does_in_the_whole_smollm(changed, rows, status):
    def change(name, tensor):
        if name.endswith("1.mlp.down_proj.weight_packed"):
            tensor[504 : 504 + rows] = tensor[:rows]
        return tensor

    assert changed("smollm", "llmcompressor-int4-gptq", change).verdict(BRIEF).status == status


def test_every_scale_wrong_is_not_taken_for_training(changed):
    export = changed("smollm", "llmcompressor-int4", lambda n, t: t * 1.1 if "scale" in n else t)
    assert len(export.verdict(BRIEF).data["tensors"]) == 14


def test_every_matrix_scrambled_is_not_taken_for_training(changed):
    export = changed("pythia", "llmcompressor-int4", lambda n, t: t.flip(1) if "packed" in n else t)
    verdict = export.verdict(BRIEF)
    assert (verdict.status, len(verdict.data["tensors"])) == ("regression", 24), verdict
    assert rules(export.verdict(COST)) == ["over-rounding"]


def rules(verdict):
    return [finding["rule"] for finding in verdict.data["findings"]]


def test_a_tile_transposed_in_every_matrix_fails_both_checks(changed):
    export = changed("pythia", "llmcompressor-fp8", _small_tile_transposed)
    files, cost = export.verdict(FILES), export.verdict(COST)
    assert (files.status, len(files.data["tensors"])) == ("regression", 24), files
    assert "derived: true" in files.details[-1]
    assert (cost.status, rules(cost)) == ("regression", ["over-rounding"]), cost
    # The export is still related to its original, which once was all that was asked.
    assert cost.data["kl"] < 1.5


def _small_tile_transposed(name, tensor):
    if tensor.ndim == 2 and tensor.element_size() == 1:
        tensor[:16, :16] = tensor[:16, :16].T.clone()
    return tensor


def test_a_rotation_that_the_config_does_not_state_needs_a_derived_row(changed):
    export = changed("smollm", "llmcompressor-int4-rotated", lambda _, tensor: tensor)
    folders = export.deployment.model_dir, export.deployment.weights_dir
    path = Path(folders[1], "config.json")
    config = json.loads(path.read_text())
    del config["quantization_config"]["transform_config"]
    path.write_text(json.dumps(config))
    assert rules(LocalExport(*folders).verdict(FILES)) == ["damaged"]
    derived = LocalExport(*folders, derived=True)
    assert [derived.verdict(task).status for task in (FILES, COST)] == ["passed"] * 2


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        (lambda n, t: t.flip(1) if "packed" in n else t, "far-from-model"),
        (lambda n, t: None if "2.attention.dense.weight_scale" in n else t, "damaged"),
        (lambda n, t: t * 0 if "2.attention.dense.weight_scale" in n else t, "damaged"),
    ],
)
def test_a_derived_export_must_still_be_whole_and_near_its_model(changed, change, rule):
    verdict = changed("pythia", "llmcompressor-int4", change, derived=True).verdict(FILES)
    assert (verdict.status, rules(verdict)) == ("regression", [rule]), verdict


def test_a_rotation_that_missed_the_embeddings_fails(changed):
    export = changed(
        "smollm", "llmcompressor-int4-rotated", lambda n, t: t.flip(1) if "embed" in n else t
    )
    assert rules(export.verdict(FILES)) == ["over-rounding"]


@pytest.mark.parametrize("module", ["mlp.down_proj", "self_attn.k_proj"])
def test_a_wrong_scale_behind_a_declared_rotation_is_named(changed, module):
    def change(name, tensor):
        return tensor * 1.25 if name.endswith(f"1.{module}.weight_scale") else tensor

    verdict = changed("smollm", "llmcompressor-int4-rotated", change).verdict(FILES)
    assert verdict.data["tensors"] == (f"model.layers.1.{module}.weight_packed",), verdict


def test_our_own_rounding_of_a_rotated_export_is_rotated_too(originals, exported):
    """Rounding the original as it is would give the whole SmolLM2 under half the export's KL."""
    export = LocalExport(originals["smollm"], exported["smollm", "llmcompressor-int4-rotated"])
    deployment, name = export.deployment, "model.layers.1.self_attn.q_proj.weight"
    original = Checkpoint(deployment.model_dir, deployment.original.stored)
    ours = Checkpoint(deployment.weights_dir, deployment.with_own_rounding().weights.stored)
    error = dict(ours.state(original, torch.float32))[name] - original.tensor(name)
    gain = original.tensor("model.layers.1.input_layernorm.weight").float()
    # In the rotated basis each channel of the normalised hidden state gets the same error.
    by_channel = (error * gain).norm(dim=0).view(-1, 64)
    assert (by_channel.amax(1) / by_channel.amin(1)).max() < 1.5


@pytest.mark.parametrize(
    ("recipe", "status"), [("fp8", "passed"), ("int4-rotated", "inconclusive")]
)
def test_an_export_that_transformers_cannot_run(originals, exported, monkeypatch, recipe, status):
    def refuse(*_):
        raise Unsupported("transformers cannot run the model")

    export = LocalExport(originals["smollm"], exported["smollm", f"llmcompressor-{recipe}"])
    monkeypatch.setattr(export, "on_text", refuse)
    verdict = export.verdict(BRIEF)
    assert verdict.status == status
    assert "transformers cannot run" in str(verdict.data)


def test_the_cost_is_reported_and_a_budget_is_a_gate(originals, exported):
    export = LocalExport(originals["pythia"], exported["pythia", "llmcompressor-int4"])

    def verdict(**settings):
        return export.verdict(from_config(None, samples=2, **settings)[1])

    free = verdict()
    assert (free.status, free.limit) == ("passed", None)
    assert free.measured == pytest.approx(100 * (free.data["after"] / free.data["before"] - 1))
    assert free.measured > 5
    assert 0.05 < free.data["kl"] < 1.5
    # llmcompressor rounds to the nearest code here, as we do.
    assert free.data["kl"] == pytest.approx(free.data["rounding_kl"], rel=0.1)
    assert 0.2 < free.data["top1"] < 0.9
    assert verdict(budget="1%").status == "regression"
    assert verdict(budget=free.data["after"] - free.data["before"] + 1).status == "passed"


def test_the_original_costs_nothing_and_its_perplexity_is_that_of_transformers(pythia):
    text = "The ferry left at nine, and the harbour was quiet until it came back at noon."
    cost = Cost(LocalExport(pythia, pythia).on_text([text], 64)[1])
    ids = transformers.AutoTokenizer.from_pretrained(pythia)(text, return_tensors="pt").input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(pythia, dtype=torch.float32)
    assert cost.export_perplexity == pytest.approx(
        model(ids, labels=ids).loss.exp().item(), rel=1e-3
    )
    assert (cost.top1_agreement, cost.kl) == (1, pytest.approx(0, abs=1e-4))
    assert abs(cost.perplexity_rise) < 0.1


def test_an_unknown_format_is_refused_by_name(originals, exported, tmp_path):
    damage.copy_of(exported["smollm", "modelopt-nvfp4"], folder := tmp_path / "export")
    path = folder / "hf_quant_config.json"
    path.write_text(path.read_text().replace('"NVFP4"', '"NVFP4_SVD"'))
    with pytest.raises(Unsupported, match="cannot read the format NVFP4_SVD"):
        LocalExport(originals["smollm"], folder).verdict(BRIEF)
