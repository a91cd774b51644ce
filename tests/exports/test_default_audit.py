"""The audit among an export's default suites, on a real export."""

import json

import pytest

from tests.runner.test_config import cases

pytestmark = pytest.mark.slow


@pytest.fixture
def row(pythia, exported):
    export = exported["pythia", "llmcompressor-int4"]
    return {"model": str(pythia), "dtype": "float16", "checkpoint": str(export)}


def test_only_a_row_that_names_no_suites_gets_it(project, row):
    def suites(row):
        return {case.suite for case in cases(project.write("accuracy.yaml", {"models": [row]}))}

    assert suites(row) == {"export", "drift", "audit"}
    assert suites(row | {"suites": ["drift"]}) == {"drift"}
    assert suites({"model": row["model"]}) == {"drift"}


def test_it_runs_on_the_exports_own_weights(project, row):
    prompts = [{"prompt": f"Chapter {number}. The", "max_new_tokens": 8} for number in range(48)]
    project.write("prompts.jsonl", "\n".join(map(json.dumps, prompts)))
    row["prompts"] = "prompts.jsonl"
    project.write("accuracy.yaml", {"backend": "transformers", "models": [row]})
    outcome = project.run("--trtllm-config=accuracy.yaml", "-k", "test_audit")
    assert (outcome.code, outcome.statuses) == (0, ["passed"]), outcome.text


def test_it_is_skipped_where_the_oracle_would_take_too_long(inline, row, monkeypatch):
    monkeypatch.setattr("pytest_trtllm.runner.auditing.LARGEST_ON_CPU_GIB", 0)
    inline.write("accuracy.yaml", {"backend": "transformers", "models": [row | {"device": "cpu"}]})
    outcome = inline.pytest("--trtllm-config=accuracy.yaml", "-k", "test_audit")
    assert outcome.statuses == ["skipped"], outcome.text
    assert "name the suite" in outcome.results[0]["summary"]
