import pytest

from pytest_trtllm.cli import COMMANDS


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(project, command):
    outcome = project.command(command, "--help")
    assert (outcome.code, outcome.text.startswith("usage: pytest-trtllm ")) == (0, True), outcome
    assert (
        "--trtllm-checkpoint" if command == "run" else f"pytest-trtllm {command}"
    ) in outcome.text


@pytest.mark.parametrize("flag", ["--help", "--version", "--markers", "--fixtures"])
def test_asking_pytest_about_itself_needs_no_test_and_keeps_the_report(project, flag):
    kept = project.write("kept/results.json", "an earlier run's")
    outcome = project.command("run", "--trtllm-model=m", "--trtllm-report=kept", flag)
    assert (outcome.code, kept.read_text()) == (0, "an earlier run's"), outcome
