"""Engines that run an export are judged against its own oracle, from the first time on."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from pytest_trtllm import Drift
from pytest_trtllm.tasks.task import DATA
from tests.support.bench import Bench

SHORT = Drift.from_file(DATA / "short.jsonl")


def bench(pythia, export, **fields):
    return Bench(
        pythia, SHORT, checkpoint=str(export), dtypes=["float16"], dtype="float16", **fields
    )


def test_one_misread_scale_of_a_4_bit_export_is_a_regression(pythia, exported):
    own = bench(pythia, exported["pythia", "llmcompressor-int4"])
    engine = own.engine()
    assert own.judge(engine).status == "passed"
    with torch.no_grad():
        engine.engine.model.gpt_neox.layers[3].mlp.dense_4h_to_h.weight *= 1.25
    assert own.judge(engine).status == "regression"


def test_quantised_activations_have_a_simulated_floor(pythia, exported):
    own = bench(pythia, exported["pythia", "llmcompressor-fp8"])
    assert own.reference.facts["simulated"]
    assert [own.verdict(dtype=dtype).status for dtype in ("float16", "float32")] == ["passed"] * 2
    assert own.verdict("skipped-feed-forward").status == "regression"


FLAGS = ("--trtllm-backend=transformers", "--trtllm-config=accuracy.yaml")
BRIEF = {"drift": {"prompts": "prompts.txt", "max_new_tokens": 36}}


@pytest.fixture
def user(project, pythia):
    project.write("prompts.txt", "My order has not\nTo reset a password,\nimport os\nThe sea was\n")

    def configure(**row):
        given = {"model": str(pythia), "dtype": "float16", "suites": [BRIEF], **row}
        project.write("accuracy.yaml", {"models": [given]})
        return project

    return configure


def test_one_command_answers_all_three_questions(user, pythia, exported):
    export = exported["pythia", "llmcompressor-int4"]
    flags = FLAGS[0], f"--trtllm-model={pythia}", f"--trtllm-checkpoint={export}"
    flags += "--trtllm-dtype=float16,float32", "--trtllm-prompts=prompts.txt"
    # The audit among the defaults has a test of its own, on fewer tokens.
    flags += "-k", "not test_audit"
    outcome = user().run(*flags, "--trtllm-record", "--trtllm-quantization=w4a16")
    found = sorted(
        (result["task"].partition("-p")[0], result["status"]) for result in outcome.results
    )
    assert outcome.code == 0, outcome
    assert found == [
        *[("drift", "recorded")] * 2, ("export", "passed"), ("export-cost", "passed")
    ]  # fmt: skip
    assert "quantisation's cost: perplexity" in outcome.text
    assert "says quantization=fp8, but" in user().run(*flags, "--trtllm-quantization=fp8").text
    row = {"checkpoint": str(export), "backends": ["openai"], "suites": [BRIEF, "export"]}
    alone = user(**row).run(*FLAGS)
    assert (alone.code, sorted(alone.statuses)) == (1, ["passed", "passed", "skipped"]), alone
    files_only = user(checkpoint=str(export), suites=["export"]).run(*FLAGS)
    assert "trtllm: checking files with no engine, on " in files_only.text
    assert "2 passed; no engine ran" in files_only.text


def test_an_fp8_cache_gets_a_first_verdict_and_its_old_baseline_still_counts(user, originals):
    model = str(originals["smollm"])
    assert user(model=model).run(*FLAGS, "--trtllm-record").code == 0
    project = user(model=model, kv_cache_dtype="fp8")
    first = project.run(*FLAGS)
    assert first.statuses == ["inconclusive"], first
    assert "no reference of its own yet" in first.text
    assert project.run(*FLAGS, "--trtllm-accept", "--trtllm-accept-reason=as ever").code == 0
    [result] = project.run(*FLAGS, "--trtllm-record").results
    assert result["status"] == "recorded"
    assert "the floor simulates" in str(result["details"])
    [own] = project.folder.glob("references/*/*-dequantised.????????.json")
    [finer] = json.loads(own.read_text())["signatures"]["finer floors"]["float16"]
    assert finer["omitted"] == ["KV cache"]
    assert any(line.startswith("also: ") for line in result["details"])
    listed = project.command("references", *FLAGS).text
    assert listed.count(" yes ") == 3, listed


def test_exports_share_a_baseline_by_its_name(user, exported, tmp_path):
    sound = str(exported["pythia", "llmcompressor-int4"])
    flags = (*FLAGS, "--trtllm-record", "--trtllm-accept", "--trtllm-accept-reason=4 bits")
    assert user(checkpoint=sound, baseline="prod").run(*flags).code == 0
    [shared] = [p for p in tmp_path.glob("references/*/*-prod-*") if "dequantised" not in p.name]
    assert json.loads(shared.read_text())["kind"] == "baseline"
    later = str(shutil.copytree(sound, tmp_path / "december"))
    # Other files, so that it has no reference of its own.
    config = Path(later, "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"exported": "december"}))
    outcome = user(checkpoint=later, baseline="prod").run(*FLAGS)
    assert "the accepted baseline" in str(outcome.results[0]["details"]), outcome
