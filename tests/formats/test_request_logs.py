"""Request logs are read as the requests that they hold. The rows here are model-written."""

import json

import pytest

from pytest_trtllm import Drift, Request
from pytest_trtllm.core.errors import ConfigError
from pytest_trtllm.core.frozen import digest, thaw
from pytest_trtllm.formats.prompts import PromptRow, read_prompts

from .test_traffic import ANSWER, ASKED, BODY, SYSTEM, lines

SCHEMA = {"type": "object", "properties": {"quay": {"type": "string"}}}
FUNCTION = {"name": "tide", "description": "High water.", "parameters": SCHEMA}
ARGUMENTS = '{"quay": "North"}'
CALL = {"id": "c1", "type": "function", "function": {"name": "tide", "arguments": ARGUMENTS}}
TOOL_CHAT = {
    "messages": [
        SYSTEM,
        ASKED,
        {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c1", "content": "At six."},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
    "max_tokens": 8,
}
RESPONSES = {
    "model": "ours",
    "instructions": SYSTEM["content"],
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": ASKED["content"]}]},
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"type": "message", "role": "assistant", "content": "Wait."},
        {"type": "function_call", "call_id": "c1", "name": "tide", "arguments": ARGUMENTS},
        {"type": "function_call_output", "call_id": "c1", "output": "At six."},
    ],
    "tools": [{"type": "function", **FUNCTION, "strict": False}],
    "max_output_tokens": 8,
}
MESSAGES = {
    "model": "ours",
    "system": [{"type": "text", "text": SYSTEM["content"]}],
    "messages": [
        ASKED,
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Hm.", "signature": "x"},
                {"type": "text", "text": "Wait."},
                {"type": "tool_use", "id": "c1", "name": "tide", "input": {"quay": "North"}},
            ],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "At six."}],
        },
    ],
    "tools": [{"name": "tide", "description": "High water.", "input_schema": SCHEMA}],
    "max_tokens": 8,
}


def litellm(call_type, body, key):
    parameters = {name: value for name, value in body.items() if name != key}
    return {"call_type": call_type, "messages": body[key], "model_parameters": parameters}


@pytest.fixture
def read(write):
    return lambda *rows, **settings: read_prompts(write("log.jsonl", lines(rows)), **settings)


@pytest.mark.parametrize(
    "row",
    [
        RESPONSES,
        MESSAGES,
        {"custom_id": "a", "url": "/v1/responses", "body": RESPONSES},
        {"custom_id": "a", "params": MESSAGES},
        {"request": {"method": "POST", "url": "http://gateway/v1/messages?x=1", "body": MESSAGES}},
        {"path": "/our/own/route", "payload": json.dumps(TOOL_CHAT)},
        {"text": "POST 200", "context": "gateway", "output_tokens": 3, "request": TOOL_CHAT},
        litellm("acompletion", TOOL_CHAT, "messages"),
        litellm(" AResponses", RESPONSES, "input"),
        litellm("anthropic_messages", MESSAGES, "messages"),
    ],
)
def test_every_api_and_envelope_gives_the_same_request(read, row):
    assert Drift(read(row)).requests == Drift(read(TOOL_CHAT)).requests


@pytest.mark.parametrize(
    ("name", "roles", "arguments"),
    [
        ("litellm", [["user"], ["user"]], [["tools"], ["enable_thinking"]]),
        ("litellm-with-embedding", [["user"]], [[]]),
        ("messages-api", [["system", "user"]], [[]]),
        ("responses-batch", [["system", "user"]], [[]]),
        ("responses-bodies", [["system", "user"]], [[]]),
        (
            "continue-final-message",
            [["user", "assistant"]],
            [["continue_final_message", "add_generation_prompt"]],
        ),
    ],
)
def test_the_shared_logs_are_read_as_chats(shared, name, roles, arguments):
    requests = Drift.from_file(shared / f"cases/request-logs/{name}.jsonl").requests
    assert [[message["role"] for message in request.prompt] for request in requests] == roles
    assert [list(request.template_arguments) for request in requests] == arguments
    assert {request.sampling.max_new_tokens for request in requests} == {8}


def test_a_prefill_is_continued_and_has_a_reference_of_its_own(read):
    finished = {"model": "ours", "messages": [ASKED, ANSWER]}
    prefilled = Drift(read({"url": "/v1/messages", "body": finished}))
    assert prefilled.requests == Drift(read(finished | {"continue_final_message": True})).requests
    assert digest(prefilled.identity()) != digest(Drift(read(finished)).identity())


