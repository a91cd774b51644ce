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


def own_test(model, body, arguments="llm, llm_reference"):
    return f"""
        import pytest
        from pytest_trtllm import *

        @pytest.mark.accuracy
        @pytest.mark.llm({str(model)!r}, dtype="float32")
        def test_it({arguments}):
            {body}
        """


def printed_command(text, after):
    line = next(line for line in text.splitlines() if line.startswith(after))
    return shlex.split(line.removeprefix(after))


def test_an_unused_plugin_imports_nothing_heavy_writes_nothing_and_keeps_the_order(project):
    project.write(
        "test_it.py",
        """
        import sys
        import pytest

        @pytest.fixture
        def llm():
            return "the project's own"

        def test_b(llm):
            assert not {"torch", "numpy", "transformers", "yaml", "scipy"} & set(sys.modules)
            assert len([name for name in sys.modules if name.startswith("pytest_trtllm")]) == 4

        @pytest.mark.accuracy
        def test_a():
            pass
        """,
    )
    cache = project.folder / "cache"
    only_ours = ("-p", "pytest_trtllm.plugin", "-p", "no:cacheprovider")
    outcome = project.python(
        "-B",
        "-m",
        "pytest",
        "-v",
        *only_ours,
        TRTLLM_TEST_CACHE=cache,
        PYTEST_DISABLE_PLUGIN_AUTOLOAD=1,
    )
    assert outcome.code == 0, outcome
    assert outcome.text.index("::test_b") < outcome.text.index("::test_a")
    assert "trtllm:" not in outcome.text
    assert [path.name for path in project.folder.iterdir()] == ["test_it.py"]
    assert project.python("-m", "pytest", "-m", "accuracy", TRTLLM_TEST_CACHE=cache).code == 0
    assert not cache.exists()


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
        assert (result["backend"], result["tokens"]) == ("transformers", 4 * 36)
        assert "trtllm: backend transformers, on " in outcome.text
        assert f"accuracy: 1 passed; transformers on {result['device']}; 144 tokens" in outcome.text
        assert f"{result['measured']:.2f}x  {result['limit']:.2f}x" in outcome.text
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
        assert (again.code, again.statuses) == (1, ["regression"])

        accepted = project.run(*arguments, "--trtllm-accept", "--trtllm-accept-reason", "pruned")
        assert (accepted.code, accepted.statuses) == (0, ["recorded"])
        (baseline,) = project.folder.glob("refs/mine/*.transformers-damaged-float32.baseline.json")
        assert json.loads(baseline.read_text())["provenance"]["reason"] == "pruned"
        assert project.run(*arguments).statuses == ["passed"]

    def test_changed_weights_or_prompts_make_the_reference_stale(self, project):
        self.damage(project, "mine")
        project.write("prompts.txt", "Something else\n")
        outcome = project.run(*self.ARGUMENTS)
        assert (outcome.code, outcome.statuses) == (1, ["stale reference"])
        assert "the prompts, sampling and weights changed" in outcome.text
        assert "To record it: " in outcome.text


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


def test_catching_a_regression_does_not_make_the_run_green(project, pythia):
    task = 'Similarity(["1 2 3"], expected=["nothing like it"])'
    body = f"pytest.raises(AssertionError, llm_reference.check, llm, {task})"
    project.write("test_it.py", own_test(pythia, body))
    outcome = project.pytest(*EMBEDDED)
    assert (outcome.code, outcome.statuses) == (1, ["regression"])


@pytest.mark.parametrize("parallel", [(), ("-n", "2")], ids=["serial", "xdist"])
@pytest.mark.parametrize("body", ["pass", "pytest.skip('later')"])
def test_a_run_that_compares_nothing_fails(project, pythia, body, parallel):
    project.write("test_it.py", own_test(pythia, body))
    outcome = project.pytest(*EMBEDDED, *parallel)
    assert outcome.code == 1
    assert "none compared anything" in outcome.text


def test_a_row_for_another_backend_skips_with_the_reason(project):
    project.write("accuracy.yaml", {"models": [{"model": "a/b", "backends": ["tensorrt-llm"]}]})
    outcome = project.pytest("-m", "accuracy", "--trtllm-config", "accuracy.yaml", *EMBEDDED)
    assert (outcome.code, outcome.statuses) == (1, ["skipped"])
    assert "needs the backend tensorrt-llm, not transformers" in outcome.text


def test_the_default_backend_never_falls_back(project, pythia):
    outcome = project.run("--trtllm-model", pythia)
    assert (outcome.code, outcome.statuses) == (1, ["config error"])
    assert "--trtllm-backend transformers" in outcome.text


def test_an_option_that_the_backend_lacks_is_not_dropped(project, pythia):
    project.write("options.yaml", {"enable_attention_dp": True})
    project.write(
        "test_it.py", own_test(pythia, "llm_factory(options='options.yaml').info", "llm_factory")
    )
    outcome = project.pytest(*EMBEDDED)
    assert (outcome.code, outcome.statuses) == (1, ["unsupported"])
    assert "enable_attention_dp" in outcome.text


def test_a_model_outside_the_folder_does_not_move_the_references(project, pythia):
    outcome = project.pytest("--trtllm-model", pythia, "--collect-only")
    assert f"references in {project.folder / 'references'}" in outcome.text


@pytest.mark.parametrize(("settings", "code"), [("trtllm_backend = transformers", 4), ("", 0)])
def test_a_config_file_that_a_flags_value_hid_is_noticed(project, pythia, settings, code):
    project.write("pytest.ini", f"[pytest]\n{settings}")
    outcome = project.pytest("--trtllm-model", pythia, "--collect-only")
    assert outcome.code == code, outcome
    advice = f"did not read {project.folder / 'pytest.ini'}; write --trtllm-model={pythia}"
    assert advice in outcome.text


def test_settings_are_relative_to_their_file_and_flags_override_them(project):
    project.write("pytest.ini", "[pytest]\ntrtllm_config = conf/a.yaml\n")
    project.write("conf/a.yaml", {"models": ["from-setting"]})
    assert "test_drift[from-setting-auto]" in project.pytest("--co", "-q").text
    flagged = project.pytest(
        "--co", "-q", "--trtllm-model", "x", "--trtllm-dtype", "fp16,bf16"
    ).text
    assert "from-setting" not in flagged
    assert all(f"test_drift[x-{dtype}]" in flagged for dtype in ("float16", "bfloat16"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--trtllm-checkpoint", "x"], "describes --trtllm-model"),
        (["--trtllm-model", "x", "--trtllm-config", "y"], "exclude each other"),
        (["--trtllm-model", "x", "--trtllm-checkpoint="], "is empty"),
        (["--trtllm-model", "x", "--trtllm-tp", "two"], "is 'two'"),
        (["--trtllm-model", "x", "--trtllm-suites", "drfit"], "Did you mean 'drift'"),
        (["--trtllm-models-root", "nowhere"], "not a folder"),
        (["--trtllm-load-timeout", "soon"], "give a number"),
    ],
)
def test_a_wrong_flag_is_one_clear_line(project, arguments, message):
    outcome = project.run(*arguments)
    assert outcome.code == pytest.ExitCode.USAGE_ERROR
    assert message in outcome.text
    assert "Traceback" not in outcome.text
