"""The commands of the tutorial and of docs/start.md do what those pages say."""

import json
import re
import shlex

from tests.support.models import ROOT

TUTORIAL, START, CI = (
    (ROOT / f"docs/{page}.md").read_text(encoding="utf-8") for page in ("tutorial", "start", "ci")
)


def commands(page):
    """Return the arguments of each pytest-trtllm command of a page."""
    return [shlex.split(line) for line in re.findall("^pytest-trtllm (.*)", page, re.M)]


def test_the_tutorial_and_the_first_gate_go_as_their_pages_say(project, pythia):
    """Both pages record and check with the same commands, so they share the tutorial's files."""
    for name, text in re.findall(r'^```\w+ title="(.+?)"\n(.*?)^```', TUTORIAL, re.M | re.S):
        project.write(name, text)
    (project.folder / "models").mkdir()
    (project.folder / "models/pythia-14m").symlink_to(pythia)
    record, check, check_broken = commands(TUTORIAL)
    *first_steps, selfcheck = commands(START)
    [matrix] = (command for command in commands(CI) if command[0] == "matrix")
    assert first_steps == [record, check]

    def run(command, code, verdict):
        outcome = project.command(*command, LLM_MODELS_ROOT="models")
        assert outcome.code == code, outcome
        assert verdict in outcome.text, outcome
        return outcome

    outcomes = []
    for command, code, verdict in (
        (record, 0, "RECORDED: 1 check stored a new reference or baseline."),
        (check, 0, "PASSED: 1 check passed."),
        (check_broken, 1, "REGRESSION: the attention scale acts like 0.18"),
    ):
        assert verdict in TUTORIAL
        outcomes.append(run(command, code, verdict))
    assert (project.folder / "failed/report.html").exists()
    # With so few prompts a RoPE base that is 10% off passes, so the pass must not claim to see one.
    claim = re.search(r"RoPE base ([\d.]+)%", str(outcomes[1].results[0]["details"]))
    assert float(claim[1]) > 10
    run(selfcheck, 0, "1 of 1 faults caught")
    assert len(json.loads(run(matrix, 0, "include").text)["include"]) == 1
