"""The parts of chat messages that stand for images and audio.

A request keeps its files apart from its messages, which have a *placeholder* where each belongs:
the part `{"type": "image"}` or `{"type": "audio"}`, as transformers' chat templates take it.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from .errors import ConfigError
from .media import AUDIO, IMAGE, Media, path_or_bytes

Messages = Sequence[Mapping[str, Any]]
# The kind of file in each type of part, in OpenAI's, Anthropic's, vLLM's and transformers' chats.
_KINDS = dict.fromkeys(("image", "image_url", "input_image"), IMAGE) | dict.fromkeys(
    ("audio", "audio_url", "input_audio"), AUDIO
)
_SOURCE_KEYS = (*_KINDS, "source", "url", "path")
# LLaVA's datasets, and the many in their format, mark an image's place in the text like this.
_IMAGE_MARK = re.compile(r"\n?<image>\n?")


def media_kind(part: Any) -> str | None:
    """Return "image" or "audio" for a content part of that kind, and None for anything else."""
    part_type = part.get("type") if isinstance(part, Mapping) else None
    return _KINDS.get(part_type) if isinstance(part_type, str) else None


def parts_of(message: Mapping[str, Any]) -> list[Any]:
    """Return a message's content as a list of parts. Plain text is one part."""
    content = message.get("content")
    if isinstance(content, list | tuple):
        return list(content)
    return [{"type": "text", "text": content}] if content else []


def split_media(messages: Messages) -> tuple[Messages, list[Media]]:
    """Return the messages with a placeholder for each file in them, and those files in order.

    A placeholder stays as it is, and gives no file.
    """
    files = [
        Media.of(kind, _source_of(part))
        for message in messages
        for part in parts_of(message)
        if (kind := media_kind(part)) and part != {"type": kind}
    ]
    return _with_media_parts(messages, lambda kind, _: {"type": kind}), files


def with_located_files(messages: Messages, base: Path | None = None) -> Messages:
    """Return the messages with each file as a Path or as bytes, which nothing takes for text.

    A relative path starts from `base`. No file is read.
    """

    def located(kind: str, part: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return the part with its file under the name of its kind."""
        return {"type": kind, kind: path_or_bytes(kind, _source_of(part), base)}

    return _with_media_parts(messages, located)


def with_files(messages: Messages, kind: str, sources: Sequence[Any]) -> Messages:
    """Return the messages with these files in place of their placeholders of that kind."""
    remaining = iter(sources)

    def filled(part_kind: str, part: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return the part with the next file, if it is of the right kind."""
        if part_kind != kind:
            return part
        if part != {"type": kind}:
            raise ConfigError(f"both the messages and the row have {kind} files; keep them in one")
        return {"type": kind, kind: next(remaining)}

    return _with_media_parts(with_placeholders(messages, kind, len(sources)), filled)


def with_marks_as_placeholders(messages: Messages) -> Messages:
    """Return the messages with a placeholder for each `<image>` in content that is plain text."""
    turns = []
    for message in messages:
        content = message.get("content")
        if isinstance(content, str) and _IMAGE_MARK.search(content):
            parts = []
            for index, text in enumerate(_IMAGE_MARK.split(content)):
                if index:
                    parts.append({"type": IMAGE})
                if text:
                    parts.append({"type": "text", "text": text})
            message = {**message, "content": parts}
        turns.append(message)
    return turns


def _with_media_parts(
    messages: Messages, change: Callable[[str, Mapping[str, Any]], Mapping[str, Any]]
) -> Messages:
    """Return the messages with each image or audio part replaced by `change(kind, part)`."""
    turns = []
    for message in messages:
        parts = parts_of(message)
        if any(map(media_kind, parts)):
            content = [change(kind, part) if (kind := media_kind(part)) else part for part in parts]
            message = {**message, "content": content}
        turns.append(message)
    return turns


def _source_of(part: Mapping[str, Any]) -> Any:
    """Return the path, URL or bytes by which a content part gives its file."""
    source = next((part[key] for key in _SOURCE_KEYS if part.get(key)), None)
    if isinstance(source, Mapping):
        data = source.get("data")
        source = f"data:;base64,{data}" if isinstance(data, str) else source.get("url")
    if not source:
        raise ConfigError(
            f"a message has a part of the type {part['type']!r} without a file; give a path or "
            "a data URL as its url"
        )
    return source


def with_placeholders(messages: Messages, kind: str, count: int) -> Messages:
    """Return the messages with a placeholder for each of `count` files of this kind.

    If they have none, the files go before the text of the user's last message. Any other number of
    placeholders is a ConfigError.
    """
    placed = sum(media_kind(part) == kind for message in messages for part in parts_of(message))
    if placed == count:
        return messages
    user_turns = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if placed or not user_turns:
        raise ConfigError(
            f"the messages have {placed} parts of the type {kind!r} for {count} files; put "
            f'{{"type": "{kind}"}} where each file belongs, or give each part its file'
        )
    turns = list(messages)
    last = turns[user_turns[-1]]
    placeholders = [{"type": kind} for _ in range(count)]
    turns[user_turns[-1]] = {**last, "content": [*placeholders, *parts_of(last)]}
    return turns
