"""What someone who has never opened the manual sees of a red run."""

import json
from xml.etree import ElementTree

import pytest

OWN = """
import pytest
from pytest_trtllm import Similarity

@pytest.mark.llm("m", checkpoint="broken")
def test_support(llm, llm_reference):
    llm_reference.check(llm, Similarity(["Hello"], expected=["good"]))

@pytest.mark.llm("m")
def test_own_assertion(llm):
    assert llm.generate(["Hello"])
"""


@pytest.fixture
def project(inline):
    inline.model("m", "good")
    inline.model("broken", "xxxx")
    inline.write("test_own.py", OWN)
    return inline


@pytest.mark.parametrize("flags", [[], ["--tb=no"], ["-n", "1"]], ids=str)
def test_a_reason_is_told_once_and_own_tests_go_by_their_names(project, flags):
    outcome = project.pytest("--trtllm-backend=fake", "--junitxml=j.xml", *flags, CI="1")
    [failure] = (result for result in outcome.results if result["status"] == "regression")
    assert outcome.text.count(failure["summary"]) == 1, outcome
    assert "test_support (similarity)" in outcome.text
    assert " test_own_assertion " in outcome.text.partition("= accuracy =")[2]
    assert failure["summary"] in ElementTree.parse(project.folder / "j.xml").find(".//failure").text


@pytest.mark.parametrize("paths", [[], ["--", "test_own.py"]], ids=str)
def test_the_summary_has_the_diagnosis_and_a_command_that_fails_again(project, paths):
    project.pytest("--trtllm-backend=fake", *paths)
    text = (project.folder / "report/summary.md").read_text(encoding="utf-8")
    assert "expected 'good'" in text
    again = text.partition("To run it again: pytest ")[2].partition("\n")[0]
    assert project.pytest(*again.split()).code == 1
    [result] = json.loads((project.folder / "trtllm-rerun/results.json").read_text())["results"]
    assert result["status"] == "regression"


def test_one_mistake_that_fails_many_tests_is_told_once(project):
    project.write(
        "test_own.py", OWN.replace('"m"', '"./absent"').replace(', checkpoint="broken"', "")
    )
    outcome = project.pytest("--trtllm-backend=fake", "-m", "not accuracy", "--trtllm-strict")
    assert outcome.statuses == ["config error"] * 2
    assert outcome.text.count("cannot find the model") == 1, outcome
    assert (project.folder / "report/summary.md").read_text().count("cannot find the model") == 1


def test_a_mistake_in_a_module_has_its_line_and_no_traceback(project):
    project.write("test_own.py", "import pytest_trtllm\npytest_trtllm.SamplingConfig(top_k=0)\n")
    outcome = project.pytest()
    assert outcome.code == 2
    assert "test_own.py, line 2: top_k is 0; give a whole number" in outcome.text
    assert "validation.py" not in outcome.text
