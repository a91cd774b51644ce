"""Each key of a prompt row is honoured, refused, or named as unused."""

import csv
import json
import shutil

import pytest

from pytest_trtllm import Drift, Request, Similarity, make_adapter
from pytest_trtllm.core.errors import ConfigError
from pytest_trtllm.core.frozen import digest
from pytest_trtllm.tasks import suites

from ..support import models
from ..support.bench import Bench, context_of

CHAT = [{"role": "user", "content": "How high is the tide?"}]
TOOL = {"type": "function", "function": {"name": "tide_height", "description": "In metres."}}
THINKING = {"enable_thinking": False}
TEMPLATE = (
    "{% if tools %}You can call {{ tools | tojson }}\n{% endif %}"
    "{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}{% endfor %}"
    "{% if enable_thinking is false %}<think></think>{% endif %}"
)


@pytest.fixture
def file(tmp_path):
    def write(*rows):
        path = tmp_path / "p.jsonl"
        path.write_text("\n".join(map(json.dumps, rows)))
        return path

    return write


@pytest.mark.parametrize("task", [Drift, Similarity])
def test_keys_that_shape_the_request_reach_it(file, task):
    row = {"tools": [TOOL], "chat_template_kwargs": THINKING, "max_completion_tokens": 3}
    made = task.from_file(file({"messages": CHAT, "id": 1, "lora_request": None, **row}))
    (request,) = made.requests
    assert request.template_arguments == {"tools": [TOOL], **THINKING}
    assert (request.sampling.max_new_tokens, made.notices) == (3, ())


def test_they_are_json_in_a_table(tmp_path, file):
    row = {"messages": CHAT, "tools": [TOOL], "chat_template_kwargs": THINKING}
    with (tmp_path / "p.csv").open("w", newline="") as table:
        csv.writer(table).writerows([row, map(json.dumps, row.values())])
    assert Drift.from_file(tmp_path / "p.csv").requests == Drift.from_file(file(row)).requests


def test_a_reference_recorded_without_a_key_does_not_serve_a_row_with_it(file):
    extras = [
        {},
        {"tools": [TOOL]},
        {"tools": [dict(reversed(TOOL.items()))]},
        {"chat_template_kwargs": THINKING},
        {"chat_template_kwargs": {"enable_thinking": True}},
        {"max_completion_tokens": 3},
    ]
    tasks = [Drift.from_file(file({"messages": CHAT, **extra})) for extra in extras]
    assert len({digest(task.identity()) for task in tasks}) == len(extras)
    assert digest(tasks[0].identity()["prompts"]) == digest([[CHAT, [], None]])


@pytest.mark.parametrize(
    ("suite", "extra"),
    [
        ("drift", {"response_format": {"type": "json_object"}}),
        ("drift", {"input": "pear, fig"}),
        ("drift", {"expected": "Paris", "keywords": ["Paris"]}),
        ("drift", {"temperature": 0, "stop": ["\n"], "a_key_of_next_year": True}),
        ("drift", {"tools": [TOOL]}),
        ("similarity", {"response_format": {"type": "json_object"}, "answer": "Paris"}),
        ("lora", {"max_new_tokens": 3, "expected": "Paris", "seed": 1}),
        ("lora", {"prompt": CHAT, "tools": [TOOL]}),
    ],
)
def test_other_keys_are_named(file, suite, extra):
    path = file({"prompt": "Sort these:", **extra}, {"prompt": "Plain", "id": 2})
    named = {f"{key} (in 1 of 2)" for key in extra if key != "prompt"}
    for task in suites.tasks(suite, {"prompts": path.name}, path.parent):
        (notice,) = task.notices
        assert set(notice.partition("are not used here: ")[2].split(", ")) == named


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"lora_request": {"lora_path": "./gone"}}, "no adapter at its lora_path"),
        ({"tools": TOOL}, "tools is .* give a list"),
        ({"chat_template_kwargs": "no thinking"}, "chat_template_kwargs is .* give a mapping"),
        ({"chat_template_kwarg": THINKING}, "Did you mean 'chat_template_kwargs'"),
        ({"max_tokens": 3, "max_completion_tokens": 4}, "mean the same here but differ"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_its_line(file, extra, message):
    with pytest.raises(ConfigError, match=f"p.jsonl, line 2: .*{message}"):
        Drift.from_file(file("fine", {"messages": CHAT, **extra}))


def test_plain_text_takes_no_tools():
    with pytest.raises(ConfigError, match="need chat messages"):
        Request("Hi", tools=[TOOL])


def test_the_oracle_and_the_engine_read_the_rendered_keys(pythia, tmp_path, file):
    model = shutil.copytree(pythia, tmp_path / "model")
    (model / "chat_template.jinja").write_text(TEMPLATE)
    path = file({"messages": CHAT, "tools": [TOOL], "chat_template_kwargs": THINKING})
    bench = Bench(model, Drift.from_file(path))
    llm = bench.engine()
    (output,) = llm.generate(bench.task.requests)
    assert list(output.prompt_token_ids) == bench.reference.rows[0]["prompt"]
    assert llm.decode(output.prompt_token_ids) == (
        f"You can call {json.dumps([TOOL])}\nHow high is the tide?<think></think>"
    )
    assert bench.verdict().status == "passed"


@pytest.mark.parametrize("given", [{"tools": [TOOL]}, {"chat_template_kwargs": THINKING}])
def test_a_template_that_would_drop_a_key_refuses_it(smollm, given):
    with pytest.raises(ConfigError, match=r"with (tools|enable_thinking), which .* does not use"):
        models.Tokenizer(str(smollm)).prompt_ids(Request(CHAT, **given))


def test_a_template_that_would_drop_a_call_or_fails_is_no_traceback(smollm):
    tokenizer = models.Tokenizer(str(smollm))
    called = {"role": "assistant", "content": None, "tool_calls": [TOOL]}
    with pytest.raises(ConfigError, match=r"with tool_calls, which .* does not use"):
        tokenizer.prompt_ids(Request([*CHAT, called]))
    with pytest.raises(ConfigError, match=r"the chat template .* fails on .*TypeError"):
        tokenizer.prompt_ids(Request([{"role": "tool", "content": {"metres": 2}}]))
    parts = [{"role": "user", "content": [{"type": "text", "text": CHAT[0]["content"]}]}]
    assert tokenizer.encode(parts) == tokenizer.encode(CHAT)


@pytest.mark.parametrize("kind", [Drift, Similarity])
def test_a_rows_adapter_is_recorded_and_served(pythia, tmp_path, file, kind):
    make_adapter(tmp_path / "ferries", pythia, seed=1, alpha=32)
    lora = {"lora_request": {"lora_name": "ferries", "lora_int_id": 1, "lora_path": "./ferries"}}
    path = file({"prompt": "The ferry leaves at", **lora}, {"prompt": "The ferry leaves at"})
    bench = Bench(pythia, kind.from_file(path))
    adapted, plain = bench.reference.rows
    assert adapted["ids"] != plain["ids"]
    assert [bench.verdict(fault).status for fault in (None, "ignored-alpha")] == [
        "passed",
        "regression",
    ]
    shutil.rmtree(tmp_path / "ferries")
    make_adapter(tmp_path / "ferries", pythia, seed=2)
    other = kind.from_file(path).bind(context_of(bench.deployment))
    assert digest(other.identity()) != digest(bench.task.identity())
