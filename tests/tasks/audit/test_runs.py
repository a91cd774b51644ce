"""The audit as users run it: from its page, on a request log, and among an export's defaults."""

import json
import re
import shlex

import pytest
from safetensors.torch import load_file, save_file

from tests.backends.transformers.test_random_weights import synthesized
from tests.support.models import ROOT

from .rigs import DENSE

pytestmark = pytest.mark.slow


@pytest.fixture
def model(project):
    """A small model with random weights, under the name of the page's."""
    folder = synthesized(project.folder / "source", DENSE | {"num_hidden_layers": 2})
    (project.folder / "models").mkdir()
    return folder.rename(project.folder / "models/pythia-14m")


def test_the_pages_command_passes_and_stores_nothing(project, model):
    [line] = re.findall("^pytest-trtllm (.*)", (ROOT / "docs/audit.md").read_text(), re.M)
    flags = "--trtllm-references=references", "--trtllm-record"
    outcome = project.command(*shlex.split(line), *flags, LLM_MODELS_ROOT="models")
    assert (outcome.code, outcome.statuses) == (0, ["passed"]), outcome
    assert outcome.results[0]["tokens"] == 48 * 96
    assert not list(project.folder.glob("references/**/*.json"))


def test_a_large_fault_is_named_and_no_report_quotes_a_logged_prompt(project, model):
    bodies = [{"model": "m", "prompt": f"Marlowe {n} owes {7 * n} crowns"} for n in range(12)]
    project.write("traffic.jsonl", "\n".join(map(json.dumps, bodies)))
    suite = {"audit": {"prompts": "traffic.jsonl", "requests": 12, "max_new_tokens": 32}}
    rows = [
        {"model": str(model), "dtype": "float16", "suites": [suite], "options": {"fault": fault}}
        for fault in ("bad-row", "rope-base")
    ]
    project.write("accuracy.yaml", {"backend": "transformers", "models": rows})
    outcome = project.run("--trtllm-config=accuracy.yaml", "--trtllm-search-timeout=600")
    assert (outcome.code, outcome.statuses) == (1, ["regression"] * 2), outcome
    assert "the RoPE base acts like 12,000, not 10,000" in outcome.text
    assert "traffic.jsonl" in outcome.text
    reports = [path.read_text() for path in (project.folder / "report").iterdir()]
    assert not any("Marlowe" in text for text in (outcome.text, *reports))


def test_a_passing_audit_lets_drift_pass_under_a_high_noise_floor(project, model):
    # Sharper attention makes more of the rounding of a 4-bit KV cache.
    weights = load_file(model / "model.safetensors")
    sharpened = {name: 3 * weight for name, weight in weights.items() if "q_proj" in name}
    save_file(weights | sharpened, model / "model.safetensors", {"format": "pt"})

    def run(*flags, **keys):
        suites = ["drift", {"audit": {"requests": 24, "max_new_tokens": 32}}]
        row = {"model": str(model), "dtype": "bfloat16", "kv_cache_dtype": "nvfp4", **keys}
        project.write(
            "accuracy.yaml", {"backend": "transformers", "models": [row | {"suites": suites}]}
        )
        flags = "--trtllm-record", "--trtllm-references=references", *flags
        outcome = project.run("--trtllm-config=accuracy.yaml", *flags)
        return outcome, {result["gate"]: result for result in outcome.results}

    outcome, results = run()
    assert (outcome.code, results["audit"]["status"]) == (0, "passed"), outcome.text
    assert results["drift"]["data"]["floor"] > 0.1
    assert results["audit"]["tokens"] == 24 * 32

    outcome, results = run("-k", "test_drift")
    assert [finding["rule"] for finding in results["drift"]["data"]["findings"]] == ["high-floor"]

    outcome, results = run(options={"fault": "scaled-matrix"})
    assert [results[gate]["status"] for gate in ("drift", "audit")] == [
        "inconclusive",
        "regression",
    ], outcome.text
