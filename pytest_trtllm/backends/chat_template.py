"""Derives from a model's chat template what a request's prompt and reply should look like."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import date, timedelta
from itertools import product
from typing import Any

from ..core.chat import THOUGHT, ChatRequest, ReplyScript
from ..core.conversation import for_template
from ..core.frozen import freeze, thaw
from .tokenizer import Tokenizer

_THINK_TAG = "<think>"
# The content of a sample reply, which is rendered to find the markup around the reasoning.
_SAMPLE_CONTENT = "Two metres."
# The keys that a server always writes for a function and after it, in order, with their defaults.
_TOOL_DEFAULTS: Sequence[tuple[dict[str, Any], dict[str, Any]]] = (
    # vLLM and trtllm-serve
    ({"name": None, "description": None, "parameters": None}, {}),
    # SGLang
    (
        {"description": None, "name": None, "parameters": None, "strict": False},
        {"defer_loading": None},
    ),
)


def acceptable_prompts(tokenizer: Tokenizer, asked: ChatRequest) -> list[Sequence[int]]:
    """Return the token ids of every prompt that a correct server may make of a chat request.

    There can be several. A server in another time zone prints another date, servers join a
    message's content parts with different separators, and some fill in a tool's defaults.
    """
    days = [date.today() + timedelta(days=offset) for offset in (0, -1, 1)]
    chats = dict.fromkeys(for_template(asked.messages, separator) for separator in ("\n", "", " "))
    arguments = asked.request.template_arguments
    argument_forms = [arguments]
    if tools := arguments.get("tools"):
        argument_forms += [arguments | {"tools": form} for form in _rewritten_tools(tools)]
    texts = [
        tokenizer.checked_text(messages, form, day)
        for messages, form, day in product(thaw([*chats]), argument_forms, days)
    ]
    return [tokenizer.raw.encode(text, add_special_tokens=False) for text in dict.fromkeys(texts)]


def _rewritten_tools(tools: Sequence[Mapping[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    """Yield the tools as each known server passes them to the template."""
    for function_defaults, tool_defaults in _TOOL_DEFAULTS:
        yield [
            {"type": "function", "function": function_defaults | tool.get("function", {})}
            | tool_defaults
            for tool in tools
        ]


def reply_script(tokenizer: Tokenizer, asked: ChatRequest, end_ids: Sequence[int]) -> ReplyScript:
    """Return the raw text, markup included, with which the model would write the request's reply.

    It is found by rendering the reply as the conversation's next turn. The `answer` is empty if
    the request has no reply, or the template does not write it as a continuation of the prompt.
    """
    sample = _rendered_reply(tokenizer, asked, {"content": _SAMPLE_CONTENT}, end_ids)
    opening, thought, after_thought = sample.partition(THOUGHT)
    result = (
        ReplyScript(opening, after_thought.partition(_SAMPLE_CONTENT)[0])
        if thought
        else ReplyScript()
    )
    if asked.reply:
        text = _rendered_reply(tokenizer, asked, asked.reply, end_ids)
        if text.startswith(result.text):
            answer = text.removeprefix(result.text)
            result = replace(result, answer=answer, lead=_start_of_first_call(answer, asked.reply))
    parts = {
        "opening": result.opening.strip(),
        "thought": THOUGHT,
        "closing": result.closing.strip(),
        "lead": result.lead,
        "answer": result.answer,
    }
    ids = {
        name: tokenizer.raw.encode(part, add_special_tokens=False) for name, part in parts.items()
    }
    return replace(result, ids=freeze(ids))


def _start_of_first_call(answer: str, reply: Mapping[str, Any]) -> str:
    """Return the rendered answer's tool call markup up to and including the first function's name.

    Return an empty string if the reply calls no tool.
    """
    calls = reply.get("tool_calls")
    if not calls:
        return ""
    markup = answer.removeprefix(reply["content"]).lstrip()
    before_name, name, _ = markup.partition(calls[0]["function"]["name"])
    return before_name + name


def _rendered_reply(
    tokenizer: Tokenizer, asked: ChatRequest, reply: Mapping[str, Any], end_ids: Sequence[int]
) -> str:
    """Return what the chat template adds to the prompt for this assistant reply, up to its end.

    The reply is given THOUGHT as its reasoning, where the template allows. Return an empty string
    if the rendered conversation does not continue the prompt.
    """
    messages, arguments = thaw(asked.request.prompt), asked.request.template_arguments
    prompt = tokenizer.render(messages, arguments)
    if asked.request.template_flags:
        return ""  # The reply is not a turn of its own, so it has no markup.
    end_texts = [re.escape(tokenizer.decode([end], special=True)) for end in end_ids]
    end_pattern = "|".join(end_texts) or r"\Z"
    for reasoning in ({"reasoning_content": THOUGHT}, {}):
        turn = thaw(for_template([{"role": "assistant", **reply, **reasoning}]))
        conversation = tokenizer.render([*messages, *turn], arguments)
        # Some templates open the reasoning in the prompt, and leave it out of finished turns.
        if not conversation.startswith(prompt) and prompt.rstrip().endswith(_THINK_TAG):
            before_tag = prompt.rstrip().removesuffix(_THINK_TAG)
            conversation = conversation.replace(before_tag, f"{prompt}{THOUGHT}\n</think>\n\n", 1)
        if conversation.startswith(prompt):
            return re.split(end_pattern, conversation[len(prompt) :])[0].rstrip()
    return ""
