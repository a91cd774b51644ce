"""The `chat` suite: a server's own chat route, with its template and its parsers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...core.capabilities import Capabilities
from ...core.chat import ChatRequest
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
from .parts import Sample

# A few tokens show all that a reply of the model's own can. The others must come to their end.
TOKENS, WHOLE_TOKENS = 8, 192
_HEIGHT, _FERRY = (
    {"id": f"call0000{n}", "type": "function", "function": {"name": name, "arguments": arguments}}
    for n, name, arguments in ((1, "height", {"quay": 'Tromsø "N"'}), (2, "ferry", {"days": 2}))
)
_FORCED: Mapping[str, Mapping[str, Any]] = {
    "an answer": {"content": "It is 2 m at Tromsø."},
    "a call": {"content": "", "tool_calls": [_HEIGHT]},
    "two calls after text": {"content": "One moment", "tool_calls": [_FERRY, _HEIGHT]},
}


class Chat(prompted.Prompted):
    """The user's `prompts` are sent beside ours. It needs no reference."""

    name = gate = "chat"

    def __init__(
        self,
        base: Path,
        *,
        prompts: str | None = None,
        samples: prompted.Samples = None,
        leave_out: Sequence[str] = (),
    ) -> None:
        self.leave_out = checklist.left_out(leave_out, parts.NAMES)
        ours = read_prompts(DATA / "chats.jsonl")
        self.asked = {f"our {name}": asked for name, asked in _named(ours)}
        for name, reply in _FORCED.items():
            template = ours[-1].template if "tool_calls" in reply else {}
            row = PromptRow([{"role": "user", "content": "Go."}], WHOLE_TOKENS, template=template)
            self.asked[f"the request for {name}"] = replace(_asked(row), reply=reply)
        path = prompted.chosen(base, prompts, samples, "chats.jsonl")
        self.rows = read_prompts(path, samples) if prompts else []
        self.notices = prompted.notices(self.rows, "expected", "keywords")
        if any(is_token_ids(row.prompt) for row in self.rows):
            raise ConfigError(f"{path} has token ids, which are no chat; give other prompts")
        self.asked |= {name: replace(one, optional=False) for name, one in _named(self.rows)}

    def prepare(self, context: Context) -> None:
        if not Capabilities.of(context.deployment.spec).is_server:
            raise Unavailable("only a server has a chat route")

    def measure(self, llm: LLM, inputs: JudgeInputs, repeat: str) -> list[Sample]:
        streams = {
            f"streamed, {name}": replace(one, request=replace(one.request, stream=True))
            for name, one in self.asked.items()
        }
        samples = []
        for asked in (self.asked, streams):
            for name, reply in zip(asked, llm.chat(list(asked.values())), strict=True):
                if reply:
                    unlike = reply.read is not None and [*reply.read] != [*reply.wanted]
                    texts = llm.token_texts([*reply.wanted, *(reply.read or ())]) if unlike else {}
                    samples.append(Sample(name, asked[name], reply, texts))
        if not samples:
            raise ConfigError("the model has no chat template that works; leave the chat suite out")
        return [_with_cause(llm, sample) for sample in samples]

    def judge(self, measured: Measurements, inputs: JudgeInputs) -> list[Finding]:
        return checklist.judge(parts.of(measured.info, measured.first), self.leave_out)


def _with_cause(llm: LLM, sample: Sample) -> Sample:
    """Ask again with the bare schema where a json_schema format broke, only to name the cause."""
    wrapper = (sample.asked.response_format or {}).get("json_schema")
    if not wrapper or "schema" not in wrapper or not isinstance(parts.format_fault(sample), str):
        return sample
    asked = replace(sample.asked, response_format={"type": "json", "schema": wrapper["schema"]})
    [reply] = llm.chat([asked])
    return replace(sample, unwrapped=Sample(sample.name, asked, reply, {})) if reply else sample


def _named(rows: Sequence[PromptRow]) -> list[tuple[str, ChatRequest]]:
    return [(prompted.name_of(n, one.request), one) for n, one in enumerate(map(_asked, rows))]


def _asked(row: PromptRow) -> ChatRequest:
    said: Any = row.prompt
    messages = [{"role": "user", "content": said}] if isinstance(said, str) else [*said]
    # That is a fine-tuning row's answer, which some servers would go on writing.
    is_prefill = row.template.get("continue_final_message")
    while messages[1:] and messages[-1]["role"] == "assistant" and not is_prefill:
        messages.pop()
    tokens = row.max_new_tokens or (WHOLE_TOKENS if row.response_format else TOKENS)
    sampling = SamplingConfig(max_new_tokens=tokens)
    request = Request(
        messages, sampling, adapter=row.lora_request, origin=row.origin, **row.template
    )
    return ChatRequest(request, messages, row.response_format, optional=True)
