"""The drift suite on an engine that we did not write, against the stored references.

conda-forge builds llama.cpp without AVX, so SmolLM2 on all 24 prompts takes twenty minutes.
TRTLLM_LLAMA_CPP=all asks for that. By default every third prompt is used, and all but one test run
pythia-14m, which needs an 18th of the arithmetic.
"""

import json
import os
import subprocess
import sysconfig
from dataclasses import replace
from pathlib import Path

import pytest

from pytest_trtllm import Drift
from pytest_trtllm.core.spec import short_name
from pytest_trtllm.store.references import References
from pytest_trtllm.tasks.task import DATA
from tests.support import models
from tests.support.bench import Bench, key_of
from tests.support.llama_cpp import gguf_of, server_command
from tests.support.server_commands import running

pytestmark = pytest.mark.slow

PROGRAM = Path(sysconfig.get_path("scripts"), "pytest-trtllm")
IS_WHOLE = os.environ.get("TRTLLM_LLAMA_CPP") == "all"
MODEL = models.SMOLLM if IS_WHOLE else models.PYTHIA
EVERY = 1 if IS_WHOLE else 3
# One for each prompt, so that they share a batch.
SLOTS = 24 // EVERY
KEY = "sk-not-a-real-key"


def part_of_the_suite(folder, model):
    """Some of the bundled prompts, with their rows of the stored reference. Nothing is recorded."""
    lines = (DATA / "short.jsonl").read_text(encoding="utf-8").splitlines()
    (folder / "part.jsonl").write_text("\n".join(lines[::EVERY]), encoding="utf-8")
    model_dir, name = models.folder(model), short_name(model)
    whole = Bench(model_dir, Drift.short(), name=name).reference
    key = key_of(model_dir, name, Drift.from_file(folder / "part.jsonl"))
    signatures = {**whole.signatures, "rows": whole.signatures["rows"][::EVERY]}
    part = replace(whole, rows=whole.rows[::EVERY], signatures=signatures)
    References([folder / "references"]).save(key, part)
    return {"drift": {"prompts": "part.jsonl"}}


def drift(folder, row, *flags, model=MODEL):
    """The exit status and the one result of a user's run in `folder`."""
    pinned = {"model": model, "revision": models.REVISIONS[model]}
    suite = "drift" if IS_WHOLE else part_of_the_suite(folder, model)
    config = {"models": [{**pinned, "suites": [suite], "configs": [row]}]}
    (folder / "accuracy.yaml").write_text(json.dumps(config))
    command = [PROGRAM, "run", "--trtllm-config", "accuracy.yaml"]
    command += ["--trtllm-report", "report", *flags]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=1800)
    print(done.stdout, done.stderr)
    reports = [path.read_text() for path in (folder / "report").iterdir()]
    assert KEY not in "".join([done.stdout, done.stderr, *reports])
    [result] = json.loads((folder / "report/results.json").read_text())["results"]
    assert result["backend"] == "openai"
    return done.returncode, result


def started(weights, dtype, *extra):
    server = server_command(*extra, slots=SLOTS)
    return {"backend": "openai", "dtype": dtype, "checkpoint": str(weights), "server": server}


def assert_passed(code, result):
    assert (code, result["status"], result["data"]["evidence"]) == (0, "passed", "top-k")


def assert_drifted(code, result):
    """By its ratio, which a server that merely broke would not have."""
    assert (code, result["status"]) == (1, "regression")
    assert result["measured"] > result["limit"]


def test_float16_passes_at_a_url_with_an_api_key(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TRTLLM_TEST_API_KEY", KEY)
    weights = str(gguf_of(MODEL, "float16", tmp_path_factory))
    words = server_command("--api-key", KEY, slots=SLOTS)
    with running([word.replace("{checkpoint}", weights) for word in words], 120, "/health") as url:
        flags = ["--trtllm-backend", "openai", "--trtllm-url", url]
        assert_passed(*drift(tmp_path, {"dtype": "float16"}, *flags))


def test_undeclared_8_bit_weights_are_judged_as_what_their_file_says(tmp_path, tmp_path_factory):
    row = started(gguf_of(MODEL, "q8_0", tmp_path_factory), "float16")
    code, result = drift(tmp_path, row, "--trtllm-accept")
    assert (code, result["status"], "q8_0" in result["configuration"]) == (0, "recorded", True)


def test_an_8_bit_cache_declared_as_float16_fails(tmp_path, tmp_path_factory):
    cache = ["--cache-type-k", "q8_0", "--cache-type-v", "q8_0"]
    row = started(gguf_of(MODEL, "float16", tmp_path_factory), "float16", *cache)
    assert_drifted(*drift(tmp_path, row))


def test_bfloat16_passes(tmp_path, tmp_path_factory):
    # In bfloat16, pythia-14m's noise floor is too high for any verdict.
    row = started(gguf_of(models.SMOLLM, "bfloat16", tmp_path_factory), "bfloat16")
    assert_passed(*drift(tmp_path, row, model=models.SMOLLM))


def test_weights_with_the_wrong_rope_permutation_fail(tmp_path, tmp_path_factory):
    # In float32, so that the permutation is all that is wrong. It also runs three times as fast.
    weights = gguf_of(MODEL, "float32", tmp_path_factory, wrong_rope=True)
    assert_drifted(*drift(tmp_path, started(weights, "float16")))
