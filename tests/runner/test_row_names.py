"""What rows are called in test ids and in reports."""

from .test_config import cases


def planned(project, *configs):
    row = {"model": "org/m", "dtype": "float16", "configs": list(configs)}
    return cases(project.write("accuracy.yaml", {"models": [row]}))


def test_a_name_labels_its_row_everywhere(project):
    [case] = planned(project, {"name": "prod, chunked", "options": {"a": 1}})
    assert (case.title, case.name.startswith("m-prod")) == ("prod, chunked", True)


def test_other_rows_are_told_by_their_options_and_keep_their_ids(project):
    project.write("latency.yaml", {"a": 1, "b": {"c": 3}})
    options = {"a": 1, "b": {"c": 2}}, "latency.yaml"
    found = planned(project, *({"options": one} for one in options))
    assert [case.title for case in found] == ["float16-c=2", "float16-latency.yaml"]
    assert [case.name for case in found] == [f"m-{case.spec.label}" for case in found]


def test_rows_that_would_read_the_same_keep_their_digests(project):
    found = planned(project, *({"options": {part: {"c": 2}}} for part in "ab"))
    assert [case.title for case in found] == [case.spec.label for case in found]


def test_a_secret_is_no_part_of_a_label(project):
    [case] = planned(project, {"options": {"api_key": "hunter2hunter2"}})
    assert "hunter" not in case.title
