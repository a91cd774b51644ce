"""`pytest-trtllm matrix` and `report`, and the examples that use them."""

import json
import re
import shlex
import shutil
import subprocess

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from pytest_trtllm import cli
from pytest_trtllm.core.errors import ConfigError
from pytest_trtllm.core.verdict import Result
from pytest_trtllm.report.results import RunResults
from pytest_trtllm.runner import sharding as jobs
from tests.support import models
from tests.support.planning import marked, search_path, write_program, write_tests
from tests.support.project import Project

EXAMPLES = models.ROOT / "examples"


def matrix(project, *arguments):
    outcome = project.command("matrix", *arguments)
    assert outcome.code == 0, outcome
    return json.loads(next(x for x in outcome.text.splitlines() if x.startswith("{")))["include"]


def shell(project, *command, **environment):
    environment = project.environment(**{"PATH": search_path(), **environment})
    return subprocess.run(
        ["bash", *command], cwd=project.folder, env=environment, capture_output=True, text=True
    )


def only(job):
    return set(shlex.split(job["command"])[-1].removeprefix("--trtllm-only=").split(","))


def test_jobs_have_gpu_counts_and_pinned_backends(project):
    rows = [
        {"model": "a", "configs": [{"tp": 2, "pp": 2}, {}], "suites": ["drift", "similarity"]},
        {"model": "b", "backends": ["transformers"], "tp": 8},
        {"model": "c", "url": "http://127.0.0.1:1"},
    ]
    project.write("c.yaml", {"backend": "auto", "models": rows})
    found = matrix(project, "--bundled", "--trtllm-config", "c.yaml", "--trtllm-report", "out")
    assert [(job["gpus"], job["backend"], only(job) - {"b-auto-tp8"}) for job in found] == [
        (4, "tensorrt-llm", {"a-auto-tp2-pp2"}),
        (1, "tensorrt-llm", {"a-auto"}),
        (0, "openai", {"c-auto"}),
    ]
    assert [job["backend"] for job in found if "b-auto-tp8" in only(job)] == ["tensorrt-llm"]
    for job in found:
        assert job["command"].startswith("pytest-trtllm run --trtllm-config c.yaml")
        assert f"--trtllm-backend={job['backend']} --trtllm-strict" in job["command"]
        assert f"--trtllm-report=out/{job['name']}" in job["command"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-k", "nothing"], "no selected test uses an engine"),
        (["-k", "elsewhere"], "sure to compare anything on tensorrt-llm"),
        (["--trtllm-shard=1/2"], "leave out --trtllm-shard"),
        (["broken.py", "test_own.py"], "No module named 'absent'"),
        (["--format=lines", "--trtllm-accept-reason=a\nb"], "line break"),
        (["--max-jobs=0"], "--max-jobs is 0"),
    ],
)
def test_no_matrix_is_printed_for_a_wrong_selection(project, flags, message):
    elsewhere = marked("test_elsewhere", "'b', backends='transformers'")
    write_tests(project, marked("test_a", "'a'"), elsewhere)
    project.write("broken.py", "import absent")
    outcome = project.command("matrix", *flags)
    assert outcome.code == 4
    assert message in outcome.text
    assert "--trtllm-only=" not in outcome.text


@pytest.mark.parametrize("form", ["github", "lines"])
@pytest.mark.parametrize("joined", [True, False])
def test_secrets_reach_a_job_through_its_environment(project, form, joined):
    write_tests(project, marked("test_a", "'a'"))
    launcher, url = "env HF_TOKEN=hunter22 python", "http://me:sw0rdfish@127.0.0.1:1/v1"
    project.write("pytest.ini", "[pytest]\ntrtllm_model = a\n")
    flags = [("--trtllm-launcher", launcher), ("--trtllm-url", url)]
    words = ["=".join(pair) for pair in flags] if joined else [w for pair in flags for w in pair]
    outcome = project.command("matrix", f"--format={form}", *words)
    assert outcome.code == 0, outcome
    assert not re.search("hunter22|sw0rdfish", outcome.text)
    assert "needs TRTLLM_JOB_LAUNCHER set to 'env HF_TOKEN=*** python'" in outcome.text
    last = outcome.text.splitlines()[-1]
    command = json.loads(last)["include"][0]["command"] if form == "github" else last
    path = write_program(project, "pytest", '#!/bin/sh\nprintf "%s\\n" "$@"')
    assert shell(project, "-c", command, PATH=path).returncode != 0
    done = shell(
        project, "-c", command, PATH=path, TRTLLM_JOB_LAUNCHER=launcher, TRTLLM_JOB_URL=url
    )
    assert done.stdout.splitlines()[: len(words)] == words


