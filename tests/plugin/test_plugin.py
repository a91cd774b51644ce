"""Flags, settings and outcomes. What needs a real model is in test_models.py."""

import pytest

from tests.support.planning import SERIAL_AND_XDIST
from tests.support.project import Project

EMBEDDED = ("--trtllm-backend", "transformers")


def test_an_unused_plugin_imports_nothing_heavy_writes_nothing_and_keeps_the_order(tmp_path, cold):
    project = Project(tmp_path)
    project.write(
        "test_it.py",
        """
        import sys
        import pytest

        @pytest.fixture
        def llm():
            return "the project's own"

        def test_b(llm):
            heavy = {"torch", "numpy", "transformers", "yaml", "scipy", "pydantic"}
            assert not heavy & set(sys.modules)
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


@pytest.mark.parametrize("parallel", SERIAL_AND_XDIST)
@pytest.mark.parametrize("body", ["pass", "pytest.skip('later')"])
def test_a_run_that_compares_nothing_fails(project, body, parallel):
    project.model("m", "good")
    marks = "@pytest.mark.accuracy\n@pytest.mark.llm('m')"
    project.write("test_it.py", f"import pytest\n{marks}\ndef test_it(llm, llm_reference): {body}")
    outcome = project.pytest(*EMBEDDED, *parallel)
    assert outcome.code == 1
    assert "no accuracy check counted" in outcome.text


def test_a_row_for_another_backend_skips_with_the_reason(project):
    project.write("accuracy.yaml", {"models": [{"model": "a/b", "backends": ["tensorrt-llm"]}]})
    outcome = project.pytest("-m", "accuracy", "--trtllm-config", "accuracy.yaml", *EMBEDDED)
    assert (outcome.code, outcome.statuses) == (1, ["skipped"])
    assert "needs the backend tensorrt-llm, not transformers" in outcome.text


def test_the_default_backend_never_falls_back(project):
    outcome = project.pytest("--trtllm-model=org/m")
    assert (outcome.code, outcome.statuses) == (1, ["config error"])
    assert "--trtllm-backend transformers" in outcome.text


def test_a_model_outside_the_folder_does_not_move_the_references(project, tmp_path):
    outcome = project.pytest("--trtllm-model", tmp_path, "--collect-only")
    assert f"references in {project.folder / 'references'}" in outcome.text


@pytest.mark.parametrize(("settings", "code"), [("trtllm_backend = transformers", 4), ("", 0)])
def test_a_config_file_that_a_flags_value_hid_is_noticed(project, tmp_path, settings, code):
    project.write("pytest.ini", f"[pytest]\n{settings}")
    outcome = project.pytest("--trtllm-model", tmp_path, "--collect-only")
    assert outcome.code == code, outcome
    advice = f"did not read {project.folder / 'pytest.ini'}; write --trtllm-model={tmp_path}"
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
    outcome = project.pytest("--trtllm-bundled", *arguments)
    assert outcome.code == pytest.ExitCode.USAGE_ERROR
    assert message in outcome.text
    assert "Traceback" not in outcome.text
