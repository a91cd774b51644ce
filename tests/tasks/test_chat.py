"""Each part of the chat suite, broken in a real vLLM's replies. tests/vllm has real faults."""

import contextlib
import json
from dataclasses import replace
from pathlib import Path

import pytest

from pytest_trtllm.backends import chat_template
from pytest_trtllm.backends.openai.backend import OpenAIBackend
from pytest_trtllm.backends.tokenizer import Tokenizer
from pytest_trtllm.core.chat import THOUGHT
from pytest_trtllm.core.errors import ConfigError, Unavailable
from pytest_trtllm.gates import checklist
from pytest_trtllm.gates.rules import decide
from pytest_trtllm.tasks.chat import parts
from pytest_trtllm.tasks.chat.task import Chat
from tests.support import chat_model, models, vllm
from tests.support.bench import context_of
from tests.support.openai_servers import SGLang, Trtllm, serving

from . import planting

pytestmark = pytest.mark.slow

ANSWER, CALL = "the request for an answer", "the request for a call"
CALLS, ONE = "the request for two calls after text", "our request 0 ('Say yes.')"
OURS = Chat(Path())


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return chat_model.write(tmp_path_factory.mktemp("chat") / "model")


@contextlib.contextmanager
def connected(model, app):
    with serving(app) as url:
        yield OpenAIBackend(models.deployment(model, backend="openai", url=url))


@pytest.fixture(scope="module")
def healthy(model):
    with connected(model, vllm.Replay(vllm.HERE / "replies/parsers.jsonl.gz")) as llm:
        return llm.info, OURS.measure(llm, None)


def verdict(healthy, names, leave_out=(), **changes):
    """With these changes to the named requests' replies, whole and streamed."""
    info, samples = healthy
    assert all(any(one.name == name for one in samples) for name in names)
    changed = [
        replace(one, reply=replace(one.reply, **changes))
        if one.name in names or one.name.removeprefix("streamed, ") in names
        else one
        for one in samples
    ]
    return decide("chat", checklist.judge(parts.check_all(info, changed), leave_out))


@pytest.mark.parametrize(
    ("name", "changes", "broken"),
    [
        (ONE, {"refusal": "HTTP 400"}, "prompt"),
        (ONE, {"read": None, "wanted": (1, 2)}, "prompt"),
        (ANSWER, {"content": "It is 2 m at Troms\ufffd."}, "content"),
        (ANSWER, {"content": "It is 2 m at Tromsø.<|im_end|>"}, "content"),
        (CALL, {"reasoning": ""}, "reasoning parser"),
        (CALL, {"calls": [["height", '{"quay": "Tromsø "N""}']]}, "tool parser"),
        (CALL, {"content": "</tool_call>"}, "tool parser"),
        (CALLS, {"calls": [["ferry", '{"days": 2}']]}, "tool parser"),
        (CALLS, {"content": ""}, "tool parser"),
        ("our request 4 ('Is the tide high or low?')", {"content": '"dry"'}, "response format"),
        (
            "streamed, our request 2 ('Why does bread go stale?')",
            {"refusal": "HTTP 500"},
            "prompt, streaming",
        ),
        (f"streamed, {CALL}", {"finish_reason": "stop"}, "streaming, finish reasons"),
        (CALL, {"finish_reason": "stop"}, "finish reasons"),
        (ANSWER, {"finish_reason": "length"}, "finish reasons"),
        (ONE, {"finish_reason": "stop"}, "finish reasons"),
        (
            ANSWER,
            {"usage": {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}},
            "token counts",
        ),
    ],
)
def test_each_fault_breaks_its_own_part(healthy, name, changes, broken):
    result = verdict(healthy, [name], **changes)
    assert result.status == "regression"
    assert planting.parts(result, "broken") == set(broken.split(", "))


def test_a_server_that_cannot_be_forced_is_inconclusive_unless_that_is_left_out(healthy):
    names, refusal = [ANSWER, CALL, CALLS], {"refusal": "answered HTTP 400: no grammar"}
    found = verdict(healthy, names, **refusal)
    assert (found.status, "no grammar" in str(found)) == ("inconclusive", True)
    assert (
        verdict(healthy, names, ["tool parser", "reasoning parser"], **refusal).status == "passed"
    )


@pytest.mark.parametrize(
    ("old", "new", "markup"),
    [
        ("", "", ("", "\n</think>\n\n")),
        ("assistant\\n<think>\\n", "assistant\\n", ("<think>\n", "\n</think>\n\n")),
        ("if message.reasoning_content", "if false", ("", "\n</think>\n\n")),
    ],
    ids=["opened by the prompt", "opened by the model", "left out of earlier turns"],
)
def test_the_markup_comes_from_the_template(model, old, new, markup):
    tokenizer = Tokenizer(str(model))
    tokenizer.raw.chat_template = chat_model.TEMPLATE.replace(old, new)
    script = chat_template.reply_script(tokenizer, OURS.chat_requests[CALL], [2])
    call = '<tool_call>\n{"name": "height", "arguments": {"quay": "Tromsø \\"N\\""}}\n</tool_call>'
    assert script.text == THOUGHT.join(markup) + call
    assert script.lead == '<tool_call>\n{"name": "height'


