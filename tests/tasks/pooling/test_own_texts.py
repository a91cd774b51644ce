"""`embedding` and `rerank` on a user's own texts."""

import json
import shutil

import pytest

from pytest_trtllm.core.errors import ConfigError
from pytest_trtllm.formats.pooling_rows import read_inputs
from pytest_trtllm.tasks import suites

TEXTS = [f"secret {'ferry ' * count}" for count in range(9)] + ["long " * 90]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.slow
def test_own_texts_are_tested_and_stay_out_of_the_reference(project, benches):
    shutil.copytree(benches["rerank"].folder, project.folder / "rerank")
    body = {"model": "served", "query": "secret query", "documents": TEXTS}
    write_rows(project.folder / "log.jsonl", [{"url": "/v1/rerank", "body": body}])
    row = {"model": "rerank", "prompts": "log.jsonl"}
    rows = [row, row | {"options": {"fault": "cut-left"}}]
    project.write("accuracy.yaml", {"backend": "transformers", "models": rows})
    outcome = project.pytest("--trtllm-config=accuracy.yaml", "--trtllm-record")
    by_status = {result["status"]: result for result in outcome.results}
    assert len(by_status) == 2, outcome
    assert by_status["regression"]["data"]["fault"] == "truncation at the wrong end"
    [reference] = project.folder.rglob("rerank-log*.json")
    assert "secret" not in reference.read_text() + json.dumps(outcome.results)
    assert '"vectors"' not in reference.read_text()


def test_a_log_gives_the_texts_of_its_own_route(tmp_path):
    rows = [
        {"url": "/v1/embeddings", "body": {"input": ["a", "b"], "dimensions": 8}},
        {"url": "/v1/chat/completions", "body": {"messages": []}},
        {"text": "c", "prompt_name": "query"},
        "d",
    ]
    file = read_inputs(write_rows(tmp_path / "log.jsonl", rows), "embedding", None)
    assert [(entry.text, entry.prompt_name, entry.line.number) for entry in file.inputs] == [
        ("a", None, 1),
        ("b", None, 1),
        ("c", "query", 3),
        ("d", None, 4),
    ]
    assert "dimensions" in file.notices[0]
    assert len(file.notices) == 2


def test_a_large_file_is_sampled_with_its_longest_text(tmp_path):
    path = tmp_path / "texts.txt"
    path.write_text("".join("a" * length + "\n" for length in range(1, 301)))
    lengths = [len(entry.text) for entry in read_inputs(path, "embedding", None).inputs]
    assert (len(lengths), max(lengths)) == (64, 300)


@pytest.mark.parametrize(
    ("kind", "rows", "problem"),
    [
        ("rerank", TEXTS, "line 1.*needs a query"),
        ("embedding", [{"input": [[1, 2]]}], "line 1.*something else than text"),
        ("embedding", [{"text": "a", "input": "b"}], "exactly one"),
        ("embedding", TEXTS[:3], "at least 8"),
    ],
)
def test_an_unusable_file_is_refused(tmp_path, kind, rows, problem):
    write_rows(tmp_path / "texts.jsonl", rows)
    with pytest.raises(ConfigError, match=problem):
        suites.tasks(kind, {"prompts": "texts.jsonl"}, tmp_path)
