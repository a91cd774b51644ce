"""Chat messages as clients send them, and as servers hand them to a chat template."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from .errors import ConfigError
from .frozen import freeze

Messages = Sequence[Mapping[str, Any]]
_TEXT_PARTS = ("text", "input_text", "output_text")


def is_message(turn: Any) -> bool:
    keys = turn if isinstance(turn, Mapping) else ()
    return "role" in keys and ("content" in keys or "tool_calls" in keys)


def for_template(messages: Messages, gap: str = "\n") -> Messages:
    """Each content as one text, with `gap` between its parts, and arguments as a mapping."""
    return freeze(_converted(messages, gap))


def check_messages(messages: Messages) -> None:
    """Raise a ConfigError unless the messages are all text, with usable tool calls."""
    _converted(messages, "")


def _converted(messages: Messages, gap: str) -> Messages:
    turns = []
    for number, turn in enumerate(messages, 1):
        # An assistant's content is null beside its tool calls, and a tool may return nothing.
        if turn.get("content") is None and turn["role"] not in ("assistant", "tool"):
            raise ConfigError(
                f"message {number}, of the role {turn['role']!r:.40}, has null content; "
                "give its text, or remove the row"
            )
        turns.append({**turn, "content": _text(turn.get("content"), gap)})
        if calls := turn.get("tool_calls"):
            listed = calls if isinstance(calls, list | tuple) else [None]
            turns[-1]["tool_calls"] = list(map(_call, listed))
    return turns


def _text(content: Any, gap: str) -> Any:
    parts = content if isinstance(content, list | tuple) else ()
    if not any(isinstance(part, Mapping) and "type" in part for part in parts):
        return "" if content is None else content
    for part in parts:
        kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
        if kind not in _TEXT_PARTS or not isinstance(part.get("text"), str):
            raise ConfigError(
                f"a message has a part of the type {kind!r:.40} that holds no text, and only text "
                "can be tested; remove the part or the row"
            )
    return gap.join(part["text"] for part in parts)


def _call(call: Any) -> Mapping[str, Any]:
    try:
        # Templates take the function's keys at the top as well.
        function = call.get("function", call)
        given = function.get("arguments") or {}
        parsed = {**function, "arguments": {**(json.loads(given) if type(given) is str else given)}}
        return {**call, "function": parsed} if "function" in call else parsed
    except (AttributeError, TypeError, ValueError, RecursionError):
        raise ConfigError(
            "a tool call is not usable; give tool_calls as a list of functions, each with a JSON "
            "object as its arguments"
        ) from None
