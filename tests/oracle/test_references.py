"""Stored references that another release of transformers recorded."""

import io
import shutil
from contextlib import nullcontext
from dataclasses import replace

import pytest

from pytest_trtllm.core.errors import StaleReference
from pytest_trtllm.core.frozen import thaw
from pytest_trtllm.core.settings import Settings
from pytest_trtllm.runner import reference_agreement as agreement
from pytest_trtllm.runner.reference_check import refuse_known_bug
from pytest_trtllm.runner.session import Session
from pytest_trtllm.store.references import Key, Reference, References, read
from pytest_trtllm.tasks.text.task import Text
from tests.support import models
from tests.support.bench import LocalOracle
from tests.support.project import Project

from .conftest import TINY, rules_of, run_drift, with_random_weights

pytestmark = pytest.mark.slow
CONFIG = TINY | {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}
MISREAD = TINY | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """A project with references of `model`, and of `misread`: its weights with another RoPE."""
    project = Project(tmp_path_factory.mktemp("recorded"))
    with_random_weights(project.folder / "model", CONFIG)
    with_random_weights(project.folder / "misread", MISREAD)
    run_drift(project, {"model": {}, "misread": {}}, "--trtllm-record")
    return project.folder


def store_reference(project, recorded, source, release, *, self_checked):
    """Give `model` the reference of `source`, as if that release had recorded it."""
    shutil.copytree(recorded / "model", project.folder / "model")
    [key] = (read(path).key for path in recorded.glob("references/model/*.json"))
    [reference] = (read(path).reference for path in recorded.glob(f"references/{source}/*.json"))
    provenance = thaw(reference.provenance) | {"versions": {"transformers": release}}
    if not self_checked:
        del provenance["self-checked"]
    references = References([project.folder / "references"])
    return references.save(key, replace(reference, provenance=provenance))


def test_no_engine_passes_on_a_reference_from_a_release_with_a_known_bug(project, recorded):
    path = store_reference(project, recorded, "model", "4.57.6", self_checked=False)
    result = run_drift(project, {"model": {}}, "--trtllm-record")["model"]
    assert result["status"] == "stale reference"
    assert f"rm {path}" in result["summary"]


@pytest.mark.parametrize(
    ("longest", "self_checked", "is_stale"),
    [(256, False, False), (257, False, True), (None, False, True), (640, True, False)],
)
def test_an_earlier_reference_beyond_longropes_original_length_is_stale(
    shared, tmp_path, longest, self_checked, is_stale
):
    demand = {"longest_input": 9, "mean_input": 9, "mean_output": 9, "requests": 1}
    facts = {"demand": demand | {"longest_sequence": longest}} if longest else {}
    provenance = {"oracle": "transformers", "versions": {"transformers": "5.27.1"}}
    reference = Reference([], facts, provenance | {"self-checked": self_checked})
    session = Session(Settings(references=[tmp_path]), io.StringIO())
    deployment = models.deployment(shared / "cases/phi3-longrope/tiny")
    with pytest.raises(StaleReference) if is_stale else nullcontext():
        refuse_known_bug(session, deployment, Key("phi3", "long", {}), reference)


def test_a_reference_that_the_oracle_does_not_reproduce_blames_no_engine(project, recorded):
    path = store_reference(project, recorded, "misread", "5.26.0", self_checked=True)
    result = run_drift(project, {"model": {}})["model"]
    assert (result["status"], rules_of(result)) == ("inconclusive", ["doubtful-reference"])

    # A floor that was added now would take the gap between the releases for rounding.
    before = path.read_bytes()
    result = run_drift(project, {"model": {"dtype": "float16"}}, "--trtllm-record")["model"]
    assert (result["status"], path.read_bytes()) == ("stale reference", before)


def test_a_reference_that_the_oracle_reproduces_leaves_the_engine_at_fault(project, recorded):
    store_reference(project, recorded, "model", "5.26.0", self_checked=True)
    result = run_drift(project, {"model": {"options": {"fault": "int4-weights"}}})["model"]
    assert result["status"] == "regression"
    assert any("reproduces the reference" in line for line in result["details"])


def test_a_reference_without_logprobs_is_tested_by_its_witness(recorded):
    right, wrong = (LocalOracle(models.deployment(recorded / n)) for n in ("model", "misread"))
    task, bare = Text(), Reference([{"tokens": [1]}], {}, {})
    assert not agreement.can_be_tested(task, bare)
    reference = replace(bare, provenance=agreement.witness(right, task, bare))
    assert agreement.drift_from(right, task, reference) < agreement.TOLERANCE / 10
    assert agreement.drift_from(wrong, task, reference) > agreement.TOLERANCE * 10
