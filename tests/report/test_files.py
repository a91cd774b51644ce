"""The three files of a report: never an earlier run's, and results.json compact and lasting."""

import json
import math
from pathlib import Path

import pytest

from pytest_trtllm import cli
from pytest_trtllm.core.errors import ConfigError
from pytest_trtllm.core.frozen import plain
from pytest_trtllm.core.verdict import Result
from pytest_trtllm.report import terminal
from pytest_trtllm.report.files import read_run, write_report

from .samples import drifted, marked_up, result_of, run_of

FILES = ("results.json", "report.html", "summary.md")


@pytest.fixture
def earlier(project):
    folder = project.folder / "earlier"
    write_report(folder, run_of(result_of(drifted(1), "yesterday")))
    assert stale(folder) == list(FILES)
    return folder


def stale(folder):
    return [name for name in FILES if "yesterday" in (folder / name).read_text(encoding="utf-8")]


@pytest.mark.parametrize(
    ("flags", "files"),
    [
        (["--trtllm-report=earlier", "--trtllm-config=absent.yaml"], {}),
        (["--trtllm-report=earlier"], {"conftest.py": "import absent"}),
        (["--no-such-flag"], {"pytest.ini": "[pytest]\ntrtllm_report = earlier"}),
    ],
    ids=["config", "conftest", "typo"],
)
@pytest.mark.slow
def test_a_run_that_cannot_start_leaves_no_earlier_report(project, earlier, flags, files):
    for name, text in files.items():
        project.write(name, text)
    assert project.python("-m", "pytest", *flags).code == 4
    assert stale(earlier) == []
    assert "<h1>INCOMPLETE</h1>" in (earlier / "report.html").read_text(encoding="utf-8")
    assert not read_run(earlier / "results.json").complete


@pytest.mark.parametrize("flag", ["--collect-only", "--help"])
@pytest.mark.slow
def test_only_looking_leaves_the_report(project, earlier, flag):
    assert project.python("-m", "pytest", "--trtllm-report=earlier", flag).code in (0, 5)
    assert stale(earlier) == list(FILES)


def test_a_merge_of_nothing_leaves_no_earlier_report(project, earlier):
    assert cli.main(["report", str(project.folder / "absent"), f"--output={earlier}"]) == 1
    assert stale(earlier) == []
    assert "INCOMPLETE" in (earlier / "summary.md").read_text(encoding="utf-8")


def test_results_are_strict_json_with_each_list_of_numbers_on_a_line():
    run = marked_up()
    run.results.append(Result(status="ran", data={"odd": [math.nan, Path("p")], "none": {}}))
    text = run.to_json()
    assert json.loads(text) == {"format": 2, **plain(run)}
    (line,) = (line for line in text.splitlines() if '"positions"' in line)
    assert len(json.loads(line.partition(":")[2].rstrip(","))) == 36
    assert not any(line.strip()[:1].isdigit() for line in text.split("\n"))


@pytest.mark.parametrize(
    "change",
    [
        {"details": [1]},
        {"data": []},
        {"device": None},
        {"seconds": 10**400},
        {"tokens": "7"},
        {"measured": math.nan},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_damaged_result_is_named(project, capsys, change):
    stored = json.loads(run_of(Result(status="passed", case="a")).to_json())
    stored["results"][0] |= change
    path = project.write("results.json", json.dumps(stored))
    assert cli.main(["report", str(path), f"--output={project.folder / 'out'}"]) == 1
    said = f"{path}: it is not a results.json as a run writes it: results.0.{next(iter(change))}"
    assert said in capsys.readouterr().out


def test_any_text_is_read_back(tmp_path):
    write_report(tmp_path, run := marked_up())
    assert plain(read_run(tmp_path / "results.json")) == plain(run)


def test_a_count_may_have_a_point(tmp_path):
    write_report(tmp_path, run_of(Result(status="passed", tokens=72.0)))
    assert repr(read_run(tmp_path / "results.json").results[0].tokens) == "72"


def test_a_pass_that_cannot_be_written_whole_leaves_no_file_that_says_passed(tmp_path):
    (tmp_path / "summary.md").mkdir()
    with pytest.raises(ConfigError, match=r"cannot write .*summary\.md"):
        write_report(tmp_path, run_of(result_of(drifted(1))))
    assert [path.name for path in tmp_path.iterdir()] == ["summary.md"]


@pytest.mark.parametrize("status", [0, 1, 5])
@pytest.mark.parametrize("complete", [True, False])
@pytest.mark.parametrize("must_compare", [True, False])
@pytest.mark.parametrize("outcome", ["passed", "recorded", "regression", "skipped", "ran"])
def test_the_exit_status_and_every_report_agree(tmp_path, outcome, must_compare, complete, status):
    run = run_of(Result(status=outcome, case="a"), complete=complete)
    code = run.end(status, must_compare=must_compare)
    fine = outcome in ("passed", "recorded") or (outcome != "regression" and not must_compare)
    assert code == (status or int(not (fine and complete)))
    write_report(tmp_path, run)
    said = [
        read_run(tmp_path / "results.json").failed,
        '<header class="bad' in (tmp_path / "report.html").read_text(encoding="utf-8"),
        (tmp_path / "summary.md").read_text(encoding="utf-8").startswith("## ❌"),
        list(terminal.lines(run))[-2][1] == "red",
    ]
    assert said == [bool(code)] * 4
