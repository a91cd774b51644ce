import json

import pytest

from pytest_trtllm import Drift
from pytest_trtllm.core.errors import Unsupported
from pytest_trtllm.formats.model_config import read_shape
from tests.support.bench import Bench

pytestmark = pytest.mark.slow

NARROW = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 512, "head_dim": 16,
          "num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 1,
          "eos_token_id": 2, "pad_token_id": 0}  # fmt: skip
PROMPTS = ["The tide came in", "def f(x):", "Зимой", "1, 2, 3,", "Il pleut", "Q: why?"]


def synthesized(folder, config, layers=None):
    from pytest_trtllm.backends.transformers.synthetic import synthesize

    (folder / "made").mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    synthesize(str(folder), layers, False, str(folder / "made"))
    return folder / "made"


@pytest.mark.parametrize(
    "name", ["Meta-Llama-3.1-70B", "Mixtral-8x7B-v0.1", "Qwen3-0.6B", "gpt-oss-20b"]
)
def test_a_real_architecture_passes_and_its_faults_show(shared, tmp_path, name):
    """The real config but for its widths, which would take gigabytes."""
    config = json.loads((shared / "formats/model-configs" / name / "config.json").read_text())
    folder = synthesized(tmp_path, config | NARROW, layers=2)
    assert read_shape(folder).layers == 2
    bench = Bench(folder, Drift(PROMPTS), dtypes=("float16",))
    assert bench.verdict(dtype="float16", max_batch_size=4).status == "passed"
    for fault in ("lost-head", "decode-position"):
        assert bench.verdict(fault, dtype="float16").status == "regression", fault


def test_the_same_config_gives_the_same_bytes(tmp_path):
    config = {"model_type": "llama", "num_hidden_layers": 2, **NARROW}
    first, second = (synthesized(tmp_path / name, config) for name in "ab")
    assert (first / "model.safetensors").read_bytes() == (second / "model.safetensors").read_bytes()


@pytest.mark.parametrize("model_type", ["made_up", "vit"])
def test_a_type_that_cannot_generate_text_is_named(tmp_path, model_type):
    with pytest.raises(Unsupported, match=model_type):
        synthesized(tmp_path, {"model_type": model_type, **NARROW})


def test_a_failure_leaves_no_file_behind(project):
    config = {"model_type": "made_up", "num_hidden_layers": 2, **NARROW}
    project.write("odd/config.json", json.dumps(config))
    row = {"model": "odd", "no_weights": True}
    project.write("accuracy.yaml", {"backend": "transformers", "models": [row]})
    outcome = project.run("--trtllm-config", "accuracy.yaml", "--trtllm-cache", "cache")
    assert outcome.statuses == ["unsupported"], outcome
    left = [path for path in (project.folder / "cache").rglob("*") if path.is_file()]
    assert [path for path in left if path.stat().st_size] == []
