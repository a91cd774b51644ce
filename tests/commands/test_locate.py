"""`pytest-trtllm locate`, after a real run on a damaged checkpoint."""

import json
import shutil

import pytest
from safetensors.numpy import load_file, save_file

from pytest_trtllm import Drift
from pytest_trtllm.commands.locate import locate
from pytest_trtllm.tasks.drift import signatures
from pytest_trtllm.tasks.drift.compare import fit_signatures
from tests.backends.transformers.test_random_weights import NARROW, synthesized
from tests.plugin.test_next_steps import paste
from tests.support import models
from tests.support.bench import Bench, LocalOracle
from tests.support.project import Project
from tests.tasks.drift.test_signatures import PROMPTS

pytestmark = pytest.mark.slow

MODEL = f"--trtllm-model={models.PYTHIA}@{models.REVISIONS[models.PYTHIA]}"
FLAGS = (MODEL, "--trtllm-checkpoint=export", "--trtllm-dtype=float16")


@pytest.fixture(scope="module")
def failed(tmp_path_factory, pythia):
    project = Project(tmp_path_factory.mktemp("failed"))
    path = shutil.copytree(pythia, project.folder / "export") / "model.safetensors"
    weights = load_file(path)
    weights["gpt_neox.layers.3.attention.dense.weight"][:, 64:96] = 0
    save_file(weights, path, {"format": "pt"})
    outcome = project.run(*FLAGS, "--trtllm-backend=transformers")
    assert (outcome.statuses, "pytest-trtllm locate" in outcome.text) == (["regression"], True)
    shutil.copytree(project.folder / "report", project.folder / "night")
    project.write("night.log", outcome.text)
    return project


def test_the_printed_command_names_the_lost_head_and_adds_a_map_to_the_report(failed):
    shutil.copytree(failed.folder / "night", failed.folder / "report", dirs_exist_ok=True)
    process = paste(failed, (failed.folder / "night.log").read_text(), "the layer with")
    assert process.returncode == 0, process
    assert "located in layer 3, head 2: acts like 0.0" in process.stdout
    [result] = json.loads((failed.folder / "report/results.json").read_text())["results"]
    layers = result["data"]["located"]["layers"]
    assert (result["status"], len(layers), layers.index(max(layers))) == ("regression", 6, 3)
    page = (failed.folder / "report/report.html").read_text(encoding="utf-8")
    assert "The drift by layer" in page
    assert "located in layer 3, head 2" in page


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda result: result["provenance"].update(reference="0"), "another reference"),
        (lambda result: result["data"]["residuals"]["values"].pop(), "are damaged"),
        (lambda result: result["data"].pop("residuals"), "no per-token drift for the selected"),
    ],
)
def test_results_that_do_not_fit_are_refused_and_left_as_they_are(failed, change, message):
    run = json.loads((failed.folder / "night/results.json").read_text())
    change(run["results"][0])
    path = failed.write("other/results.json", json.dumps(run))
    outcome = failed.command("locate", "other", *FLAGS, "--trtllm-backend=transformers")
    assert (outcome.code, message in outcome.text) == (4, True), outcome
    assert json.loads(path.read_text()) == run


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (None, "no single head, matrix or expert"),
        ("int8-weights", "no single head, matrix or expert"),
        ("scaled-matrix", "located in layer 1, output or value projection"),
    ],
)
def test_in_a_mixture_it_finds_one_matrix_or_says_that_none_explains_it(mixture, fault, said):
    run = mixture.examine(mixture.engine(fault, dtype="float16"))
    check = run.task.set_up(run.measured, run.inputs)
    values = fit_signatures(check, run.measured.output.stages[""]).residuals.values
    residuals = signatures.residuals(run.inputs.reference, values, "float16", "top-k")
    oracle = LocalOracle(models.deployment(mixture.folder))
    location = locate(oracle, mixture.task.requests, mixture.reference, residuals)
    assert location.lines()[0].startswith(said), location.lines()


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    config = {"model_type": "mixtral", "num_hidden_layers": 3, "num_local_experts": 4}
    folder = synthesized(tmp_path_factory.mktemp("mixture"), config | NARROW)
    return Bench(folder, Drift(PROMPTS), dtypes=("float16",))
