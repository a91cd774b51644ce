"""LoRA on a mixture's experts and routers, held against PEFT's own reading of the adapter."""

import json
import warnings

import pytest

from pytest_trtllm.core.errors import ConfigError
from pytest_trtllm.core.generation import Adapter
from pytest_trtllm.core.spec import LoraSlots
from pytest_trtllm.tasks import suites
from tests.backends.transformers.test_random_weights import NARROW, synthesized
from tests.support import models
from tests.support.bench import Bench, LocalOracle

from .asking import ask, scores

pytestmark = pytest.mark.slow

ATTENTION = ["q_proj", "v_proj"]
SMALL = {**NARROW, "num_hidden_layers": 2, "num_local_experts": 4, "num_experts_per_tok": 2}
# The names of the experts' projections and of the router, as transformers 4 has them.
TARGETS = {
    "qwen3_moe": ["gate_proj", "up_proj", "down_proj", "gate"],
    "mixtral": ["w1", "w2", "w3", "gate"],
}


def save_stacked(model, folder, **targets):
    """Save an adapter as today's PEFT does, with one pair of matrices for all experts."""
    import peft
    import torch
    import transformers

    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, lora_alpha=8, init_lora_weights=False, **targets)
    base = transformers.AutoModelForCausalLM.from_pretrained(model).float()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        peft.get_peft_model(base, config).save_pretrained(folder)
    return Adapter(str(folder))


def save_per_expert(model, folder, targets):
    """Save an adapter as PEFT did under transformers 4, with a pair for each projection."""
    import torch
    from safetensors.torch import load_file, save_file

    torch.manual_seed(1)
    tensors = {}
    for name, weight in load_file(model / "model.safetensors").items():
        if name.split(".")[-2] in targets:
            stem = "base_model.model." + name.removesuffix(".weight")
            tensors[f"{stem}.lora_A.weight"] = torch.randn(4, weight.shape[1]) / 12
            tensors[f"{stem}.lora_B.weight"] = torch.randn(len(weight), 4) / 12
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return Adapter(str(folder))


def scores_in_peft(model, adapter, output):
    import peft
    import torch
    import transformers

    loaded = transformers.AutoModelForCausalLM.from_pretrained(model).float()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        if adapter:
            loaded = peft.PeftModel.from_pretrained(loaded, adapter.path)
        logits = loaded(torch.tensor([[*output.prompt_token_ids, *output.token_ids[:-1]]])).logits
    steps = logits[0, -len(output.token_ids) :].log_softmax(-1)
    return [float(step[token]) for step, token in zip(steps, output.token_ids, strict=True)]


def assert_a_mixed_batch_matches_peft(model, adapters):
    requests = [ask(adapter) for adapter in (adapters[0], None, *adapters[1:])]
    engine = models.engine(model, dtype="float32", lora=LoraSlots(max_rank=8))
    oracle = LocalOracle(models.deployment(model, dtype="float32"))
    for outputs in (engine.generate(requests), oracle.generate(requests)):
        assert len({round(sum(scores(output)), 2) for output in outputs}) == len(requests)
        for request, output in zip(requests, outputs, strict=True):
            expected = scores_in_peft(model, request.adapter, output)
            assert scores(output) == pytest.approx(expected, abs=1e-3)


@pytest.fixture(scope="module")
def qwen(shared, tmp_path_factory):
    config = json.loads((shared / "cases/moe-lora-adapters/tiny/config.json").read_text())
    return synthesized(tmp_path_factory.mktemp("qwen"), config)


@pytest.mark.parametrize("model_type", TARGETS)
def test_both_layouts_give_pefts_logprobs(qwen, tmp_path, model_type):
    model, targets = qwen, [*ATTENTION, *TARGETS[model_type]]
    if model_type != "qwen3_moe":
        model = synthesized(tmp_path, {"model_type": model_type, **SMALL})
    adapters = [
        save_stacked(model, tmp_path / "stacked", target_modules=targets),
        save_per_expert(model, tmp_path / "per-expert", targets),
        save_stacked(model, tmp_path / "down", target_modules=[], target_parameters=["down_proj"]),
    ]
    assert_a_mixed_batch_matches_peft(model, adapters)


def test_so_do_experts_that_are_stored_transposed_and_interleaved(tmp_path):
    model = synthesized(tmp_path, {"model_type": "gpt_oss", **SMALL, "intermediate_size": 64})
    parameters = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    adapter = save_stacked(model, tmp_path / "a", target_modules=[], target_parameters=parameters)
    assert_a_mixed_batch_matches_peft(model, [adapter])


@pytest.mark.parametrize("layout", ["stacked", "per-expert"])
def test_the_suite_passes_and_sees_a_fault_in_the_experts_alone(qwen, tmp_path, layout):
    folder, targets = tmp_path / layout, TARGETS["qwen3_moe"][:3]
    if layout == "stacked":
        save_stacked(qwen, folder, target_modules=targets)
    else:
        save_per_expert(qwen, folder, targets)
    [task] = suites.tasks("lora", {"adapters": [layout], "variants": ["mixed"]}, tmp_path)
    bench = Bench(qwen, task)
    verdict = bench.verdict()
    assert verdict.status == "passed", verdict
    assert bench.verdict("ignored-alpha").status == "regression"


@pytest.mark.parametrize("change", [{"moe_intermediate_size": 48}, {"num_experts": 2}])
def test_an_adapter_for_other_experts_is_refused(qwen, tmp_path, change):
    targets = TARGETS["qwen3_moe"][:3]
    other = synthesized(tmp_path, json.loads((qwen / "config.json").read_text()) | change)
    engine = models.engine(other, dtype="float32", lora=LoraSlots(max_rank=8))
    stacked = save_stacked(qwen, tmp_path / "stacked", target_modules=targets)
    for adapter in (stacked, save_per_expert(qwen, tmp_path / "per-expert", targets)):
        with pytest.raises(ConfigError, match="experts"):
            engine.generate([ask(adapter)])
