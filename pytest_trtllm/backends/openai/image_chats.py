"""Sending a request with images to the chat route, which is the only one that takes them.

The request and its reply are translated from and to the form of /v1/completions, so that a dialect
sets and reads them as it does any other.
"""

from __future__ import annotations

import io
import re
from collections.abc import Mapping
from typing import Any

from ...core.content_parts import media_kind, parts_of
from ...core.frozen import thaw
from ...core.generation import Request
from ...core.media import IMAGE, Media
from .client import Client, Refused

# How vLLM refuses more images than --limit-mm-per-prompt or --language-model-only allow.
_IMAGE_LIMIT = re.compile(r"At most (\d+) image\(s\)")


def post_as_chat(client: Client, request: Request, fields: Mapping[str, Any]) -> list[Any]:
    """POST a completion's `fields` with the request's messages; return a completion's events."""
    body = {name: value for name, value in fields.items() if name != "prompt"}
    body |= {"messages": _messages(request), **request.template_flags}
    if "logprobs" in fields:
        body |= {"logprobs": True, "top_logprobs": fields["logprobs"]}
    if request.chat_template_kwargs:
        body["chat_template_kwargs"] = thaw(request.chat_template_kwargs)
    if request.tools:
        # The tools are still in the prompt, but no parser takes the calls out of the text.
        body |= {"tools": thaw(request.tools), "tool_choice": "none"}
    return [
        {**event, "choices": [_as_completion(choice, event) for choice in event["choices"]]}
        for event in client.post("/v1/chat/completions", body)
    ]


def image_limit(client: Client, model: str) -> int | None:
    """Send vLLM two small images, and return its limit on them if it refuses with one, or None.

    Any other refusal is left for the checks to report.
    """
    from PIL import Image

    Image.new("RGB", (256, 64), "grey").save(file := io.BytesIO(), "PNG")
    request = Request("What?", images=[Media(IMAGE, file.getvalue())] * 2)
    try:
        post_as_chat(client, request, {"model": model, "max_tokens": 1})
    except Refused as refusal:
        if limit := _IMAGE_LIMIT.search(str(refusal)):
            return int(limit[1])
    return None


def _messages(request: Request) -> list[Any]:
    """Return the request's messages, with each image as a data URL in its placeholder's place."""
    parts = ({"type": "image_url", "image_url": {"url": file.data_url}} for file in request.images)
    messages = thaw(request.prompt)
    for message in messages:
        if any(map(media_kind, parts_of(message))):
            content = message["content"]
            message["content"] = [next(parts) if media_kind(part) else part for part in content]
    return list(messages)


def _as_completion(choice: Mapping[str, Any], event: Mapping[str, Any]) -> dict[str, Any]:
    """Return a choice of a chat's event with its text and logprobs where a completion has them."""
    message = choice.get("message") or choice.get("delta") or {}
    thought = message.get("reasoning_content") or message.get("reasoning") or ""
    steps = (choice.get("logprobs") or {}).get("content") or ()
    return {
        **choice,
        "text": thought + (message.get("content") or ""),
        "logprobs": {
            "tokens": [step["token"] for step in steps],
            "token_logprobs": [step["logprob"] for step in steps],
            "top_logprobs": [
                {entry["token"]: entry["logprob"] for entry in (*_rivals(step), step)}
                for step in steps
            ],
        },
        "prompt_token_ids": event.get("prompt_token_ids"),
        "prompt_logprobs": event.get("prompt_logprobs"),
    }


def _rivals(step: Mapping[str, Any]) -> list[Any]:
    """Return the entries of a step's top tokens, which a server may leave out or set to null."""
    return list(step.get("top_logprobs") or ())
