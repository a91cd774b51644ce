"""Each kind of command that a failure prints works when it is pasted into a shell."""

import json
import re

import pytest

from pytest_trtllm.plugin.next_steps import with_whole_commands
from pytest_trtllm.plugin.state import PlannedTest
from tests.cli.test_matrix import shell

SUITE = {"model": "m", "oracle": "engine", "suites": ["similarity"]}


@pytest.fixture
def night(inline):
    """A run with one pass and one regression, whose config is not where commands look for one."""
    inline.model("m", "good")
    flags = ("--trtllm-config", "night's.yaml", "--trtllm-backend=fake", "--junitxml", "night.xml")
    inline.write(flags[1], {"models": [SUITE]})
    inline.run(*flags, "--trtllm-record")
    inline.write(flags[1], {"models": [SUITE, SUITE | {"options": {"word": "broken"}}]})
    outcome = inline.run(*flags, "-m", "similarity")
    assert outcome.statuses == ["passed", "regression"], outcome
    return outcome


def paste(project, text, lead):
    [command] = re.findall(f"{lead}: (pytest-trtllm .*)", text)
    return shell(project, "-c", command)


def test_running_again_leaves_the_whole_runs_files_alone(inline, night):
    files = [inline.folder / name for name in ("report/results.json", "night.xml")]
    before = [path.read_text() for path in files]
    assert paste(inline, night.text, "To run it again").returncode == 1
    assert [path.read_text() for path in files] == before
    [result] = json.loads((inline.folder / "trtllm-rerun/results.json").read_text())["results"]
    assert (result["case"], result["status"]) == (night.results[1]["case"], "regression")


def test_bisect_examines_the_test_that_failed(inline, night):
    for text in (night.text, (inline.folder / "report/summary.md").read_text()):
        bisected = paste(inline, text, "causes it, run")
        assert (
            "With the option word off and the rest as configured, it passes" in bisected.stdout
        ), bisected
        assert (bisected.returncode, "next step" in bisected.stdout) == (0, False), bisected


def test_a_users_own_test_is_sent_to_no_command_that_would_not_find_it():
    lines = [
        "the evidence",
        "next step: to see which engine option causes it, run: pytest-trtllm bisect",
    ]
    assert with_whole_commands(lines, None, PlannedTest("test_own.py::test_it")) == lines[:1]
