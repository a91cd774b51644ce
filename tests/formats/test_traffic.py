"""Other tools' rows, and samples of large logs. The rows here are model-written."""

import json
import random

import pyarrow
import pyarrow.parquet
import pytest

from pytest_trtllm import Drift, Request, Similarity
from pytest_trtllm.core import input_limits
from pytest_trtllm.core.errors import ConfigError
from pytest_trtllm.core.frozen import thaw
from pytest_trtllm.formats.prompts import PromptRow, read_prompts
from pytest_trtllm.tasks import suites

ASKED = {"role": "user", "content": "Why does bread go stale?"}
SYSTEM = {"role": "system", "content": "Be brief."}
ANSWER = {"role": "assistant", "content": "Its starch hardens."}
BODY = {"model": "ours", "messages": [ASKED], "max_completion_tokens": 12}
BATCH = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": BODY}
TOOL = {"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}
IMAGE = {"type": "image_url", "image_url": {"url": "quay.png"}}


def call(arguments):
    function = {"name": "tide", "arguments": arguments}
    return {"role": "assistant", "tool_calls": [{"type": "function", "function": function}]}


def said(*pairs):
    return [{"from": speaker, "value": turn["content"]} for speaker, turn in pairs]


def lines(rows):
    return "\n".join(map(json.dumps, rows))


@pytest.mark.parametrize(
    ("row", "prompt", "length", "unread"),
    [
        (BATCH, [ASKED], 12, ["model"]),
        ({**BATCH, "url": "/v1/completions", "body": {"prompt": "Hi"}}, "Hi", None, []),
        (
            {"time": 5, "request": BODY, "response": {"id": 1}},
            [ASKED],
            12,
            ["time", "response", "model"],
        ),
        ({"Request Body": json.dumps(BODY)}, [ASKED], 12, ["model"]),
        (
            {"conversations": said(("human", ASKED), ("gpt", ANSWER), ("human", ASKED))},
            [ASKED, ANSWER, ASKED],
            None,
            [],
        ),
        (
            {"system": "Be brief.", "conversations": said(("human", ASKED), ("gpt", ANSWER))},
            [SYSTEM, ASKED],
            None,
            ["last_answer"],
        ),
        ({"question_id": 1, "turns": [ASKED["content"], "Again."]}, [ASKED], None, ["later_turns"]),
        (
            {"instruction": "Sort.", "input": "b, a", "output": "a, b"},
            "Sort.\n\nb, a",
            None,
            ["output"],
        ),
        ({"instruction": "Count.", "input": ""}, "Count.", None, []),
        (
            {"doc_id": 0, "arguments": [["Q: 1+1", " 2"], ["Q: 1+1", " 3"]]},
            "Q: 1+1",
            None,
            ["continuation"],
        ),
        (
            {
                "doc_id": 0,
                "arguments": {
                    "gen_args_0": {
                        "arg_0": [json.dumps([ASKED])],
                        "arg_1": {"until": ["Q:"], "max_gen_toks": 9},
                    }
                },
            },
            [ASKED],
            9,
            ["until"],
        ),
    ],
)
def test_each_tools_row_gives_its_prompt_and_names_what_is_left(write, row, prompt, length, unread):
    [found] = read_prompts(write("p.jsonl", lines([row])))
    assert (found, [*found.unread]) == (PromptRow(prompt, length), unread)


def test_a_template_gets_messages_as_a_server_gives_them(write):
    parts = {"role": "user", "content": [{"type": "text", "text": t} for t in ("How", "high?")]}
    messages = [parts, call('{"quay": "North"}'), {**call(""), "content": None}]
    path = write("p.jsonl", lines([{"messages": messages, "tools": json.dumps([TOOL])}]))
    assert thaw(read_prompts(path)[0].prompt) == messages
    [request] = Drift.from_file(path).requests
    assert request.template_arguments == {"tools": [TOOL]}
    assert thaw(request.prompt) == [
        {"role": "user", "content": "How\nhigh?"},
        {**call({"quay": "North"}), "content": ""},
        {**call({}), "content": ""},
    ]
    assert Request(request.prompt).prompt == request.prompt


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"body": {"messages": [{"role": "user", "content": [IMAGE]}]}}, "cannot read .*quay"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "has no text"),
        ({"messages": [ASKED, call('{"quay": ')]}, "a JSON object as its arguments"),
        ({"messages": [ASKED, call("[1]")]}, "a JSON object as its arguments"),
        ({"messages": [ASKED, {"role": "assistant", "tool_calls": "tide"}]}, "a list of functions"),
        ({"conversations": [{"from": "function_call", "value": "{}"}]}, "is not from human"),
        ({"conversations": said(("gpt", ANSWER))}, "no prompt"),
        ({"turns": [["nested"]]}, "no prompt"),
        ({"video": "quay.mp4", "conversations": said(("human", ASKED))}, "it has video"),
        ({"doc_id": 0, "arguments": 3}, "lm-eval's log"),
        ({"prompt": "Hi", "response_format": "json"}, "response_format is 'json'; give a mapping"),
        ({"prompt": "Hi", "lora_request": {"lora_name": "a"}}, "no adapter at its lora_path"),
    ],
)
def test_a_row_that_cannot_be_used_is_named_by_its_line(write, row, message):
    with pytest.raises(ConfigError, match=f"p.jsonl, line 2: .*{message}"):
        read_prompts(write("p.jsonl", lines([BATCH, row])))


