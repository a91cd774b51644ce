"""What `--trtllm-record` may write, and what takes `--trtllm-update`. The backend is a fake."""

import pytest

FLAGS = ("--trtllm-config=accuracy.yaml", "--trtllm-backend=fake")
ROW = {"model": "m", "oracle": "engine", "suites": ["similarity"]}


def configure(project, *rows):
    project.write("accuracy.yaml", {"models": [ROW | row for row in rows]})


def references(project):
    return set(project.folder.glob("references/*/*.????????.json")) - set(
        project.folder.glob("references/*/*.baseline.json")
    )


def rules(result):
    return [finding["rule"] for finding in result["data"]["findings"]]


@pytest.fixture
def project(inline):
    inline.write("pytest.ini", "[pytest]\n")
    inline.model("m", "good")
    configure(inline, {})
    return inline


def test_an_engine_gets_no_verdict_from_the_run_that_records_from_it(project):
    configure(project, {"options": {"word": "broken"}}, {"options": {"word": "good"}})
    outcome = project.pytest(*FLAGS, "--trtllm-record")
    assert (outcome.code, outcome.statuses) == (1, ["inconclusive", "regression"]), outcome
    assert rules(outcome.results[0]) == ["self-comparison"]
    assert project.pytest(*FLAGS, "--trtllm-record").statuses == ["passed", "regression"]


def test_recording_over_changed_weights_takes_the_update_flag(project):
    project.pytest(*FLAGS, "--trtllm-record", "--trtllm-accept")
    recorded = references(project)
    project.model("m", "damaged")
    for flags in ([], ["--trtllm-record"], ["--trtllm-record", "--trtllm-accept"]):
        refused = project.pytest(*FLAGS, *flags)
        assert (refused.code, refused.statuses) == (1, ["stale reference"]), refused
        assert "--trtllm-update" in refused.text
    assert references(project) == recorded
    outcome = project.pytest(*FLAGS, "--trtllm-update", "--trtllm-strict")
    assert references(project) > recorded
    for text in (outcome.text, (project.folder / "report/summary.md").read_text()):
        assert "the weights of m changed" in text
        assert "These baselines no longer apply" in text
    assert project.pytest(*FLAGS).statuses == ["passed"]


@pytest.mark.parametrize("is_changed", [False, True])
def test_a_new_task_is_recorded_only_for_the_model_that_the_others_know(project, is_changed):
    project.pytest(*FLAGS, "--trtllm-record")
    if is_changed:
        project.model("m", "damaged")
    project.write("own.txt", "The ferry leaves at\n")
    configure(project, {"prompts": "own.txt"})
    outcome = project.pytest(*FLAGS, "--trtllm-record")
    assert len(references(project)) == (1 if is_changed else 2), outcome


def test_two_models_of_one_name_are_recorded_side_by_side_and_each_is_guarded(project):
    project.model("other/m", "fine")
    configure(project, {}, {"model": "other/m"})
    project.pytest(*FLAGS, "--trtllm-record")
    assert project.pytest(*FLAGS).statuses == ["passed", "passed"]
    project.model("m", "damaged")
    outcome = project.pytest(*FLAGS, "--trtllm-record")
    assert sorted(outcome.statuses) == ["passed", "stale reference"], outcome