def test_a_users_rows_go_as_written_and_servers_may_fairly_differ_on_them(model, tmp_path):
    pieces = [{"type": "text", "text": text} for text in ("How", "high?")]
    messages = [{"role": "user", "content": pieces}, {"role": "assistant", "content": "Two."}]
    row = {"messages": messages, "tools": [{"function": {"name": "tide"}, "type": "function"}]}
    (tmp_path / "p.jsonl").write_text(json.dumps(row))
    *_, asked = Chat(tmp_path, prompts="p.jsonl").chat_requests.values()
    assert [[*turn["content"]] for turn in asked.messages] == [pieces]
    tokenizer = Tokenizer(str(model))
    texts = [tokenizer.decode(ids) for ids in chat_template.acceptable_prompts(tokenizer, asked)]
    assert len(texts) == 9
    assert any('"description": null' in text and "How high?" in text for text in texts)


def test_a_users_row_that_the_template_cannot_take_is_an_error(smollm, tmp_path):
    row = {"messages": [{"role": "user", "content": "Hi"}], "tools": [{"type": "function"}]}
    (tmp_path / "p.jsonl").write_text(json.dumps(row))
    with connected(smollm, SGLang(smollm)) as llm, pytest.raises(ConfigError, match="with tools"):
        Chat(tmp_path, prompts="p.jsonl").measure(llm, None)


def judged(model, app, chat=OURS):
    """Return each part of the suite. Our mocks have no tool parser and count no prompts."""
    with connected(model, app) as llm:
        samples = chat.measure(llm, None)
    return parts.check_all(llm.info, samples), {sample.name: sample for sample in samples}


def with_reasoning_parser(kind, model):
    app = kind(model)
    if kind is SGLang:
        app.pages["/server_info"] |= {"reasoning_parser": "deepseek-r1", "max_req_input_len": 1018}
    else:
        app.reasoning_parser = "deepseek-r1"
    app.pages["/v1/models"]["data"][0]["max_model_len"] = 1024
    return app


@pytest.mark.parametrize("kind", [Trtllm, SGLang])
def test_other_servers_get_the_grammar_and_are_judged_by_their_raw_text(model, kind):
    with connected(model, app := kind(model)) as llm:
        # As with llguidance, which leaves trtllm-serve a plain grammar.
        app.has_structural_tags = False
        [reply] = llm.chat([OURS.chat_requests[CALL]])
    assert parts.ChatSample(CALL, OURS.chat_requests[CALL], reply, {}).followed_script
    assert reply.content == reply.script.text


@pytest.mark.parametrize("kind", [Trtllm, SGLang])
def test_parsers_are_judged_where_a_reasoning_parser_defers_the_grammar(model, kind):
    found, samples = judged(model, with_reasoning_parser(kind, model))
    assert all(samples[name].followed_script for name in (ANSWER, CALL, CALLS))
    names = ("content", "reasoning parser", "response format", "streaming", "finish reasons")
    assert [found[name].status for name in names] == [checklist.HELD] * len(names)
    assert found["tool parser"].status == checklist.BROKEN


def test_sglangs_ids_show_a_reply_that_goes_on_after_the_end_token(model):
    app = SGLang(model)
    app.chat_text = lambda body: "Yes.<|im_end|> No."
    assert judged(model, app)[0]["finish reasons"].status == checklist.BROKEN


@pytest.mark.parametrize(("version", "status"), [("1.2.1", "broken"), ("1.3.0", "held")])
def test_trtllm_serve_gets_the_response_format_that_clients_send(model, version, status):
    part = judged(model, Trtllm(model, version))[0]["response format"]
    assert (part.status, "wrapper" in part.note) == (status, status == "broken")


def test_a_reply_that_ignores_its_format_is_broken_although_it_never_ends(smollm):
    app = Trtllm(smollm)
    app.chat_text = lambda body: "and so on " * 100
    part = judged(smollm, app)[0]["response format"]
    assert (part.status, "wrapper" in part.note) == ("broken", False)


def test_a_speculating_trtllm_serve_is_not_asked_for_logprobs(model):
    app = Trtllm(model)
    app.speculates = True
    found, samples = judged(model, app)
    assert not any(sample.reply.refusal for sample in samples.values())
    assert found["response format"].status == checklist.HELD


@pytest.mark.parametrize(
    "extra",
    [
        {"response_format": {"type": "regex", "regex": "a+"}},
        {"tools": [{"type": "function", "function": {"name": "tide"}}]},
    ],
)
def test_a_users_request_that_the_server_refuses_is_reported(model, tmp_path, extra):
    row = {"messages": [{"role": "user", "content": "Mine"}], **extra}
    (tmp_path / "p.jsonl").write_text(json.dumps(row))
    app = Trtllm(model)
    app.chat_refusal = lambda body: "Mine" in str(body) and "not today"
    part = judged(model, app, Chat(tmp_path, prompts="p.jsonl"))[0]["prompt"]
    assert (part.status, "not today" in part.note) == (checklist.BROKEN, True)


def test_only_a_server_has_a_chat_route(smollm):
    with pytest.raises(Unavailable, match="only a server"):
        OURS.bind(context_of(models.deployment(smollm)))
