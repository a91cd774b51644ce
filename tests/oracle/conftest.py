import json

import pytest

from pytest_trtllm.backends.transformers.synthetic import synthesize

TINY = {
    "model_type": "llama", "vocab_size": 512, "hidden_size": 64, "intermediate_size": 128,
    "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32, "num_hidden_layers": 2,
    "max_position_embeddings": 1024, "torch_dtype": "bfloat16", "bos_token_id": 256,
    "eos_token_id": 256, "pad_token_id": 256,
}  # fmt: skip

# Few and short, as each byte is a token.
PROMPTS = [
    "The ferry leaves at seven", "def add(a, b):", "Il pleut depuis hier", "One, two, three,",
    "Dear Sir or Madam", "SELECT * FROM", "A long time ago", "Water boils at",
]  # fmt: skip


def run_drift(project, rows, *flags):
    """Run `drift` on the embedded engine, and return the results by model.

    `rows` has the settings of each model by the name of its folder.
    """
    project.write("prompts.txt", "\n".join(PROMPTS))
    usual = {"dtype": "bfloat16", "device": "cpu", "prompts": "prompts.txt"}
    models = [{"model": f"./{name}", **usual, **settings} for name, settings in rows.items()]
    project.write("accuracy.yaml", {"backend": "transformers", "models": models})
    outcome = project.run("--trtllm-config=accuracy.yaml", *flags)
    assert len(outcome.results) == len(rows), outcome
    return {result["model"]: result for result in outcome.results}


def statuses(results):
    return {name: result["status"] for name, result in results.items()}


def with_random_weights(folder, config):
    """Write a model with this config.json, seeded weights and a byte-level tokenizer."""
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    synthesize(str(folder), None, False, str(folder))
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def rules_of(result):
    return [finding["rule"] for finding in result["data"]["findings"]]


@pytest.fixture
def tiny(tmp_path):
    return with_random_weights(tmp_path / "tiny", TINY)
