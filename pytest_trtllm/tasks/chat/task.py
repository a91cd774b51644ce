"""The `chat` task, which sends requests through a server's own chat template and parsers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...core.capabilities import Capabilities
from ...core.chat import ChatReply, ChatRequest
from ...core.errors import ConfigError, Unavailable
from ...core.generation import Request, is_token_ids
from ...core.llm import LLM
from ...core.sampling import SamplingConfig
from ...core.verdict import Finding
from ...formats.prompts import PromptRow, read_prompts
from ...gates import checklist
from .. import prompted
from ..task import DATA, Context, JudgeInputs, Measurements
from . import parts
from .parts import ChatSample

# A few tokens show all that a free reply can. A forced or formatted one must come to its end.
_FREE_REPLY_TOKENS = 8
_FULL_REPLY_TOKENS = 192
_HEIGHT_CALL = {
    "id": "call00001",
    "type": "function",
    "function": {"name": "height", "arguments": {"quay": 'Tromsø "N"'}},
}
_FERRY_CALL = {
    "id": "call00002",
    "type": "function",
    "function": {"name": "ferry", "arguments": {"days": 2}},
}
# The replies that the model is forced to write, so that the server's parsers get known input.
_FORCED_REPLIES: Mapping[str, Mapping[str, Any]] = {
    "an answer": {"content": "It is 2 m at Tromsø."},
    "a call": {"content": "", "tool_calls": [_HEIGHT_CALL]},
    "two calls after text": {"content": "One moment", "tool_calls": [_FERRY_CALL, _HEIGHT_CALL]},
}


class Chat(prompted.Prompted):
    """Checks a server's chat route: its template, parsers, response formats and streaming.

    The chats in the user's file `prompts` are sent beside the bundled ones. `leave_out` names the
    sub-checks that do not count towards the verdict. The task needs no reference.
    """

    name = gate = "chat"

    def __init__(
        self,
        base: Path,
        *,
        prompts: str | None = None,
        samples: prompted.Samples = None,
        leave_out: Sequence[str] = (),
    ) -> None:
        self.leave_out = checklist.checked_leave_out(leave_out, parts.NAMES)
        self.chat_requests = _bundled_requests()
        path = prompted.prompts_path(base, prompts, samples, "chats.jsonl")
        self.rows = read_prompts(path, samples) if prompts else []
        self.notices = prompted.notices(self.rows, "expected", "keywords")
        if any(is_token_ids(row.prompt) for row in self.rows):
            raise ConfigError(f"{path} has token ids, which are no chat; give other prompts")
        for name, chat_request in _requests_by_name(self.rows).items():
            self.chat_requests[name] = replace(chat_request, optional=False)

    def prepare(self, context: Context) -> None:
        """Raise Unavailable unless the engine is a server."""
        if not Capabilities.of(context.deployment.spec).is_server:
            raise Unavailable("only a server has a chat route")

    def measure(self, llm: LLM, inputs: JudgeInputs) -> list[ChatSample]:
        """Send every chat whole and then streamed, and return a sample for each that was sent."""
        streamed_requests = {
            parts.STREAMED_PREFIX + name: replace(chat, request=replace(chat.request, stream=True))
            for name, chat in self.chat_requests.items()
        }
        samples = [*_send(llm, self.chat_requests), *_send(llm, streamed_requests)]
        if not samples:
            raise ConfigError("the model has no chat template that works; leave the chat suite out")
        return [_retry_with_bare_schema(llm, sample) for sample in samples]

    def judge(self, measured: Measurements, inputs: JudgeInputs) -> list[Finding]:
        """Run every sub-check on the server's replies, and return the checklist's findings."""
        return checklist.judge(parts.check_all(measured.info, measured.output), self.leave_out)


def _send(llm: LLM, chat_requests: Mapping[str, ChatRequest]) -> list[ChatSample]:
    """Send named chats as one batch, and return their samples.

    An optional chat that the model's template cannot take is not sent, and has no sample.
    """
    replies = llm.chat(list(chat_requests.values()))
    return [
        ChatSample(name, chat_request, reply, _texts_of_misread_prompt(llm, reply))
        for (name, chat_request), reply in zip(chat_requests.items(), replies, strict=True)
        if reply
    ]


def _texts_of_misread_prompt(llm: LLM, reply: ChatReply) -> Mapping[int, str]:
    """Return the text of each prompt token if the server's ids differ from ours; else nothing."""
    if reply.read is None or list(reply.read) == list(reply.wanted):
        return {}
    return llm.token_texts([*reply.wanted, *reply.read])


def _retry_with_bare_schema(llm: LLM, sample: ChatSample) -> ChatSample:
    """Return the sample, with a second reply attached if it failed a `json_schema` format.

    The second request has the schema outside OpenAI's wrapper. It serves only to name the cause.
    """
    wrapper = (sample.chat_request.response_format or {}).get("json_schema")
    if not wrapper or "schema" not in wrapper or not isinstance(parts.check_format(sample), str):
        return sample
    bare_format = {"type": "json", "schema": wrapper["schema"]}
    chat_request = replace(sample.chat_request, response_format=bare_format)
    [reply] = llm.chat([chat_request])
    if not reply:
        return sample
    return replace(sample, with_bare_schema=ChatSample(sample.name, chat_request, reply, {}))


def _bundled_requests() -> dict[str, ChatRequest]:
    """Return the suite's own requests by name: the bundled chats, and those with forced replies."""
    rows = read_prompts(DATA / "chats.jsonl")
    requests = {f"our {name}": request for name, request in _requests_by_name(rows).items()}
    for name, reply in _FORCED_REPLIES.items():
        # The last bundled chat declares the tools that the forced calls use.
        template = rows[-1].template if "tool_calls" in reply else {}
        row = PromptRow([{"role": "user", "content": "Go."}], _FULL_REPLY_TOKENS, template=template)
        requests[f"the request for {name}"] = replace(_chat_request(row), reply=reply)
    return requests


def _requests_by_name(rows: Sequence[PromptRow]) -> dict[str, ChatRequest]:
    """Return an optional chat request for each prompt row, under its name in reports."""
    chats = [_chat_request(row) for row in rows]
    return {prompted.name_of(index, chat.request): chat for index, chat in enumerate(chats)}


def _chat_request(row: PromptRow) -> ChatRequest:
    """Return a prompt row as an optional chat request. Plain text becomes one user message.

    Trailing assistant messages are dropped, unless the row asks to continue the final message.
    """
    prompt: Any = row.prompt
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    if not row.template.get("continue_final_message"):
        # They are a fine-tuning row's answer, which some servers would go on writing.
        while len(messages) > 1 and messages[-1]["role"] == "assistant":
            messages.pop()
    default_tokens = _FULL_REPLY_TOKENS if row.response_format else _FREE_REPLY_TOKENS
    sampling = SamplingConfig(max_new_tokens=row.max_new_tokens or default_tokens)
    request = Request(
        messages, sampling, adapter=row.lora_request, origin=row.origin, **row.template
    )
    if request.media:
        raise ConfigError("the chat suite sends only text; give rows with files to drift or audit")
    return ChatRequest(request, messages, row.response_format, optional=True)
