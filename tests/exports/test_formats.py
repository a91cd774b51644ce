"""We read what the makers' tools write, and round as they do."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from pytest_trtllm.backends.oracle import model as oracle_model
from pytest_trtllm.backends.quantized import numbers, simulation
from pytest_trtllm.backends.quantized.checkpoint import Checkpoint, shared_name
from pytest_trtllm.formats.model_config import read_weights
from tests.support import damage, exports, models

from .conftest import MIXTURES, OF_MIXTURES, OF_SMOLLM

IDS = torch.arange(100, 164)[None]


def checkpoint(folder):
    return Checkpoint(str(folder), read_weights(folder).stored)


def theirs(folder, kind):
    stored = load_file(exports.theirs(folder))
    return {shared_name(n).removesuffix(kind): t for n, t in stored.items() if n.endswith(kind)}


@pytest.mark.parametrize("recipe", OF_SMOLLM)
def test_our_dequantised_weights_are_the_makers(exported, recipe):
    export, wanted = checkpoint(folder := exported["smollm", recipe]), theirs(folder, ".weight")
    assert len(wanted) == 7
    for name, weight in wanted.items():
        ours = export.weight(export.entries[f"{name}.weight"]).stored()
        # Theirs are in bfloat16. ModelOpt's export rounds some near-ties unlike its simulation.
        share = ours.isclose(weight, rtol=2**-7, atol=0).float().mean()
        assert share == 1 or (recipe.startswith("modelopt") and share > 0.97), name


@pytest.mark.parametrize(
    "recipe",
    [
        r
        for r in OF_SMOLLM
        if any(w in r for w in ("fp8", "nvfp4", "smooth")) and r != "modelopt-fp8-block"
    ],
)
def test_our_activations_are_rounded_as_the_makers(exported, recipe):
    quantizers = simulation.input_quantizers(checkpoint(folder := exported["smollm", recipe]))
    inputs, wanted = theirs(folder, ".x"), theirs(folder, ".rounded")
    assert len(wanted) == 7
    for name, x in inputs.items():
        ours = numbers.rounded(x, quantizers[name].scheme, quantizers[name].scale)
        assert not ours.equal(x)
        assert ours.isclose(wanted[name], rtol=2**-7, atol=1e-12).float().mean() > 0.97, name
        assert abs((ours - x).norm() / (wanted[name] - x).norm() - 1) < 0.02, name


@pytest.mark.parametrize("recipe", OF_MIXTURES)
@pytest.mark.parametrize("family", MIXTURES)
def test_experts_are_stacked_again_as_the_model_has_them(originals, exported, family, recipe):
    model = originals[family]
    plain = oracle_model.load(models.deployment(model), "cpu").model.state_dict()
    deployment = exports.deployment(model, exported[family, recipe])
    ours = oracle_model.load(deployment, "cpu").model.state_dict()
    errors = {n: float((ours[n] - t).norm() / (t.norm() + 1e-9)) for n, t in plain.items()}
    assert max(errors.values()) < 0.15
    assert all(error > 0.01 for name, error in errors.items() if plain[name].ndim == 3)


@pytest.mark.parametrize("family", MIXTURES)
def test_both_inputs_of_stacked_experts_are_rounded(originals, exported, family):
    deployment = exports.deployment(originals[family], folder := exported[family, "modelopt-fp8"])
    model, widths = oracle_model.load(deployment, "cpu").model, set()

    def seen(quantizer, x):
        widths.add(("experts" in quantizer.label, x.shape[-1]))
        return x

    with simulation.round_inputs(model, checkpoint(folder), seen):
        model(IDS)
    assert widths == {(False, 64), (True, 64), (True, 192)}


def by_transformers(folder, config):
    auto = transformers.AutoModelForCausalLM
    return auto.from_pretrained(
        folder, quantization_config=config, dtype=torch.float32
    ).state_dict()


def assert_alike(folder, wanted):
    ours = oracle_model.load(exports.deployment(folder, folder), "cpu").model.state_dict()
    assert ours.keys() == wanted.keys()
    assert all(ours[name].allclose(wanted[name].float(), rtol=2**-8, atol=0) for name in ours)


def test_native_block_fp8_is_what_transformers_reads(exported):
    folder = exported["pythia", "autoround-fp8-block"]
    assert_alike(
        folder, by_transformers(folder, transformers.FineGrainedFP8Config(dequantize=True))
    )


def test_native_mxfp4_is_what_transformers_reads(originals, shared, tmp_path):
    """No tool writes gpt-oss's layout on a CPU, so its config is real and its codes are drawn."""
    tensors = damage.copy_of(originals["gpt_oss"], folder := tmp_path / "native")
    torch.manual_seed(0)
    for name in [name for name in tensors if tensors[name].ndim == 3]:
        experts, inputs, outputs = tensors.pop(name).shape
        shape = experts, outputs, inputs // 32
        tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(118, 124, shape, dtype=torch.uint8)
    save_file(tensors, folder / "model.safetensors")
    real = json.loads((shared / "formats/model-configs/gpt-oss-20b/config.json").read_text())
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = real["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    assert_alike(folder, by_transformers(folder, transformers.Mxfp4Config(dequantize=True)))


@pytest.mark.parametrize("bits", range(2, 9))
def test_fields_of_any_width_are_unpacked_from_the_lowest_bit(bits):
    fields = torch.randint(2**bits, (32,), generator=torch.Generator().manual_seed(bits)).tolist()
    number = sum(field << at * bits for at, field in enumerate(fields))
    words = torch.frombuffer(bytearray(number.to_bytes(4 * bits, "little")), dtype=torch.int32)
    assert numbers.unpacked(words[None], bits).tolist() == [fields]
