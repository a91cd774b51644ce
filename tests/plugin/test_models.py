"""The plugin as users meet it: real pytest processes, workers and models."""

import json
import shlex
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from pytest_trtllm.store.bundled import bundled
from tests.support.project import Project

EMBEDDED = ("--trtllm-backend", "transformers")


pytestmark = pytest.mark.slow


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def printed_command(text, after):
    line = next(line for line in text.splitlines() if line.startswith(after))
    return shlex.split(line.removeprefix(after))


class TestAModelThatWeShipNothingFor:
    """Each test starts from a project in which the reference has just been recorded."""

    ARGUMENTS = (*EMBEDDED, "--trtllm-model", "mine", "--trtllm-suites", "drift",
                 "--trtllm-dtype", "float32", "--trtllm-prompts", "prompts.txt",
                 "--trtllm-references", "refs")  # fmt: skip

    @pytest.fixture(scope="class")
    @classmethod
    def recorded(cls, tmp_path_factory, pythia):
        project = Project(tmp_path_factory.mktemp("recorded"))
        shutil.copytree(pythia, project.folder / "mine")
        project.write("prompts.txt", "The ferry leaves at\nimport os\nMon chat est\nOnce upon a\n")
        missing = project.run(*cls.ARGUMENTS, "--junitxml=junit.xml")
        assert (missing.code, missing.statuses) == (1, ["missing reference"])
        assert missing.report["loads"] == []
        assert not (project.folder / "refs").exists()
        suite = ElementTree.parse(project.folder / "junit.xml").find("testsuite")
        assert (suite.get("errors"), suite.get("failures")) == ("1", "0")

        command = printed_command(missing.text, "To record it: pytest-trtllm ")
        outcome = project.command(*command)
        assert (outcome.code, outcome.statuses) == (0, ["recorded"]), outcome
        return project.folder

    @pytest.fixture
    def project(self, recorded, tmp_path):
        return Project(shutil.copytree(recorded, tmp_path / "elsewhere"))

    def damage(self, project, name):
        path = project.folder / name / "model.safetensors"
        weights = load_file(path)
        key = "gpt_neox.layers.3.attention.dense.weight"
        weights[key] = np.where(np.arange(128) < 32, 0, weights[key]).astype(weights[key].dtype)
        save_file(weights, path, {"format": "pt"})

    def test_it_passes_and_every_report_names_what_ran(self, project):
        outcome = project.run(*self.ARGUMENTS, "--junitxml=junit.xml")
        assert (outcome.code, outcome.statuses) == (0, ["passed"])
        (result,) = outcome.results
        assert (result["backend"], result["tokens"]) == ("transformers", 4 * (36 + 1))
        assert "trtllm: backend transformers, on " in outcome.text
        assert f"accuracy: 1 passed; transformers on {result['device']}; 148 tokens" in outcome.text
        assert f"drift {result['measured']:.2f}x floor  {result['limit']:.2f}x" in outcome.text
        found = ElementTree.parse(project.folder / "junit.xml").iter("property")
        properties = {one.get("name"): one.get("value") for one in found}
        assert properties["trtllm_status"] == "passed"
        assert float(properties["trtllm_measured"]) == result["measured"]

    def test_a_damaged_checkpoint_fails_and_is_accepted_only_with_a_reason(self, project):
        shutil.copytree(project.folder / "mine", project.folder / "damaged")
        self.damage(project, "damaged")
        arguments = (*self.ARGUMENTS, "--trtllm-checkpoint", "damaged")
        refused = project.run(*arguments, "--trtllm-accept", "--trtllm-record")
        assert (refused.code, refused.statuses) == (1, ["regression"])
        assert "1 failed" in refused.text
        assert "--trtllm-accept-reason" in refused.text
        assert len(list(project.folder.glob("refs/mine/*"))) == 1

        again = project.command(*printed_command(refused.text, "To run it again: pytest-trtllm "))
        [result] = json.loads((project.folder / "trtllm-rerun/results.json").read_text())["results"]
        assert (again.code, result["status"]) == (1, "regression")

        accepted = project.run(*arguments, "--trtllm-accept", "--trtllm-accept-reason", "pruned")
        assert (accepted.code, accepted.statuses) == (0, ["recorded"])
        (baseline,) = project.folder.glob("refs/mine/*.transformers-damaged-float32.baseline.json")
        assert json.loads(baseline.read_text())["provenance"]["reason"] == "pruned"
        assert project.run(*arguments).statuses == ["passed"]

    def test_changed_weights_or_prompts_make_the_reference_stale(self, project):
        project.write("prompts.txt", "Something else\n")
        outcome = project.run(*self.ARGUMENTS)
        assert (outcome.code, outcome.statuses) == (1, ["stale reference"])
        assert "it was recorded for 4 prompts, and the check now has 1" in outcome.text
        assert "To record it: " in outcome.text
        self.damage(project, "mine")
        outcome = project.run(*self.ARGUMENTS)
        assert (outcome.code, outcome.statuses) == (1, ["stale reference"])
        assert "the weights of mine changed" in outcome.text
        assert "--trtllm-update" in outcome.text


def test_tests_of_one_spec_share_a_load_however_they_are_spread(project, pythia):
    project.write(
        "test_it.py",
        f"""
        import pytest
        from pytest_trtllm import *

        pytestmark = [pytest.mark.accuracy, pytest.mark.llm({str(pythia)!r}, dtype="float32")]
        KNOWN = Similarity(["1 2 3 4 5 6 7 8"], expected=[" 7 8 7"], max_new_tokens=3)

        def test_first(llm, llm_reference, llm_model_dir, llm_models_root):
            assert (llm_model_dir / "config.json").exists() and llm_models_root is None
            assert llm_reference.check(llm, KNOWN).status == "passed"

        @pytest.mark.llm(dtype="float16")
        def test_between(llm, llm_reference):
            assert llm.info.precision.dtype == "float16"
            llm_reference.check(llm, KNOWN)

        def test_last(llm, llm_factory):
            (read,) = llm_factory().prefill(["1 2 3"], OutputConfig(context_logits=True))
            assert (len(read.context_logits), len(read.token_ids)) == (3, 1)
            assert llm.decode(llm.encode("1 2 3")) == "1 2 3"
        """,
    )
    outcome = project.pytest(*EMBEDDED)
    assert (outcome.code, sorted(outcome.statuses)) == (0, ["passed", "passed", "ran"]), outcome
    assert len(outcome.report["loads"]) == 2


def test_two_xdist_workers_record_a_reference_once(project):
    project.write("prompts.txt", "The ferry leaves at\nimport os\n")
    row = {"model": str(bundled("suites") / "models/llama"), "no_weights": True, "dtype": "float32"}
    row |= {"prompts": "prompts.txt", "configs": [{}, {"max_batch_size": 1, "warmup": True}]}
    project.write("accuracy.yaml", {"models": [row]})
    outcome = project.run("--trtllm-config=accuracy.yaml", *EMBEDDED, "--trtllm-record", "-n", "2")
    assert (outcome.code, sorted(outcome.statuses)) == (0, ["passed", "recorded"]), outcome
    assert outcome.text.count("\nrecording llama-random") == 1


def test_an_option_that_the_backend_lacks_is_not_dropped(project, pythia):
    project.write("options.yaml", {"enable_attention_dp": True})
    project.write(
        "test_it.py",
        f"def test_it(llm_factory): llm_factory({str(pythia)!r}, options='options.yaml').info",
    )
    outcome = project.pytest(*EMBEDDED)
    assert (outcome.code, outcome.statuses) == (1, ["unsupported"])
    assert "enable_attention_dp" in outcome.text
