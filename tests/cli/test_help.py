import re

import pytest

from pytest_trtllm.cli import COMMANDS, main
from pytest_trtllm.plugin import options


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


def test_the_help_of_run_has_all_our_flags_and_none_of_pytests(capsys):
    assert main(["run", "--help"]) == 0
    flags = set(re.findall(r"^  (--[a-z-]+)", capsys.readouterr().out, re.M))
    assert flags == set(map(options.flag, options.OPTIONS))


def test_the_first_step_that_the_help_suggests_passes(project, pythia, capsys):
    assert main([]) == 4
    [command] = re.findall("^  pytest-trtllm (run .*)", capsys.readouterr().err, re.M)
    (project.folder / "models").mkdir()
    (project.folder / "models/pythia-14m").symlink_to(pythia)
    outcome = project.command(*command.split(), LLM_MODELS_ROOT="models")
    assert (outcome.code, "PASSED: 1 check passed" in outcome.text) == (0, True), outcome


def test_the_bundled_models_are_announced_and_never_run_in_place_of_a_projects(project):
    outcome = project.command("run", "--collect-only")
    assert (outcome.code, "the bundled quick.yaml" in outcome.text) == (0, True), outcome
    project.write("accuracy.yaml", {"models": [{"model": "m"}]})
    outcome = project.command("run", "--collect-only")
    assert outcome.code == 4, outcome
    assert "add --trtllm-config accuracy.yaml" in outcome.text


def test_a_servers_name_as_the_backend_leads_to_the_url(project):
    outcome = project.command("run", "--trtllm-model=m", "--trtllm-backend=vLLM")
    assert (outcome.code, "--trtllm-url http" in outcome.text) == (4, True), outcome
