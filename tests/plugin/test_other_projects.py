"""Being installed changes nothing for tests that are not ours."""

import shutil

import pytest

from pytest_trtllm.plugin.asking import asks_for_accuracy, excludes_accuracy
from tests.support import models
from tests.support.project import Project

WATCHING = """
def pytest_sessionfinish(session):
    if not hasattr(session.config, "workerinput"):
        scheduler = session.config.pluginmanager.getplugin("dsession").sched
        print("\\nscheduler:", type(scheduler).__name__)
"""


@pytest.mark.parametrize(
    ("expression", "asks", "excludes"),
    [
        ("accuracy", True, False),
        ("accuracy and not slow", True, False),
        ("slow or accuracy", True, False),
        ("not not accuracy", True, False),
        ("accuracy and parallel(tp=2)", True, False),
        ("not accuracy", False, True),
        ("not  (slow or accuracy)", False, True),
        ("fast and not(accuracy)", False, True),
        ("not accuracy or drift", False, False),
        ("model-accuracy or accuracy_v2", False, False),
    ],
)
def test_what_an_expression_means(expression, asks, excludes):
    assert (asks_for_accuracy(expression), excludes_accuracy(expression)) == (asks, excludes)


@pytest.mark.parametrize("settings", ["", "trtllm_backend = transformers"])
def test_leaving_accuracy_tests_out_leaves_the_scheduler_alone(inline, settings):
    inline.write("pytest.ini", f"[pytest]\n{settings}")
    inline.write("conftest.py", WATCHING)
    inline.write("test_it.py", "def test_it(): pass")
    outcome = inline.python("-m", "pytest", "-m", "not accuracy", "-n", "1")
    assert (outcome.code, "scheduler: LoadScheduling" in outcome.text) == (0, True), outcome
    assert "trtllm:" not in outcome.text


@pytest.mark.parametrize("key", ["vllm_model", "llm_models_root", "tllm_cache", "litellm_url"])
def test_another_tools_setting_is_not_taken_for_a_typo(inline, key):
    inline.write("pytest.ini", f"[pytest]\n{key} = x\n")
    inline.write("test_it.py", "def test_it(): pass")
    assert inline.pytester.inline_run().ret == 0


def test_the_installed_suites_leave_pythonpath_ahead_of_site_packages(tmp_path):
    project, site = Project(tmp_path / "project"), tmp_path / "site-packages"
    shutil.copytree(models.ROOT / "pytest_trtllm", site / "pytest_trtllm")
    shutil.copytree(models.ROOT / "suites", site / "pytest_trtllm" / "suites")
    (site / "engine.py").write_text("BUILD = 'installed'")
    project.write("build/engine.py", "BUILD = 'under test'")
    project.write("show.py", "def pytest_sessionfinish():\n    import engine; print(engine.BUILD)")
    search_path = f"{project.folder / 'build'}:{site}"
    outcome = project.run("--trtllm-model=m", "--co", "-p", "show", PYTHONPATH=search_path)
    assert (outcome.code, "under test" in outcome.text) == (0, True), outcome
