"""Which test of a run sets a baseline, and what is said of it. Workers run the fake backend."""

import json
import re

import pytest

from tests.support.planning import SERIAL_AND_XDIST, collected, verdicts

FLAGS = ("--trtllm-config=accuracy.yaml", "--trtllm-backend=fake")
NARROW, WIDE = "test_similarity[m-auto]", "test_similarity[m-auto-tp2]"


def configure(project, *configs):
    row = {"model": "m", "oracle": "engine", "backend": "fake", "suites": ["similarity"]}
    project.write("accuracy.yaml", {"models": [{**row, "configs": list(configs)}]})


@pytest.fixture
def project(inline):
    inline.write("pytest.ini", "[pytest]\n")
    inline.model("m", "good")
    configure(inline, {})
    inline.pytest(*FLAGS, "--trtllm-record")
    configure(inline, {"tp": 2}, {})
    return inline


def layouts(project):
    paths = project.folder.glob("references/m/*.baseline.json")
    return sorted(json.loads(path.read_text())["provenance"]["layout"] for path in paths)


@pytest.mark.parametrize("workers", SERIAL_AND_XDIST)
def test_the_narrowest_layout_sets_the_baseline(project, workers):
    outcome = project.pytest(*FLAGS, "--trtllm-accept", *workers)
    assert verdicts(outcome) == {NARROW: "recorded", WIDE: "passed"}, outcome
    assert layouts(project) == ["auto"]


def test_a_wide_layout_alone_needs_a_reason(project):
    flags = (*FLAGS, "--trtllm-accept", "-m", "tp2")
    refused = project.pytest(*flags)
    assert (refused.code, refused.statuses, layouts(project)) == (1, ["inconclusive"], [])
    assert project.pytest(*flags, "--trtllm-accept-reason=one GPU is too small").code == 0
    assert layouts(project) == ["auto-tp2"]


def test_a_wide_layout_does_not_step_in_for_a_narrow_one_that_did_not_run(project):
    project.write("waives.txt", f"{NARROW} SKIP (bug)")
    outcome = project.pytest(*FLAGS, "--trtllm-accept", "--trtllm-waives=waives.txt")
    assert (verdicts(outcome), layouts(project)) == ({NARROW: "waived", WIDE: "inconclusive"}, [])


def test_the_layouts_of_a_baseline_stay_in_one_shard(project):
    flags = (*FLAGS, "--trtllm-shard=1/2", "--co", "-q")
    assert len(collected(project.pytest(*flags))) == 1
    assert collected(project.pytest(*flags, "--trtllm-accept")) == sorted((NARROW, WIDE))


def test_each_server_has_its_own_baseline_under_the_same_test_ids(project):
    configure(project, {"url": "first/good"}, {"url": "second/good"})
    outcome = project.pytest(*FLAGS, "--trtllm-accept")
    assert verdicts(outcome) == {NARROW: "recorded", "test_similarity[m-auto-2]": "recorded"}
    assert len(set(layouts(project))) == 2


def summary(project):
    return (project.folder / "report/summary.md").read_text(encoding="utf-8")


def test_accepting_says_what_it_replaced_and_how_far_this_run_is_from_it(project):
    configure(project, {})
    assert "replaced the" not in project.pytest(*FLAGS, "--trtllm-accept").text
    configure(project, {"options": {"word": "bad"}})
    outcome = project.pytest(*FLAGS, "--trtllm-accept", "--trtllm-accept-reason=new kernels")
    assert outcome.statuses == ["recorded"], outcome
    for text in (outcome.text, summary(project)):
        assert "replaced the baseline" in text
        assert re.search(r"would have been .regression.: \d+ of \d+ texts differ", text)
