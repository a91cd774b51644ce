"""The chat route's requests and replies, as far as they are the same on every server."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...core.chat import ChatReply, ChatRequest, Script
from ...core.frozen import FrozenMap, thaw


def body(asked: ChatRequest) -> dict[str, Any]:
    request = asked.request
    given = {
        "messages": asked.messages,
        "max_tokens": request.sampling.max_new_tokens,
        "tools": request.tools,
        "tool_choice": request.tools and "auto",
        "chat_template_kwargs": request.chat_template_kwargs,
        "response_format": asked.response_format,
        "stream": request.stream,
        "stream_options": request.stream and {"include_usage": True},
    }
    return {"temperature": 0, **{name: thaw(value) for name, value in given.items() if value}}


def reply(events: Sequence[Any], script: Script) -> ChatReply:
    """A stream's pieces are put together as OpenAI's own client does."""
    choices = [choice for event in events for choice in event["choices"]]
    pieces = [choice.get("message") or choice.get("delta") or {} for choice in choices]
    calls: dict[int, list[str]] = {}
    for piece in pieces:
        for place, call in enumerate(piece.get("tool_calls") or ()):
            found = calls.setdefault(call.get("index") or place, ["", ""])
            for at, key in enumerate(("name", "arguments")):
                found[at] += (call.get("function") or {}).get(key) or ""
    tokens = [t for choice in choices for t in (choice.get("logprobs") or {}).get("content") or ()]
    reasons = [choice["finish_reason"] for choice in choices if choice.get("finish_reason")]
    told = (one.get("prompt_token_ids") for one in (*events[:1], *choices[:1]))
    return ChatReply(
        script=script,
        read=next(filter(None, told), None),
        content="".join(piece.get("content") or "" for piece in pieces),
        reasoning="".join(p.get("reasoning_content") or p.get("reasoning") or "" for p in pieces),
        calls=list(calls.values()),
        finish_reason=" and ".join(reasons) or None,
        raw="".join(token["token"] for token in tokens) if tokens else None,
        token_ids=[token for choice in choices for token in choice.get("token_ids") or ()],
        usage=FrozenMap(next((e["usage"] for e in reversed(events) if e.get("usage")), {})),
    )
