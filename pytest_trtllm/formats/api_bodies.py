"""Request bodies of OpenAI's Responses API and Anthropic's Messages API, as chat completions.

A server that offers these APIs turns a request into chat messages and function tools before it
applies the model's template, and so do we. Content that is not text is passed on unchanged, so that
the reader refuses it in the same way as in any other chat.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from ..core.errors import ConfigError

Body = dict[str, Any]

_RESPONSES_KEYS = {"instructions", "max_output_tokens", "previous_response_id"}
# Requests for generation may have these keys, and requests for embeddings do not.
_GENERATION_KEYS = {"stream", "store", "tools", "reasoning", "temperature", "top_p", "include"}
_MESSAGES_KEYS = {"system", "stop_sequences", "anthropic_version"}
_MESSAGES_BLOCKS = ("tool_use", "tool_result", "thinking", "redacted_thinking")


def is_responses(body: Mapping[str, Any]) -> bool:
    """Return whether a body that was logged without its route is for the Responses API."""
    if "input" not in body or {"messages", "instruction", "max_tokens"} & body.keys():
        return False
    if _RESPONSES_KEYS & body.keys() or _json_objects(body["input"]):
        return True
    return "model" in body and bool(_GENERATION_KEYS & body.keys())


def is_messages(body: Mapping[str, Any]) -> bool:
    """Return whether a body that was logged without its route is for the Messages API."""
    messages = _json_objects(body.get("messages"))
    if not messages:
        return False
    if "model" in body and _MESSAGES_KEYS & body.keys():
        return True
    blocks = (block for message in messages for block in _json_objects(message.get("content")))
    if any(block.get("type") in _MESSAGES_BLOCKS for block in blocks):
        return True
    return any("input_schema" in tool for tool in _json_objects(body.get("tools")))


def from_responses(body: Mapping[str, Any]) -> Body:
    """Return the chat completion request that a Responses API request amounts to."""
    chat = dict(body)
    items = chat.pop("input", [])
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    messages: list[Body] = []
    if "instructions" in chat:
        messages.append({"role": "system", "content": chat.pop("instructions")})
    for item in _required_json_objects("input", items):
        _add_responses_item(messages, item)
    if "max_output_tokens" in chat:
        chat["max_tokens"] = chat.pop("max_output_tokens")
    if "prompt" in chat:
        # This names a template that is stored at OpenAI.
        chat["stored_prompt"] = chat.pop("prompt")
    _move_format(chat, "text")
    _convert_tools(chat, "parameters")
    return chat | {"messages": messages}


def _add_responses_item(messages: list[Body], item: Body) -> None:
    """Add one item of a Responses API `input` to the chat messages, in place.

    The assistant's text, reasoning and function calls are merged into one message for each turn. An
    item of any type that a chat cannot express is a ConfigError.
    """
    kind = item.get("type", "message")
    if kind == "message" and item.get("role") == "assistant":
        _assistant_turn(messages, "content")["content"] = item.get("content")
    elif kind == "message":
        role = "system" if item.get("role") == "developer" else item.get("role")
        messages.append({"role": role, "content": item.get("content")})
    elif kind == "reasoning":
        parts = _json_objects(item.get("content")) or _json_objects(item.get("summary"))
        reasoning = "\n".join(str(part.get("text", "")) for part in parts)
        if reasoning:
            _assistant_turn(messages, "reasoning_content")["reasoning_content"] = reasoning
    elif kind == "function_call":
        call = _tool_call(item.get("call_id"), item.get("name"), item.get("arguments"))
        _assistant_turn(messages).setdefault("tool_calls", []).append(call)
    elif kind == "function_call_output":
        messages.append(_tool_result(item.get("call_id"), item.get("output")))
    else:
        raise ConfigError(
            f"input has an item of the type {kind!r:.40}, which no chat template takes; "
            "remove the row"
        )


def _assistant_turn(messages: list[Body], free_key: str = "") -> Body:
    """Return the assistant message to which the next item belongs, appending a new one if need be.

    The last message is reused if it is the assistant's and has no value under `free_key` yet. The
    Responses API has separate items for the reasoning, the text and the calls of one turn.
    """
    if not messages or messages[-1]["role"] != "assistant" or messages[-1].get(free_key):
        messages.append({"role": "assistant", "content": None})
    return messages[-1]


def from_messages(body: Mapping[str, Any]) -> Body:
    """Return the chat completion request that a Messages API request amounts to."""
    chat = dict(body)
    messages: list[Body] = []
    if "system" in chat:
        messages.append({"role": "system", "content": chat.pop("system")})
    for message in _required_json_objects("messages", chat.get("messages")):
        messages += _split_blocks(message)
    # In this API a last message of the assistant is a prefill, which the model continues.
    if messages and messages[-1].get("role") == "assistant" and "tool_calls" not in messages[-1]:
        chat["continue_final_message"] = True
    _move_format(chat, "output_config")
    _convert_tools(chat, "input_schema")
    return chat | {"messages": messages}


def _split_blocks(message: Body) -> list[Body]:
    """Return the chat messages that one Messages API message amounts to.

    Each tool result becomes a message of its own. The other content blocks become the text,
    reasoning and tool calls of one message after those.
    """
    blocks = _json_objects(message.get("content"))
    if not blocks:
        return [message]
    tool_results, parts, calls, thoughts = [], [], [], []
    for block in blocks:
        kind = block.get("type")
        if kind == "tool_result":
            tool_results.append(_tool_result(block.get("tool_use_id"), block.get("content")))
        elif kind == "tool_use":
            arguments = json.dumps(block.get("input", {}), ensure_ascii=False, default=str)
            calls.append(_tool_call(block.get("id"), block.get("name"), arguments))
        elif kind == "thinking":
            thoughts.append(str(block.get("thinking", "")))
        elif kind == "text":
            parts.append({"type": "text", "text": block.get("text")})
        elif kind != "redacted_thinking":  # Only Anthropic can decrypt that.
            parts.append(block)
    if tool_results and not (parts or calls):
        return tool_results
    turn: Body = {"role": message.get("role"), "content": parts or None}
    if thoughts:
        turn["reasoning_content"] = "\n".join(thoughts)
    if calls:
        turn["tool_calls"] = calls
    return [*tool_results, turn]


def _tool_call(call_id: Any, name: Any, arguments: Any) -> Body:
    """Return one entry of a chat message's `tool_calls`. `arguments` is JSON text."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _tool_result(call_id: Any, output: Any) -> Body:
    """Return the chat message that carries the output of the tool call `call_id`."""
    return {"role": "tool", "tool_call_id": call_id, "content": output or ""}