def test_parquet_rows_lose_the_nulls_of_other_rows(tmp_path, monkeypatch):
    rows = [
        {"messages": [ASKED], "max_tokens": None},
        {"messages": [ASKED, call("{}")], "max_tokens": 3},
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path := tmp_path / "p.parquet")
    assert read_prompts(path) == [PromptRow([ASKED]), PromptRow([ASKED, call("{}")], 3)]
    pyarrow.parquet.write_table(pyarrow.table({"prompt": ["Hi", None]}), path)
    with pytest.raises(ConfigError, match=r"p.parquet, row 2: no prompt"):
        read_prompts(path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ConfigError, match="is not valid Parquet"):
        read_prompts(path)
    pyarrow.parquet.write_table(pyarrow.table({"prompt": ["word " * 999] * 999}), path)
    monkeypatch.setattr(input_limits, "TEXT_BYTES", 100_000)
    with pytest.raises(ConfigError, match="bytes when unpacked"):
        read_prompts(path)


@pytest.fixture
def log(write):
    draw = random.Random(1)
    texts = [f"{n} " + "a" * int(draw.expovariate(1 / 300)) for n in range(2000)]
    rows = [{"model": "m", "messages": [{"role": "user", "content": text}]} for text in texts]
    rows[700]["tools"] = [TOOL]
    rows[800]["messages"] += [call("{}")]
    rows[900]["chat_template_kwargs"] = {"enable_thinking": False}
    rows[1000]["response_format"] = {"type": "json_object"}
    return write("log.jsonl", lines(rows))


def test_a_large_log_gives_a_seeded_sample_of_its_lengths_and_features(log):
    every, sample = read_prompts(log, "all"), read_prompts(log)
    assert (len(every), len(sample), sample) == (2000, 64, read_prompts(log))
    assert all(every[rare] in sample for rare in (700, 800, 900, 1000))
    ranked = sorted(every, key=lambda row: len(row.prompt[0]["content"]))
    places = [at for at, row in enumerate(ranked) if row in sample]
    assert {place // 100 for place in places} == set(range(20))
    assert places[-1] == 1999


@pytest.mark.parametrize("suite", ["drift", "similarity", "lora", "chat", "speculation"])
def test_each_suite_says_that_it_took_a_sample(log, suite):
    for samples, count in ((None, 64), (10, 10)):
        task = suites.tasks(suite, {"prompts": log.name, "samples": samples}, log.parent)[0]
        assert f"a seeded sample of {count} of the file's 2000" in task.notices[-1]
    with pytest.raises(ConfigError, match="samples is for a file of your own"):
        suites.tasks(suite, {"samples": 10}, log.parent)


def test_a_plain_list_of_prompts_is_sampled_only_if_asked(write):
    path = write("p.txt", "\n".join(f"Prompt {n}" for n in range(300)))
    assert (len(Drift.from_file(path).requests), Drift.from_file(path).notices) == (300, ())
    assert len(Similarity.from_file(path, samples=5).requests) == 5


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("alpaca.json", 2), ("mt-bench.jsonl", 2), ("openai-batch.jsonl", 2),
        ("prompts.parquet", 2), ("sharegpt.json", 1), ("tool-calls.jsonl", 1),
    ],
)  # fmt: skip
def test_the_shared_prompt_sets_are_read(shared, name, count):
    assert len(Drift.from_file(shared / "cases/prompt-sets" / name).requests) == count


def test_a_real_lm_eval_log_gives_each_document_once(shared, write):
    [path] = (shared / "formats/lm-eval/gemma3-12b-base").glob("samples_*")
    samples = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
    questions = {sample["doc"]["question"] for sample in samples}
    # It has each sample once for each of the task's filters, of which this file keeps one.
    rows = read_prompts(write("samples.jsonl", lines(samples * 2)))
    assert len(rows) == len(questions) == 3
    assert all(any(q in row.prompt[-1]["content"] for row in rows) for q in questions)
