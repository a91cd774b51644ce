"""--trtllm-git-bisect, under a real `git bisect run` and for each way in which a run can end."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.models import ROOT

FLAG = "--trtllm-git-bisect"
ROW = {"model": "m", "oracle": "engine", "suites": ["similarity"]}
ENGINE = """
from fake_backend import Fake

class Engine(Fake):
    def __init__(self, deployment):
        super().__init__(deployment)
        self.word = {}
"""
# By subject, what each commit's engine writes.
HISTORY = {
    "Release": '"good"',
    "Break the build": '"good" +',
    "Break loading": "missing_name",
    "Mend loading": '"go" + "od"',
    "Break accuracy": '"xxxx"',
}


def test_git_finds_the_bad_commit_beyond_an_unbuildable_and_an_unloadable_one(project):
    page = (ROOT / "docs/git-bisect.md").read_text(encoding="utf-8")
    project.write(*re.search(r'^```sh title="(.+?)"\n(.*?)^```', page, re.M | re.S).groups())
    project.model("accuracy/m", "good")
    project.write("accuracy/accuracy.yaml", {"models": [{**ROW, "backend": "built"}]})
    with (project.site / "fake-1.dist-info/entry_points.txt").open("a") as entry_points:
        entry_points.write("\nbuilt = engine:Engine")
    build = f"#!/bin/sh\npython -m py_compile engine.py && cp engine.py '{project.site}'\n"
    project.write("engine/build.sh", build).chmod(0o755)
    environment = project.environment(
        PATH=os.pathsep.join((str(Path(sys.executable).parent), os.environ["PATH"])),
        # Two commits of one size, built within a second, would share their bytecode.
        PYTHONDONTWRITEBYTECODE=1,
        GIT_CONFIG_GLOBAL=os.devnull,
        LC_ALL="C",
    )
    environment = {name: value for name, value in environment.items() if name != "GIT_DIR"}

    def shell(script):
        folder = project.folder / "engine"
        options = {"cwd": folder, "env": environment, "capture_output": True, "text": True}
        return subprocess.run(["sh", "-ec", script], **options)

    shell("git init -q; git config user.name A; git config user.email a@example.com")
    for subject, word in HISTORY.items():
        project.write("engine/engine.py", ENGINE.format(word))
        shell(f"git add build.sh engine.py; git commit -qm '{subject}'").check_returncode()
        if subject == "Release":
            record = "pytest-trtllm run --trtllm-config accuracy.yaml --trtllm-record"
            shell(f"git tag v1.0; ./build.sh; cd ../accuracy; {record}")

    start, run, _ = re.findall("^git bisect .*", page, re.M)
    # git need not visit the unbuildable commit, so it is made to begin there.
    bisection = shell(f"{start}; git checkout -q ':/Break the build'; {run}; git bisect log")
    marks = {
        subject: mark
        for mark, subject in re.findall(r"^# ([a-z ]+): \[\w+\] (.*)", bisection.stdout, re.M)
    }
    assert marks == {
        "Release": "good",
        "Break the build": "skip",
        "Break loading": "skip",
        "Mend loading": "good",
        "Break accuracy": "first bad commit",
    }, bisection


@pytest.fixture
def recorded(project):
    project.model("m", "good")

    def configure(*configs, **fields):
        row = {**ROW, "backend": "fake", "configs": list(configs) or [{}], **fields}
        project.write("accuracy.yaml", {"models": [row]})
        return project

    configure().run("--trtllm-config=accuracy.yaml", "--trtllm-record")
    return configure


def test_each_outcome_of_the_suites_has_its_status(recorded):
    def status(project, *flags):
        return project.run("--trtllm-config=accuracy.yaml", FLAG, *flags).code

    broken, unloadable = {"options": {"word": "xxxx"}}, {"backend": "tensorrt-llm"}
    assert status(recorded(broken, unloadable)) == 1
    assert status(recorded({}, unloadable)) == 125
    assert status(recorded({"min_sm": 999})) == 125
    assert status(recorded(), "--trtllm-references=elsewhere") == 125
    assert status(recorded(), "--trtllm-accept") == 128
    assert status(recorded(), "--trtllm-confg=other.yaml") == 128
    assert status(recorded(dtyp="float16")) == 128
    assert recorded().command("doctor", FLAG).code == 4


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ("def test_it(llm): assert 'good' in llm.generate(['a'])[0].text", 0),
        ("def test_it(llm): assert 'fine' in llm.generate(['a'])[0].text", 1),
        ("def test_it(llm): import unbuilt_engine", 125),
        ("import unbuilt_engine", 125),
        ("def test_it(llm): pass", 125),
    ],
)
def test_only_a_failed_assertion_of_your_own_is_bad(project, body, status):
    project.model("m", "good")
    project.write("test_own.py", f"import pytest\npytestmark = pytest.mark.llm('m')\n{body}\n")
    outcome = project.pytest("--trtllm-backend=fake", FLAG)
    assert outcome.code == status, outcome


def test_a_conftest_that_cannot_import_the_engine_is_a_skip(project):
    project.write("conftest.py", "import unbuilt_engine\n")
    outcome = project.python("-m", "pytest", FLAG)
    assert (outcome.code, "unbuilt_engine" in outcome.text) == (125, True), outcome
