"""Finding the clip in a row of a prompts file, of a speech dataset, or of a server's log."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..core.audio import transcription_prompt
from . import traffic

AUDIO_KEYS = ("audio", "audio_filepath")
# Beside a clip, datasets have its transcript under one of these keys.
_TRANSCRIPT_KEYS = ("text", "sentence", "transcription")
_PROMPT_KEYS = {"prompt", "messages"}


def with_decoder_prompt(row: Mapping[str, Any]) -> dict[str, Any]:
    """Return a row that has a clip with a `prompt` for its language, and any transcript `expected`.

    A row that has a prompt already keeps that, and its `language` is then an unused key.
    """
    fields = dict(row)
    transcript_key = next((key for key in _TRANSCRIPT_KEYS if key in fields), None)
    if transcript_key and "expected" not in fields:
        fields["expected"] = fields.pop(transcript_key)
    if not fields.keys() & _PROMPT_KEYS:
        fields["prompt"] = transcription_prompt(fields.pop("language", "en"))
    return fields


def logged_transcription(row: Any) -> traffic.JsonRow | None:
    """Return a logged request to a transcription route as a row with a clip, or None for another.

    The log must give the request's `file` as a path or a data URL.
    """
    route, body = traffic.route_and_body(row) if isinstance(row, dict) else (None, {})
    if not (route or "").endswith("/transcriptions") or not isinstance(body.get("file"), str):
        return None
    # Its `prompt` is a hint on spelling, which each server puts before the model in its own way.
    names = {"file": "audio", "prompt": "prompt_as_a_hint", "response_format": "reply_format"}
    return {names.get(key, key): value for key, value in body.items()}
