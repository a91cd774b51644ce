"""Conversion of chat messages from the form that clients send to the form that chat
templates take.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from .content_parts import Messages as Messages
from .content_parts import media_kind
from .errors import ConfigError
from .frozen import freeze

_TEXT_PARTS = ("text", "input_text", "output_text")
_UNUSABLE_TOOL_CALL = (
    "a tool call is not usable; give tool_calls as a list of functions, each with a JSON "
    "object as its arguments"
)


def is_message(turn: Any) -> bool:
    """Return whether the value is a chat message: a mapping with a role, and content or calls."""
    if not isinstance(turn, Mapping):
        return False
    return "role" in turn and ("content" in turn or "tool_calls" in turn)


def for_template(messages: Messages, gap: str = "\n") -> Messages:
    """Return an immutable copy of the messages in the form that a server passes to a chat template.

    Content that is a list of text parts becomes one string, with `gap` between the parts. The
    arguments of tool calls are parsed from JSON into mappings.
    """
    return freeze(_convert_messages(messages, gap))


def check_messages(messages: Messages) -> None:
    """Raise a ConfigError unless the messages' content parts and tool calls are usable."""
    _convert_messages(messages, "")


def _convert_messages(messages: Messages, gap: str) -> Messages:
    """Return copies of the messages with text parts joined by `gap`, and tool calls' arguments
    parsed.

    Null content is a ConfigError, except from the assistant or a tool.
    """
    turns = []
    for number, turn in enumerate(messages, 1):
        # An assistant's content is null beside its tool calls, and a tool may return nothing.
        if turn.get("content") is None and turn["role"] not in ("assistant", "tool"):
            raise ConfigError(
                f"message {number}, of the role {turn['role']!r:.40}, has null content; "
                "give its text, or remove the row"
            )
        turns.append({**turn, "content": _content_as_text(turn.get("content"), gap)})
        if calls := turn.get("tool_calls"):
            if not isinstance(calls, list | tuple):
                raise ConfigError(_UNUSABLE_TOOL_CALL)
            turns[-1]["tool_calls"] = [_parse_tool_call(call) for call in calls]
    return turns


def _content_as_text(content: Any, gap: str) -> Any:
    """Return a message's content with its typed parts joined by `gap` into one string.

    None becomes the empty string, and content without typed parts is returned unchanged. Content
    with an image or audio stays a list of parts. Any other part, such as a video, is a ConfigError.
    """
    parts = content if isinstance(content, list | tuple) else ()
    if not any(isinstance(part, Mapping) and "type" in part for part in parts):
        return "" if content is None else content
    for part in parts:
        kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
        is_text = kind in _TEXT_PARTS and isinstance(part.get("text"), str)
        if not is_text and not media_kind(part):
            raise ConfigError(
                f"a message has a part of the type {kind!r:.40} that has no text, and only text, "
                "images and audio can be tested; remove the part or the row"
            )
    if any(map(media_kind, parts)):
        return [
            part if media_kind(part) else {"type": "text", "text": part["text"]} for part in parts
        ]
    return gap.join(part["text"] for part in parts)


def _parse_tool_call(call: Any) -> Mapping[str, Any]:
    """Return a copy of a tool call whose arguments are a mapping, parsed from JSON if need be."""
    try:
        # Templates also accept the function's keys at the top level of the call.
        function = call.get("function", call)
        arguments = function.get("arguments") or {}
        if type(arguments) is str:
            arguments = json.loads(arguments)
        parsed_function = {**function, "arguments": {**arguments}}
        return {**call, "function": parsed_function} if "function" in call else parsed_function
    except (AttributeError, TypeError, ValueError, RecursionError):
        raise ConfigError(_UNUSABLE_TOOL_CALL) from None
