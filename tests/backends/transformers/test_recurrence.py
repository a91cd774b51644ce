"""With random weights, a recurrent layer still remembers what came more than a chunk ago."""

import json

import pytest

from pytest_trtllm.backends.transformers import anatomy, recurrence, synthetic
from tests.support import releases

from .test_random_weights import NARROW, synthesized

pytestmark = pytest.mark.slow

CHUNK = 256
MAMBA_2 = {"num_heads": 8, "n_groups": 1, "state_size": 16}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 32}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
# One model of each kind of recurrence, whose first layer is recurrent.
KINDS = {
    "mamba": {},
    "mamba2": MAMBA_2,
    "qwen3_next": {**HYBRID, **EXPERTS, "linear_num_key_heads": 2, "linear_num_value_heads": 2},
    "kimi_linear": {**HYBRID, **EXPERTS, "linear_num_heads": 2, "num_key_value_heads": 4},
    "minimax": {**HYBRID, "num_local_experts": 2},
    "recurrent_gemma": {"lru_width": 64, "block_types": ["recurrent", "attention"]},
    "rwkv": {"attention_hidden_size": 64},
    "xlstm": {"num_heads": 2, "hidden_size": 128},
}


def filled(model_type, settings):
    import transformers

    config = transformers.AutoConfig.for_model(
        model_type, **{**NARROW, "num_hidden_layers": 2, **settings}
    )
    model = synthetic._empty_model(config, False)
    synthetic._fill(model)
    return model


def first_layers_output(folder, sequences):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder).float().requires_grad_(False)
    outputs = []
    layer = anatomy.layers(model)[0]
    layer.register_forward_hook(lambda _, __, out: outputs.append(out))
    model(torch.tensor(sequences), use_cache=False)
    return outputs[0][0] if isinstance(outputs[0], tuple) else outputs[0]


@pytest.mark.parametrize("model_type", KINDS)
def test_the_state_outlasts_a_chunk(tmp_path, model_type):
    config = {"model_type": model_type, **NARROW, "num_hidden_layers": 2, **KINDS[model_type]}
    shared_end = [7 * position % 250 for position in range(CHUNK + 16)]
    sequences = [[token] * 48 + shared_end for token in (3, 4)]
    first, second = first_layers_output(synthesized(tmp_path, config), sequences)
    remembered = (first - second)[-16:].norm() / first[-16:].norm()
    assert remembered > 0.002


def test_a_model_without_recurrent_layers_keeps_its_weights():
    model = filled("llama", {})
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    recurrence.set_decay_rates(model)
    assert all(weight.equal(before[name]) for name, weight in model.state_dict().items())


def test_long_catches_a_release_that_loses_mambas_state_between_chunks(project, shared):
    """transformers 5.5.4 has this bug in Nemotron-H."""
    config = json.loads((shared / "cases/nemotron-h-chunk-recurrence/tiny/config.json").read_text())
    # Short chunks, so that short prompts have several.
    project.write("tiny/config.json", json.dumps(config | {"chunk_size": 32}))
    suite = {"long": {"max_length": 128, "decode": 0}}
    row = {"model": "./tiny", "no_weights": True, "dtype": "bfloat16", "suites": [suite]}
    project.write("accuracy.yaml", {"backend": "transformers", "models": [row]})
    healthy = project.run("--trtllm-config=accuracy.yaml", "--trtllm-record")
    assert healthy.statuses == ["recorded"], healthy
    python = releases.python_with_transformers("5.5.4")
    broken = project.run("--trtllm-config=accuracy.yaml", f"--trtllm-launcher={python}")
    assert broken.statuses == ["regression"], broken
