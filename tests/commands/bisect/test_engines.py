"""Whole bisections, and the scripts that they write, run before and after the mending."""

import json
import shutil

import pytest
from safetensors.numpy import load_file, save_file

from pytest_trtllm import Drift, Similarity
from pytest_trtllm.commands.bisect.features import features_of, with_only
from tests.standin import harness
from tests.support import models

PROMPTS = ["The capital of France is", "def add(a, b):", "It was a dark and", "1, 2, 3,"]
TASK = Drift(PROMPTS)
WRONG = "TRTLLM_STANDIN_WRONG"
# Each feature that is on costs loads.
QUIET = {"max_batch_size": 1, "options": {"enable_autotuner": False}}


@pytest.fixture
def standin(monkeypatch):
    def install(release, wrong):
        monkeypatch.setenv(WRONG, wrong)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
        monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
        installed.append(harness.installed(release))
        installed[-1].__enter__()

    installed = []
    yield install
    for each in installed:
        each.__exit__(None, None, None)


@pytest.fixture
def damaged(pythia, tmp_path):
    folder = shutil.copytree(pythia, tmp_path / "damaged", copy_function=shutil.copyfile)
    weights = load_file(folder / "model.safetensors")
    weights["gpt_neox.layers.3.attention.dense.weight"][:, :32] = 0  # one attention head
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def test_the_command_finds_two_defaults_that_fail_together(project, pythia):
    key = "hunter2hunter2"
    options = {"enable_autotuner": False, "env_overrides": {"MY_SECRET": key}}
    row = {"model": models.PYTHIA, "revision": models.REVISIONS[models.PYTHIA], "dtype": "float32"}
    project.write("accuracy.yaml", {"models": [{**row, **QUIET, "options": options}]})
    project.write("report/summary.md", "of the run that failed")
    flags = ["--trtllm-config", "accuracy.yaml", "--trtllm-report=report", "-m", "drift"]
    environment = harness.environment("1.3") | {"CUDA_VISIBLE_DEVICES": "0"}
    outcome = project.command("bisect", *flags, **environment, **{WRONG: "graphs+overlap"})
    assert outcome.code == 0, outcome
    assert "It fails with only CUDA graphs and the overlap scheduler on together." in outcome.text
    assert "off and the rest as configured, it passes." in outcome.text
    # The oracle recorded the reference, so the engine's options are news and its package is not.
    assert "enable_autotuner=false" in outcome.text
    assert "tensorrt_llm: unset" not in outcome.text
    assert (project.folder / "report/summary.md").read_text() == "of the run that failed"
    [script] = project.folder.glob("reproduce-*.py")
    assert f"python {script.name}" in outcome.text
    assert key not in outcome.text + script.read_text()
    alone = project.python(script, **environment, **{WRONG: "graphs+overlap"})
    assert (alone.code, "FAULT" in alone.text) == (1, True), alone


@pytest.mark.parametrize(
    ("release", "fields", "wrong", "said"),
    [
        (
            "1.0",
            {
                "options": {
                    "speculative_config": {"decoding_type": "NGram"},
                    "disable_overlap_scheduler": True,
                    "cuda_graph_config": None,
                    "enable_autotuner": False,
                }
            },
            "reuse,speculation",
            "It fails with only block reuse on.\nIt also fails with only speculation on.\n",
        ),
        ("1.2", {"flow": "engine", "options": {}}, "always", "It still fails with everything off."),
    ],
    ids=["either", "always"],
)
def test_a_script_fails_until_the_library_is_mended(
    bisect, standin, run_here, monkeypatch, release, fields, wrong, said
):
    standin(release, wrong)
    status, text = bisect(TASK, **{**QUIET, **fields})
    assert (status, said in text, run_here()) == (0, True, 1)
    monkeypatch.delenv(WRONG)
    assert run_here() == 0


def test_what_passes_or_cannot_run_is_not_bisected(bisect, script):
    status, text = bisect(TASK, backend="transformers")
    assert (status, "It does not fail here." in text) == (1, True)
    status, text = bisect(TASK, backend="transformers", tp=3)
    assert (status, "gives no verdict:\n  config error" in text) == (1, True)
    assert not script.exists()


def test_a_derived_checkpoint_can_be_switched_off(pythia, damaged):
    deployment = models.deployment(pythia, checkpoint=str(damaged), derived=True)
    switchable, _ = features_of(models.with_weights(deployment, damaged))
    plain = with_only(deployment.spec, switchable, enabled=())
    assert (plain.checkpoint, plain.derived) == (None, False)


def test_a_damaged_checkpoint_is_named_and_shown_by_plain_transformers(
    bisect, damaged, pythia, run_here
):
    status, text = bisect(TASK, backend="transformers", checkpoint=str(damaged))
    assert (status, "It fails with only the checkpoint damaged on.\n" in text) == (0, True)
    assert (run_here(), run_here(pythia), run_here(damaged / "absent")) == (1, 0, 2)


def test_a_users_text_stays_data(bisect, damaged, pythia, run_here, script, tmp_path):
    nasty = f'"""\'\'\'\n{{0}}\\ \u2028 東京 \nopen({json.dumps(str(tmp_path / "ran"))}, "w") #'
    task = Similarity([nasty, *PROMPTS], threshold=0.95)
    assert bisect(task, backend="transformers", checkpoint=str(damaged), max_batch_size=1)[0] == 0
    assert repr(nasty) in script.read_text(encoding="utf-8")
    assert (run_here(), run_here(pythia)) == (1, 0)
    assert not (tmp_path / "ran").exists()
