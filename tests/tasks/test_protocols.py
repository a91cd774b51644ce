"""Prompts, sampling and scoring are those behind TensorRT-LLM's stored scores."""

import json
import random
import re
from types import SimpleNamespace

import numpy as np
import pytest

from pytest_trtllm.core.errors import ConfigError
from pytest_trtllm.core.spec import LLMSpec
from pytest_trtllm.tasks.benchmarks.passkey import Passkey

from .pupil import SCHEMA, bound, write_lines


def scores(task, text, index=0):
    return task.score(task.items[index], SimpleNamespace(text=text, finish_reason="stop"))


def passkey(positions, *arguments, step=None, **settings):
    deployment = SimpleNamespace(shape=SimpleNamespace(max_positions=positions), spec=LLMSpec("m"))
    context = SimpleNamespace(deployment=deployment, progress=None)
    task = Passkey(*arguments, **settings)
    task.step = step
    return task.bind(context)


def test_mmlu_draws_the_questions_that_pandas_draws(shared):
    import pandas as pd

    generator, expected = np.random.RandomState(0), []
    for path in sorted((shared / "data/mmlu/test").iterdir()):
        frame = pd.read_csv(path, header=None)
        drawn = frame.sample(110, random_state=generator) if len(frame) > 110 else frame
        expected += [(f"{path.name[:-9]}/{index}", row[5]) for index, row in drawn.iterrows()]
    task = bound("mmlu", shared / "data", samples=655)
    assert [(item.id, item.target) for item in task.items] == expected
    assert task.caveat == "6 of 57 subjects"


def test_mmlu_gives_one_prompt_from_either_layout(tmp_path):
    for split, question, answer in (("dev", "One, and one?", 1), ("test", "None?", 0)):
        row = {"subject": "easy_sums", "question": question, "answer": answer}
        write_lines(tmp_path / f"hub/mmlu/{split}.jsonl", [row | {"choices": ["None", *"234"]}])
        (tmp_path / f"csv/mmlu/{split}").mkdir(parents=True)
        line = f'\ufeff"{question}",None,2,3,4,{"AB"[answer]}\r\n\r\n'
        (tmp_path / f"csv/mmlu/{split}/easy_sums_{split}.csv").write_text(line, encoding="utf-8")
    for layout in ("hub", "csv"):
        task = bound("mmlu", tmp_path / layout, shots=1)
        assert task.items[0].request.prompt == (
            "The following are multiple choice questions (with answers) about  easy sums.\n\n"
            "One, and one?\nA. None\nB. 2\nC. 3\nD. 4\nAnswer: B\n\n"
            "None?\nA. None\nB. 2\nC. 3\nD. 4\nAnswer:"
        )
    assert [scores(task, text) for text in (" A\n", "a", "B A", "")] == [[100], [0], [0], [0]]
    with pytest.raises(ConfigError, match="has 1 questions on easy_sums"):
        bound("mmlu", tmp_path / "csv")
    with pytest.raises(ConfigError, match="Did you mean 'easy_sums'"):
        bound("mmlu", tmp_path / "csv", subjects=["easy sums"])


@pytest.mark.parametrize("text", ["q,a,b,c,d,answer\n", "q;a;b;c;A\n", '"q,a,b,c,d,A\n', ""])
def test_an_mmlu_file_in_another_layout_is_refused(tmp_path, text):
    (tmp_path / "mmlu/test").mkdir(parents=True)
    (tmp_path / "mmlu/test/x_test.csv").write_text(text)
    with pytest.raises(ConfigError, match=r"x_test\.csv([,:] line 1| has no questions)"):
        bound("mmlu", tmp_path, shots=0)


