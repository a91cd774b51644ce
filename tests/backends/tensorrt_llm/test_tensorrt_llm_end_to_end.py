"""The bundled drift suite on the stand-in, through the command, real workers and the cache."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from safetensors.numpy import load_file, save_file

from tests.standin import harness
from tests.support import models
from tests.tasks.workloads.cache_rigs import SOURCE

PYTHIA = {"model": models.PYTHIA, "revision": models.REVISIONS[models.PYTHIA]}


@pytest.fixture
def drift(tmp_path, pythia):
    """Runs one configuration. Returns the finished process and its one result."""

    def run(release, row=PYTHIA, **config):
        row = {"suites": ["drift"], **row, "configs": [{"dtype": "float32", **config}]}
        (tmp_path / "accuracy.yaml").write_text(json.dumps({"version": 1, "models": [row]}))
        command = [sys.executable, "-m", "pytest", "--trtllm-bundled", "-s"]
        command += ["--trtllm-config", "accuracy.yaml", "--trtllm-report", "report"]
        environment = {**os.environ, **harness.environment(release), "CUDA_VISIBLE_DEVICES": "0"}
        environment |= {"TRTLLM_TEST_CACHE": str(tmp_path / "cache"), "NVIDIA_TF32_OVERRIDE": "0"}
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600
        )
        print(done.stdout, done.stderr)
        [result] = json.loads((tmp_path / "report" / "results.json").read_text())["results"]
        assert (result["backend"], result["device"]) == ("tensorrt-llm", "Stand-in")
        return done, result

    return run


@pytest.mark.parametrize(
    ("release", "options", "evidence", "note"),
    [
        ("1.0", {}, "chosen", "only the chosen token's logprob"),
        ("1.2", {"speculative_config": {"decoding_type": "MTP"}}, "tokens", "speculation"),
        ("1.3", {}, "top-k", "by the top 5 logprobs"),
    ],
    ids=["1.0", "1.2-mtp", "1.3"],
)
def test_drift_passes_on_the_best_evidence_there_is(drift, release, options, evidence, note):
    done, result = drift(release, options=options)
    assert (done.returncode, result["status"]) == (0, "passed")
    assert result["data"]["evidence"] == evidence
    assert any(note in line for line in result["details"])


def test_a_failure_names_a_lossy_option_and_what_its_suite_changed(drift):
    relaxed = {"decoding_type": "MTP", "use_relaxed_acceptance_for_thinking": True}
    row = {"model": str(SOURCE), "no_weights": True, "suites": ["pressure"]}
    options = {"speculative_config": relaxed, "kv_cache_config": {"use_kv_cache_manager_v2": False}}
    done, result = drift("1.4", row, options=options)
    assert (done.returncode, result["status"]) == (1, "regression")
    assert "use_relaxed_acceptance_for_thinking" in result["details"][0]
    assert any("kv_cache_config.max_tokens 1024" in line for line in result["details"])


def test_an_engine_is_built_once(drift, tmp_path):
    engines = []
    for _ in range(2):
        done, result = drift("1.2", flow="engine")
        assert (done.returncode, result["status"]) == (0, "passed")
        [engine] = (tmp_path / "cache").rglob("rank0.engine")
        engines.append(
            (engine, engine.stat().st_mtime_ns, "building pythia-14m" in done.stdout + done.stderr)
        )
    assert engines == [(*engines[0][:2], True), (*engines[0][:2], False)]


def test_a_damaged_checkpoint_is_a_regression_even_on_the_weakest_logprobs(drift, pythia, tmp_path):
    damaged = shutil.copytree(pythia, tmp_path / "damaged", copy_function=shutil.copyfile)
    weights = load_file(damaged / "model.safetensors")
    weights["gpt_neox.layers.3.attention.dense.weight"][:, :32] = 0  # one attention head
    save_file(weights, damaged / "model.safetensors", metadata={"format": "pt"})
    done, result = drift("1.0", checkpoint=str(damaged))
    assert (done.returncode, result["status"]) == (1, "regression")