KINDS = st.tuples(st.sampled_from("xy"), st.sampled_from([0, 1, 2, 8]), st.integers(0, 99))


@given(st.lists(KINDS, min_size=1, max_size=12), st.lists(KINDS, max_size=3), st.integers(2, 14))
def test_jobs_cover_any_tests_once(live, idle, most):
    tests = [
        jobs.ScheduledTest(name=str(n), group=str(n), backend=b, gpus=g, runs=runs, compares=runs)
        for n, (b, g, _) in enumerate(live + idle)
        for runs in [n < len(live)]
    ]
    found = jobs.matrix(tests, {str(n): kind[2] for n, kind in enumerate(live)}, most)
    assert sorted(t.name for job in found for t in job.tests) == sorted(t.name for t in tests)
    assert len(found) == min(most, len(live))
    for job in found:
        running = [test for test in job.tests if test.runs]
        assert {test.backend for test in running} == {job.backend}
        assert max(test.gpus for test in running) == job.gpus
        if most >= len({kind[:2] for kind in live}):
            assert {test.gpus for test in running} == {job.gpus}


def test_packing_goes_by_duration_and_never_mixes_backends():
    tests = [jobs.ScheduledTest(name=n, group=n, backend="x", gpus=1) for n in "abcd"]
    found = jobs.matrix(tests, {"a": 10, "b": 30, "c": 11, "d": 12}, 2)
    assert [[test.name for test in job.tests] for job in found] == [["d", "c", "a"], ["b"]]
    with pytest.raises(ConfigError, match="need 2 backends"):
        jobs.matrix([*tests, jobs.ScheduledTest(name="e", group="e", backend="y", gpus=1)], {}, 1)


SBATCH = """\
    #!/usr/bin/env bash
    # Runs an array here and now, but loses the one whose request matches $LOSE.
    echo "$*" >> requests
    [[ $* == *$LOSE* ]] && exit 1
    for task in $(seq "$(grep -oP -- '--array=1-\\K\\d+' <<< "$*")"); do
      SLURM_ARRAY_TASK_ID=$task bash "${@: -2}"
    done
"""


@pytest.mark.slow
@pytest.mark.parametrize(("lose", "code"), [("nothing", 0), ("--gpus-per-node=2", 1)])
def test_the_slurm_example_runs_each_test_once_and_text_stays_text(project, lose, code):
    odd = "$(touch ran); 'x' ${{ y }}, # gpus=9"
    write_tests(
        project,
        marked("test_odd", "'a'", marks=[f"parametrize('', [()], ids=[{odd!r}])"]),
        marked("test_pinned", "'a', backend='transformers'"),
        marked("test_wide", "'a', tp=2"),
    )
    path = write_program(project, "sbatch", SBATCH)
    script = EXAMPLES / "slurm" / "accuracy.sh"
    done = shell(project, script, "--trtllm-accept-reason", odd, PATH=path, LOSE=lose)
    assert done.returncode == code, done.stdout + done.stderr
    assert ("1 of 3 tests: test_own.py::test_wide" if code else "accuracy: 3 passed") in done.stdout
    requests = (project.folder / "requests").read_text()
    assert sorted(re.findall(r"array=1-(\d) --gpus-per-node=(\d)", requests)) == [
        ("1", "2"),
        ("2", "1"),
    ]
    assert not (project.folder / "ran").exists()


@pytest.mark.parametrize("workflow", sorted(EXAMPLES.glob("github/*.yml")), ids=lambda p: p.name)
def test_example_workflows(workflow, project):
    steps = [
        s for job in yaml.safe_load(workflow.read_text())["jobs"].values() for s in job["steps"]
    ]
    assert not [step for step in steps if "${{" in step.get("run", "")]
    if not shutil.which("actionlint"):
        pytest.skip("needs actionlint on PATH")
    labels = project.write("actionlint.yaml", {"self-hosted-runner": {"labels": ["gpus-*"]}})
    done = subprocess.run(["actionlint", "-config-file", labels, workflow], capture_output=True)
    assert done.returncode == 0, done.stdout.decode()