def test_every_real_gsm8k_solution_scores_as_right(shared):
    task = bound("gsm8k", shared / "data")
    rows = list(map(json.loads, (shared / "data/gsm8k/test.jsonl").read_text().splitlines()))
    for index, item in enumerate(task.items):
        row = rows[int(item.id)]
        assert item.request.prompt.endswith(f"\n\nQuestion: {row['question']}\nAnswer:")
        assert item.request.prompt.count("\n#### ") == 5
        assert scores(task, row["answer"], index) == [100, 100]
    assert len({item.id for item in task.items}) == 1319
    assert task.caveat == "examples from 200 training problems, not 7473"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("so 3 + 4\n#### 1,200", [100, 100]),
        ("It costs $1,200.", [100, 0]),
        ("#### 1200\nand 7 more", [0, 100]),
        ("#### -1200", [0, 0]),
        ("1200.0", [0, 0]),
        ("", [0, 0]),
    ],
)
def test_gsm8k_extracts_answers_flexibly_and_strictly(tmp_path, text, expected):
    write_lines(tmp_path / "gsm8k/test.jsonl", [{"question": "?", "answer": "2 x 600\n#### 1,200"}])
    assert scores(bound("gsm8k", tmp_path, samples=1, shots=0), text) == expected


def test_passkey_with_a_step_is_tensorrt_llms():
    task, generator = passkey(None, 20, 2610, step=45), random.Random(0)
    for index, item in enumerate(task.items):
        before, _, after = item.request.prompt.partition(f"The pass key is {item.target}.")
        assert item.target == "".join(str(generator.randint(0, 9)) for _ in range(5))
        assert before.count("grass") == index // 5 * 45 == 2610 - after.count("grass")
    key = task.items[0].target
    assert [scores(task, text) for text in (f" {key}.", f"1 {key}", f"{key}0")] == [[100], [0], [0]]


def test_passkey_fills_the_models_context_and_hides_keys_from_end_to_end(pythia):
    from tokenizers import Tokenizer

    items = passkey(2048, 5, None).items
    assert [item.id for item in items[::2]] == ["0@line0", "2@line35", "4@line70"]
    tokens = Tokenizer.from_file(str(pythia / "tokenizer.json")).encode(items[0].request.prompt)
    assert 1700 < len(tokens) <= 2048 - 50


def test_every_real_json_answer_scores_as_right(shared):
    task = bound("json_schema", shared / "data")
    assert len(task.items) == 40
    assert "prompts made from the answers" in task.caveat
    for index, item in enumerate(task.items):
        assert scores(task, json.dumps(item.target["answer"]), index) == [100, 100, 0]


@pytest.mark.parametrize(
    ("text", "free", "guided"),
    [
        ('{"size": 3}', [100, 100, 0], [100, 100, 0]),
        ('{"size": 4}', [0, 100, 0], [0, 100, 0]),
        ('{"size": "3"}', [0, 0, 0], [0, 0, 0]),
        ('```json\n{"size": 3}\n```\nDone.', [100, 100, 0], [0, 0, 100]),
        ("[" * 100_000, [0, 0, 100], [0, 0, 100]),
    ],
    ids=["right", "wrong value", "wrong type", "fenced", "deep"],
)
def test_json_must_parse_fit_and_match(tmp_path, text, free, guided):
    row = {"schema": SCHEMA, "tests": [{"valid": True, "data": {"size": 3}}]}
    write_lines(tmp_path / "json_mode/schemas.jsonl", [row])
    task = bound("json_schema", tmp_path)
    assert "\nsize is 3\n" in task.items[0].request.prompt[0]["content"]
    assert (scores(task, text), scores(task.guided(), text)) == (free, guided)


def test_a_schemas_outside_reference_is_not_followed(tmp_path):
    (tmp_path / "anything.json").write_text("{}")
    schema = {"$ref": (tmp_path / "anything.json").as_uri()}
    row = {"prompt": "?", "schema": schema, "completion": "1"}
    write_lines(tmp_path / "json_mode/train.jsonl", [row])
    assert scores(bound("json_schema", tmp_path), "1") == [0, 0, 0]


@pytest.mark.parametrize(
    ("suite", "file", "row", "message"),
    [
        ("gsm8k", "gsm8k/test", {"question": "?", "answer": "7"}, "row 0: the answer '7' has no"),
        ("gsm8k", "other/test", {}, "cannot find the dataset gsm8k"),
        ("json_schema", "json_mode/schemas", {"schema": {"type": 1}, "tests": [1]}, "SchemaError"),
        ("json_schema", "json_mode/schemas", {"schema": SCHEMA, "tests": []}, "a valid test"),
    ],
)
def test_bad_data_is_named(tmp_path, suite, file, row, message):
    write_lines(tmp_path / f"{file}.jsonl", [row])
    with pytest.raises(ConfigError, match=re.escape(message)):
        bound(suite, tmp_path, samples=1)
