"""The chat suite sends a logged request as it was, and does not quote it. It is model-written."""

import json

import pytest

from pytest_trtllm.backends import chat_template
from pytest_trtllm.backends.openai.dialect import chat_body
from pytest_trtllm.core.chat import ChatReply, ReplyScript
from pytest_trtllm.core.llm import EngineInfo
from pytest_trtllm.core.precision import Precision
from pytest_trtllm.gates import checklist
from pytest_trtllm.gates.rules import decide
from pytest_trtllm.tasks.chat import parts
from pytest_trtllm.tasks.chat.task import Chat

from ..support import models

NAME = "request 0 (log.jsonl, line 1)"
MESSAGES = [
    {"role": "user", "content": "Where does Solheim live?"},
    {"role": "assistant", "content": "Solheim lives in"},
]


@pytest.fixture
def asked(tmp_path):
    row = {"model": "ours", "messages": MESSAGES, "continue_final_message": True}
    (tmp_path / "log.jsonl").write_text(json.dumps(row))
    return Chat(tmp_path, prompts="log.jsonl").chat_requests[NAME]


def test_a_prefill_is_continued_by_the_server_and_by_our_template(asked, smollm):
    body, tokenizer = chat_body(asked), models.Tokenizer(str(smollm))
    assert body["messages"] == MESSAGES
    assert (body["continue_final_message"], body["add_generation_prompt"]) == (True, False)
    [prompt] = chat_template.acceptable_prompts(tokenizer, asked)
    assert tokenizer.decode(prompt, special=True).endswith("assistant\nSolheim lives in")
    assert tuple(prompt) == tokenizer.prompt_ids(asked.request)
    assert chat_template.reply_script(tokenizer, asked, [2]).text == ""


@pytest.mark.parametrize(
    "reply",
    [{"refusal": "HTTP 400 'cannot take Solheim'"}, {"raw": " Solheim Street", "content": "Other"}],
)
def test_a_fault_names_the_line_and_quotes_no_reply(asked, reply):
    info = EngineInfo(backend="openai", device="", precision=Precision("float32"), features=())
    sample = parts.ChatSample(NAME, asked, ChatReply(script=ReplyScript(), **reply), {})
    verdict = decide("chat", checklist.judge(parts.check_all(info, [sample]), ()))
    assert verdict.status == "regression"
    assert NAME in str(verdict)
    assert "Solheim" not in repr(verdict)