def test_a_structured_output_becomes_a_response_format(read):
    output_format = {"format": {"type": "json_schema", "schema": SCHEMA}}
    for row in read(
        RESPONSES | {"text": output_format}, MESSAGES | {"output_config": output_format}
    ):
        assert thaw(row.response_format)["json_schema"]["schema"] == SCHEMA


@pytest.mark.parametrize(
    "row",
    [
        {"path": "/v1/embeddings", "body": {"model": "ours", "input": "fees"}},
        {"path": "/v1/embeddings", "input": "fees"},
        {"request": {"endpoint": "POST /v1/embeddings", "body": {"input": "fees"}}},
        {"url": "/tokenize", "body": BODY},
        {"request": {"model": "ours", "input": ["fees", "tides"]}},
        {"call_type": "aembedding", "messages": [{"role": "user", "content": "fees"}]},
        {"level": "info", "text": "server started"},
        {"text": "200 OK", "request": {"path": "/v1/chat/completions"}},
    ],
)
def test_a_line_that_asks_for_no_text_is_left_out_and_counted(read, row):
    [kept] = read({"request": BODY}, row)
    assert kept == PromptRow([ASKED], 12)
    assert "1 of the 2 entries of log.jsonl" in Drift([kept]).notices[-1]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"path": "/v1/embeddings", "body": {"input": "private"}}, "no request for a chat"),
        ({"body": {"model": "ours", "input": "private"}}, "Responses API or for embeddings"),
        ({"messages": [{"role": "user", "content": None}]}, "message 1.* has null content"),
        ({"model": "ours", "messages": [{"content": "private"}]}, "not usable"),
        ({"model": "ours", "prompt": ["private", "private"]}, "not usable"),
        ({"model": "ours", "massage": "private"}, "no prompt"),
        ({"call_type": "completion", "messages": "redacted-by-litellm"}, "has redacted"),
        (RESPONSES | {"input": [{"type": "item_reference", "id": "private"}]}, "item_reference"),
        (MESSAGES | {"messages": [{"role": "user", "content": [{"type": "video"}]}]}, "only text"),
    ],
)
def test_a_request_that_cannot_be_tested_is_refused_without_quoting_it(read, row, message):
    with pytest.raises(ConfigError, match=message) as caught:
        read(row)
    assert "private" not in str(caught.value).partition("log.jsonl")[2]


@pytest.mark.parametrize("name", ["prompts.txt", "prompts.csv", "log.jsonl"])
@pytest.mark.parametrize(
    "start", ["<!DOCTYPE html>", '\n<html lang="en">', '<?xml version="1.0"?>\n<Error><Code>']
)
def test_a_sign_in_page_is_no_file_of_prompts(write, name, start):
    with pytest.raises(ConfigError, match="is a web page"):
        read_prompts(write(name, f"{start}\n<title>Sign in</title>\n"))


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Fees", "params": {"input": "a template's variable"}},
        {"prompt": "Fees", "body": "{'no': json}"},
        {"text": "Fees", "url": "https://example.invalid/score"},
        {"text": "Fees", "url": "https://example.invalid/article", "model": "its author"},
    ],
)
def test_other_keys_beside_a_prompt_are_not_taken_for_a_request(read, row):
    assert read(row) == [PromptRow("Fees")]


def test_lm_evals_log_is_read_in_any_order_of_its_keys(read):
    first = {"arg_1": {"max_gen_toks": 9}, "arg_0": "Q: 1+1"}
    arguments = {"gen_args_1": {"arg_1": {}, "arg_0": "Another"}, "gen_args_0": first}
    assert read({"arguments": arguments, "doc_id": 0}) == [PromptRow("Q: 1+1", 9)]


def chats(count, *more):
    return [{"messages": [{"role": "user", "content": f"No. {n}"}, *more]} for n in range(count)]


@pytest.mark.parametrize(
    "rows",
    [
        chats(300),
        chats(300, ANSWER),
        [{"prompt": f"No. {n}", "completion": "Yes."} for n in range(300)],
        [
            {"model": "ours", "chat_template_kwargs": {"user_name": str(n)}, **row}
            for n, row in enumerate(chats(300))
        ],
    ],
    ids=["chats", "fine-tuning", "completions", "arguments"],
)
def test_a_large_file_is_sampled_before_its_requests_are_built(write, monkeypatch, rows):
    built, check = [], Request.__post_init__
    monkeypatch.setattr(Request, "__post_init__", lambda self: built.append(check(self)))
    task = Drift.from_file(write("log.jsonl", lines(rows)))
    assert len(task.requests) == 64
    assert len(built) <= 2 * 64


def test_a_sample_has_its_size_however_many_features_there_are(read):
    rows = [{"model": "ours", "messages": [ASKED | {f"key{n}": 1}]} for n in range(20)]
    assert len(read(*rows, samples=5)) == 5
