"""Real bugs of released versions of transformers, on those releases."""

import json

import pytest
from transformers import AutoConfig

from tests.support.releases import launcher_with_transformers

from .conftest import TINY, edit_json, rules_of, run_drift, statuses, with_random_weights

pytestmark = pytest.mark.slow


def case_config(shared, case):
    return json.loads((shared / "cases" / case / "tiny" / "config.json").read_text())


def assert_refused(results, reasons):
    for name, reason in reasons.items():
        assert results[name]["status"] == "unsupported", results[name]
        assert reason in results[name]["summary"]
        assert "--trtllm-oracle-launcher=" in results[name]["summary"]


def test_the_bugs_of_5_5_4(shared, project):
    configs = {
        "olmo3": case_config(shared, "olmo3-yarn-on-sliding-layers"),
        "deepseek": case_config(shared, "deepseek-v2-mscale"),
        "mamba": case_config(shared, "nemotron-h-chunk-recurrence"),
        # Random weights have small attention logits, which only a low cap reaches.
        "gemma2": TINY | {"model_type": "gemma2", "attn_logit_softcapping": 0.5},
        "doge": TINY | {"model_type": "doge"},
        "spaces": TINY,
        "sound": TINY,
    }
    for name, config in configs.items():
        with_random_weights(project.folder / name, config)
    edit_json(project.folder / "spaces/tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    engines = {name: {} for name in ("olmo3", "deepseek", "gemma2", "spaces")}

    with launcher_with_transformers("5.5.4") as launcher:
        rows = {name: {} for name in configs}
        recorded = run_drift(
            project, rows, "--trtllm-record", f"--trtllm-oracle-launcher={launcher}"
        )
        [reference] = project.folder.glob("references/*/*.json")
        # The engine's launcher does not reach the oracle, which now records on our own release.
        broken = run_drift(project, engines, "--trtllm-record", f"--trtllm-launcher={launcher}")
        accepting = "--trtllm-accept", "--trtllm-accept-reason=tried"
        accepted = run_drift(project, {"spaces": {}}, *accepting, f"--trtllm-launcher={launcher}")

    reasons = {
        "olmo3": "sliding-window layers",
        "deepseek": "mscale_all_dim",
        "mamba": "Mamba's state",
        "gemma2": "soft cap",
        "doge": "in float32, eager attention moves",
        "spaces": "tokenizer.json gives",
    }
    assert_refused(recorded, reasons)
    assert (recorded["sound"]["status"], reference.parent.name) == ("recorded", "sound")
    assert json.loads(reference.read_text())["provenance"]["versions"]["transformers"] == "5.5.4"
    assert statuses(broken) == dict.fromkeys(engines, "regression")
    assert rules_of(broken["spaces"]) == ["tokenization"]
    assert statuses(accepted) == {"spaces": "regression"}
    assert not list(project.folder.glob("references/*/*.baseline.json"))
    assert statuses(run_drift(project, engines)) == dict.fromkeys(engines, "passed")


def test_transformers_4_ignores_the_rope_parameters_of_5(shared, project):
    config = case_config(shared, "rope-parameters-on-transformers-4")
    model = with_random_weights(project.folder / "resaved", config)
    AutoConfig.from_pretrained(model).save_pretrained(model)
    rows = {"resaved": {}}

    with launcher_with_transformers("4.57.6") as launcher:
        refused = run_drift(
            project, rows, "--trtllm-record", f"--trtllm-oracle-launcher={launcher}"
        )
        assert not list(project.folder.glob("references/*/*.json"))
        broken = run_drift(project, rows, "--trtllm-record", f"--trtllm-launcher={launcher}")

    assert_refused(refused, {"resaved": "rope_theta to 500000.0, but the loaded model uses 10000"})
    assert statuses(broken) == {"resaved": "regression"}
    assert statuses(run_drift(project, rows)) == {"resaved": "passed"}
