import pytest

from pytest_trtllm.tasks.benchmarks.custom import Benchmark


def only_item(tmp_path, name, content, scorer):
    (tmp_path / name).write_text(content)
    task = Benchmark.from_file(tmp_path / name, scorer)
    (item,) = task.items
    return task, item


@pytest.mark.parametrize(
    ("scorer", "cell", "right", "wrong"),
    [
        ("exact", '"[""Paris"",""paris""]"', ["Paris", "paris"], ["Rome", '["Paris","paris"]']),
        ("number", '"[4, 4.5]"', ["So 4.", "4.50"], ["5"]),
        ("exact", "4.0", ["4", "4.0"], ["40", "4.5"]),
        ("starts_with", '"[-4.0, 0.5]"', ["-4 it is", "0.5"], ["4", "0"]),
        ("exact", "3.10", ["3.10"], ["3.1", "3"]),
        ("exact", "[MASK]", ["[MASK]"], ["MASK"]),
    ],
)
def test_an_answer_in_a_cell(tmp_path, scorer, cell, right, wrong):
    task, item = only_item(tmp_path, "a.csv", f"prompt,answer\nSay,{cell}\n", scorer)
    assert [text for text in right + wrong if task.scorers["score"](text, item.target)] == right


def test_json_saves_a_whole_number_as_a_float_too(tmp_path):
    task, item = only_item(tmp_path, "a.jsonl", '{"prompt": "Say", "answer": 4.0}', "exact")
    assert task.scorers["score"]("4", item.target)


@pytest.mark.parametrize(("scorer", "cell"), [(max, "[1]"), (max, "4.0"), ("number", "4.0")])
def test_a_row_that_was_scored_rightly_keeps_its_references(tmp_path, scorer, cell):
    _, item = only_item(tmp_path, "a.csv", f"prompt,answer\nSay,{cell}\n", scorer)
    assert item.target == {"prompt": "Say", "answer": cell}


def test_messages_in_a_cell_are_a_chat(tmp_path):
    content = 'messages,answer\n"[{""role"": ""user"", ""content"": ""Hi""}]",Ho\n'
    _, item = only_item(tmp_path, "a.csv", content, "exact")
    assert list(item.request.prompt) == [{"role": "user", "content": "Hi"}]
