import json
import shutil

import pytest

from pytest_trtllm import OutputConfig, Request, SamplingConfig
from pytest_trtllm.core.errors import EngineError, Unsupported
from tests.support import models
from tests.support.bench import LocalOracle

REQUESTS = [
    Request(prompt, SamplingConfig(max_new_tokens=5), OutputConfig(logprobs=3))
    for prompt in ("A", "A much longer prompt, which pads the first one")
]


def plain_logprobs(model, output):
    import torch

    with torch.no_grad():
        logits = model(torch.tensor([[*output.prompt_token_ids, *output.token_ids]])).logits
    steps = logits[0, len(output.prompt_token_ids) - 1 : -1].log_softmax(-1)
    return [float(step[token]) for step, token in zip(steps, output.token_ids, strict=True)]


def chosen_logprobs(output):
    return [step[token] for step, token in zip(output.logprobs, output.token_ids, strict=True)]


def test_it_equals_plain_float32_though_it_holds_half(pythia):
    import torch
    from transformers import AutoModelForCausalLM

    oracle = LocalOracle(models.deployment(pythia))
    oracle.backend.memory = 0.1
    plain = AutoModelForCausalLM.from_pretrained(pythia).float()
    for output in oracle.generate(REQUESTS):
        assert chosen_logprobs(output) == pytest.approx(plain_logprobs(plain, output), abs=5e-4)
    layers = oracle._loaded.engine.model.gpt_neox.layers[:-1]
    assert {weight.dtype for weight in layers.parameters() if weight.ndim > 1} == {torch.float16}


def test_a_natively_quantised_model_is_dequantised(tmp_path):
    import torch
    from safetensors.torch import load_file, save_file
    from transformers import AutoModelForCausalLM

    from ..backends.transformers.test_random_weights import NARROW, synthesized

    sizes = {**NARROW, "intermediate_size": 64, "num_hidden_layers": 2}
    folder = synthesized(tmp_path, {"model_type": "llama", **sizes})
    plain = AutoModelForCausalLM.from_pretrained(folder).float()
    weights = load_file(folder / "model.safetensors")
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        weights[name] = (weights[name] * 64).to(torch.float8_e4m3fn)
        blocks = [size // 32 for size in weights[name].shape]
        weights[f"{name}_scale_inv"] = torch.full(blocks, 1 / 64)
        plain.get_parameter(name).data = weights[name].float() / 64
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    recipe = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}
    config = {"model_type": "llama", **sizes, "quantization_config": recipe}
    (folder / "config.json").write_text(json.dumps(config))
    for output in LocalOracle(models.deployment(folder)).generate(REQUESTS):
        assert chosen_logprobs(output) == pytest.approx(plain_logprobs(plain, output), abs=5e-4)


def test_a_modelopt_checkpoint_is_not_mistaken_for_plain_weights(pythia, tmp_path):
    folder = shutil.copytree(pythia, tmp_path / "copy")
    (folder / "hf_quant_config.json").write_text("{}")
    with pytest.raises(Unsupported, match="this one as `checkpoint`"):
        LocalOracle(models.deployment(folder)).generate(REQUESTS)


def test_a_model_that_gives_nan_cannot_be_a_reference(pythia):
    from pytest_trtllm.backends.transformers import faults

    oracle = LocalOracle(models.deployment(pythia))
    faults.plant("nan", oracle._loaded.engine)
    with pytest.raises(EngineError, match="cannot be a reference"):
        oracle.generate(REQUESTS)


def test_a_trusted_engine_can_stand_in_and_is_labelled(project, pythia):
    project.write("prompts.txt", "The ferry leaves at\nimport os\n")
    row = {"model": str(pythia), "oracle": "engine", "dtype": "float32", "prompts": "prompts.txt"}
    configs = [{}, {"options": {"fault": "lost-head"}}]
    project.write("a.yaml", {"backend": "transformers", "models": [{**row, "configs": configs}]})
    flags = ("--trtllm-record", "--trtllm-accept", "--trtllm-accept-reason=it has no floor")
    outcome = project.run("--trtllm-config", "a.yaml", *flags)
    assert outcome.statuses == ["recorded", "regression"], outcome
    assert "was recorded from a trusted engine" in outcome.text