def job(planned="ab", complete=True, **statuses):
    results = [Result(status=status, case=name) for name, status in statuses.items()]
    return RunResults(results, list(planned), durations={"g": 1.5}, complete=complete).to_json()


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (None, "no job has a result for 1 of 2 tests: b"),
        (job(a="passed", b="passed"), "Duplicated: "),
        (job(b="passed", complete=False), "cut short"),
        (job("", complete=True), "reached no test"),
        (job("b", b="passed"), "Different selections"),
        (job(b="regression"), "1 regression"),
        (job(b="engine error"), "1 engine error"),
        (job(b="passed")[:-9], "not valid JSON"),
        (job(b="passed").replace("true", '"no"'), "not a results.json"),
        (job(b="passed").replace('"tokens": 0', '"tokens": null'), "tokens is None"),
        ("{}", "its format is None"),
    ],
    ids=range(11),
)
def test_report_fails_unless_all_is_there_and_well(project, capsys, second, message):
    project.write("jobs/1/results.json", job(a="passed"))
    if second:
        project.write("jobs/2/results.json", second)
    merged = project.folder / "merged"
    assert cli.main(["report", str(project.folder / "jobs"), "--output", str(merged)]) == 1
    assert message in capsys.readouterr().out
    assert cli.main(["report", str(merged)]) == 1


def test_report_fails_if_nothing_was_compared_or_found(project, capsys):
    path = project.write("results.json", job(a="skipped", b="waived"))
    assert cli.main(["report", str(path)]) == 1
    assert "no accuracy check counted" in capsys.readouterr().out
    project.write("results.json", job(a="passed", b="waived"))
    (project.folder / "empty").mkdir()
    for lost in ("absent", "empty"):
        assert cli.main(["report", str(path), str(project.folder / lost)]) == 1
    assert cli.main(["report", str(path), "--output", str(project.folder)]) == 4
    assert cli.main(["report", str(path)]) == 0


def test_a_merged_file_is_not_taken_for_a_job(project):
    first = project.write("1/results.json", job(a="passed"))
    project.write("2/results.json", job(b="skipped"))
    for _ in range(2):
        folder = str(project.folder)
        assert cli.main(["report", folder, str(first), "--output", folder]) == 0
    merged = json.loads((project.folder / "results.json").read_text())
    assert (len(merged["results"]), merged["durations"]) == (2, {"g": 3})


def test_every_way_of_running_gives_the_same_verdicts(tmp_path, pythia):
    """One healthy and one broken engine: serial, under xdist, in shards and as a matrix."""
    project = Project(tmp_path)
    configs = [
        {"suites": ["drift", "similarity"]},
        {"options": {"fault": "skipped-feed-forward"}},
    ]
    row = {"model": models.PYTHIA, "revision": models.REVISIONS[models.PYTHIA], "configs": configs}
    project.write("c.yaml", {"models": [{**row, "dtype": "float32", "device": "cpu"}]})
    flags = ("--trtllm-config=c.yaml", "--trtllm-backend=transformers")

    def essence(report):
        assert len(report["loads"]) == len({load["spec"] for load in report["loads"]}) == 2
        return sorted(
            (r["case"], r["status"], r["provenance"]["alpha"], r["tokens"])
            for r in report["results"]
        )

    def merged(folder):
        outcome = project.command("report", folder, "--output", "report")
        assert (outcome.code, outcome.report["complete"]) == (1, True), outcome
        return outcome.report

    serial = essence(project.run(*flags).report)
    assert sorted(status for _, status, *_ in serial) == ["passed", "passed", "regression"]
    assert essence(project.run(*flags, "-n", "2").report) == serial
    for n in (1, 2):
        project.run(*flags, f"--trtllm-shard={n}/2", f"--trtllm-report=shards/{n}")
    assert essence(merged("shards")) == serial
    codes = [
        shell(project, "-c", j["command"]).returncode for j in matrix(project, "--bundled", *flags)
    ]
    assert sorted(codes) == [0, 1]
    assert essence(merged("trtllm-reports")) == serial
