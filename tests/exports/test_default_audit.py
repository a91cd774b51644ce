"""The audit among an export's default suites, on real NVFP4 exports, whose noise floor is high."""

import json

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture
def run(project, originals, exported):
    words = "oak elm ash yew fir box bay fig gum may ivy rue".split()  # noqa: SIM905
    rows = [{"prompt": f"The {word} tree is", "max_new_tokens": 16} for word in words]
    project.write("prompts.jsonl", "\n".join(map(json.dumps, rows)))

    def with_row(*flags, **keys):
        row = {"model": str(originals["smollm"]), "dtype": "bfloat16", "prompts": "prompts.jsonl"}
        row |= {"checkpoint": str(exported["smollm", "modelopt-nvfp4"]), **keys}
        project.write("accuracy.yaml", {"backend": "transformers", "models": [row]})
        flags = "--trtllm-config=accuracy.yaml", "--trtllm-record", *flags
        outcome = project.run(*flags)
        return outcome, {result["gate"]: result for result in outcome.results}

    return with_row


def rules(result):
    return [finding["rule"] for finding in result["data"]["findings"]]


def test_it_lets_drift_pass_under_a_high_floor_unless_it_finds_a_fault(run):
    engine_only = "-k", "not test_export"
    outcome, results = run(*engine_only)
    assert (outcome.code, sorted(results)) == (0, ["audit", "drift"]), outcome
    assert results["drift"]["data"]["floor"] > 0.1
    assert results["audit"]["status"] == "passed"

    outcome, results = run("-k", "test_drift")
    assert rules(results["drift"]) == ["high-floor"], outcome

    outcome, results = run(*engine_only, options={"fault": "skipped-feed-forward"})
    assert results["audit"]["status"] == "regression", outcome
    assert results["drift"]["status"] != "passed"