def _convert_tools(chat: Body, schema_key: str) -> None:
    """Rewrite the body's `tools` in place as the function tools of a chat completion.

    `schema_key` is where the source API keeps a tool's parameters. The vendor's built-in tools have
    no definition to show to a model, so they are moved to `built_in_tools`.
    """
    functions = []
    for tool in _required_json_objects("tools", chat.pop("tools", [])):
        if "function" in tool:
            functions.append(tool)
        elif schema_key in tool or tool.get("type") == "function":
            function = {key: tool[key] for key in ("name", "description") if tool.get(key)}
            if tool.get(schema_key) is not None:
                function["parameters"] = tool[schema_key]
            functions.append({"type": "function", "function": function})
        else:
            chat.setdefault("built_in_tools", []).append(tool)
    if functions:
        chat["tools"] = functions


def _move_format(chat: Body, key: str) -> None:
    """Move the output format from `chat[key]["format"]` to a chat's `response_format`, in place.

    Anything else under `key` is moved to `KEY_settings`.
    """
    if not isinstance(chat.get(key), dict):
        return
    settings = dict(chat.pop(key))
    output_format = settings.pop("format", None)
    if settings:
        chat[f"{key}_settings"] = settings
    if isinstance(output_format, dict) and output_format.get("type") == "json_schema":
        schema = {name: value for name, value in output_format.items() if name != "type"}
        output_format = {"type": "json_schema", "json_schema": {"name": "output", **schema}}
    if output_format:
        chat["response_format"] = output_format


def _json_objects(value: Any) -> list[Body]:
    """Return the value if it is a list of JSON objects, and otherwise an empty list."""
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        return value
    return []


def _required_json_objects(name: str, value: Any) -> list[Body]:
    """Return the value if it is a list of JSON objects, or raise a ConfigError that calls it
    `name`.
    """
    if value != _json_objects(value):
        raise ConfigError(f"{name} is not a list of JSON objects; fix or remove the row")
    return _json_objects(value)
