"""Interpreting the keys of one row of a prompts file: its prompt, settings and expectations."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from ..core import validation as check
from ..core.content_parts import with_files, with_marks_as_placeholders
from ..core.conversation import check_messages
from ..core.errors import ConfigError
from ..core.generation import Adapter, Prompt, checked_prompt, is_chat, is_token_ids
from ..core.media import AUDIO, IMAGE, path_or_bytes
from . import traffic
from .adapters import read_settings
from .audio_rows import AUDIO_KEYS, with_decoder_prompt
from .tables import check_characters
from .text import parse_json

_TOKEN_ID_KEYS = ("input_ids", "prompt_token_ids", "logits")
# The first group that a row has gives its prompt. Token ids come first, as in trtllm-bench.
_PROMPT_KEY_GROUPS = (
    _TOKEN_ID_KEYS,
    ("prompt", "prompts", "messages"),
    ("text", "question", "instruction", "input"),
)
# The keys for a prompt, except "prompts", which above a table is more often a title.
PROMPT_KEYS = {key for group in _PROMPT_KEY_GROUPS for key in group} - {"prompts"}
_LIST_KEYS = (*_TOKEN_ID_KEYS, "messages")
_LENGTH_KEYS = ("max_new_tokens", "max_tokens", "max_completion_tokens", "output_tokens")
_EXPECTED_KEYS = ("expected", "expected_output", "reference")
_KEYWORD_KEYS = ("keywords", "keyword")
_IMAGE_KEYS = ("images", "image")
_TEMPLATE_KEYS = ("tools", "chat_template_kwargs")
_TEMPLATE_FLAG_DEFAULTS = {"continue_final_message": False, "add_generation_prompt": True}
_REQUEST_KEYS = ("response_format", "lora_request")
# The values of these keys may be written as JSON in a string.
_JSON_OBJECT_KEYS = ("chat_template_kwargs", *_REQUEST_KEYS)
_JSON_KEYS = ("tools", *_JSON_OBJECT_KEYS)
# Ignoring these keys would test another prompt than the user's, so they are refused.
_PROMPT_PARTS = ("system", "system_prompt", "context")
# These keys only identify a row, so ignoring them needs no notice.
_LABELS = {"", "id", "task_id", "question_id", "custom_id", "index", "category", "source", "tags"}
# The similarity, from 0 to 1, at which an unknown key counts as a typo of a known one.
_TYPO_LIKENESS = 0.9


@dataclass(frozen=True)
class PromptFields:
    """What one row of a prompts file gives for the fields of the same names in a PromptRow.

    Only the prompt and the adapter are validated so far. Validating the rest is slow, so that waits
    until the row is sampled.
    """

    prompt: Prompt
    max_new_tokens: Any = None
    expected: Any = None
    keywords: Any = ()
    template: Mapping[str, Any] = field(default_factory=dict)
    unread: Sequence[str] = ()
    response_format: Any = None
    lora_request: Adapter | None = None
    audio: Sequence[Path | bytes] = ()


def parse_bare_prompt(value: Any) -> PromptFields:
    """Return the fields of a row that is nothing but a prompt: text, token ids or messages."""
    check_characters(value)
    return PromptFields(_validate_prompt(value))


def parse_fields(row: Mapping[str, Any], base: Path) -> PromptFields:
    """Return the prompt and the settings in a row whose keys and cells are already normalised.

    A relative path of an adapter or a clip starts from `base`. A row without a usable prompt is
    a ConfigError.
    """
    # In a chat request, `audio` may instead choose the voice of a spoken reply.
    if clip := _file_of(_value_of_any(row, AUDIO_KEYS)):
        row = with_decoder_prompt(row)
    prompt_key = _find_prompt_key(row)
    length = _value_of_any(row, _LENGTH_KEYS)
    expected = _value_of_any(row, _EXPECTED_KEYS)
    keywords = _value_of_any(row, _KEYWORD_KEYS)
    prompt = _validate_prompt(row[prompt_key])
    if images := _value_of_any(row, _IMAGE_KEYS):
        prompt = _with_images(prompt, images if isinstance(images, list) else [images])
    response_format = row.get("response_format")
    template = _template_arguments(row) if is_chat(prompt) else {}
    check_characters([row[prompt_key], expected, keywords, template, response_format])
    used_keys = {*_REQUEST_KEYS, *_LENGTH_KEYS, *_EXPECTED_KEYS, *_KEYWORD_KEYS, *_LABELS}
    used_keys.update(_IMAGE_KEYS, AUDIO_KEYS if clip else ())
    if is_chat(prompt):
        used_keys |= {*_TEMPLATE_KEYS, *_TEMPLATE_FLAG_DEFAULTS}
    if isinstance(keywords, str):
        keywords = [keywords]
    return PromptFields(
        prompt=prompt,
        max_new_tokens=_as_whole_number(length),
        expected=str(expected) if type(expected) is int else expected,
        keywords=() if keywords is None else keywords,
        template=template,
        unread=tuple(key for key in row if key not in used_keys and row[key] != row[prompt_key]),
        response_format=response_format,
        lora_request=_parse_adapter(row["lora_request"], base) if "lora_request" in row else None,
        audio=[path_or_bytes(AUDIO, clip, base)] if clip else (),
    )


def normalise_row(record: Mapping[str, Any], *, is_csv: bool) -> dict[str, Any]:
    """Return a record with its keys in snake case, no empty values, and JSON in strings parsed.

    In CSV any list, object or flag is written as text. Elsewhere only a few keys may be, such as
    `tools`.
    """
    row = traffic.normalised(record)
    for name, value in row.items():
        if is_csv or (name in _JSON_KEYS and isinstance(value, str)):
            row[name] = _parse_cell(name, value)
    return row


def _find_prompt_key(row: Mapping[str, Any]) -> str:
    """Return the key under which the row has its prompt.

    It is a ConfigError if there is none, if any key looks like a typo of a known one, or if the row
    has a part of the prompt, such as `system`, that would not be sent.
    """
    prompt_key = None
    for group in _PROMPT_KEY_GROUPS:
        prompt_key = _present_key(row, group)
        if prompt_key:
            break
    for key in row:
        intended = _intended_key(key)
        if not intended or intended in row:
            continue
        # Beside a prompt, a key that resembles another name for the prompt is harmless.
        if prompt_key is None or intended not in PROMPT_KEYS:
            raise ConfigError(f"unknown key {key!r}. Did you mean {intended!r}? If not, rename it")
    if prompt_key is None:
        raise ConfigError(
            f"no prompt among the keys {list(row)!r:.200}; give it under prompt, text, messages "
            "or input_ids"
        )
    for part in _PROMPT_PARTS:
        if part in row and prompt_key not in _TOKEN_ID_KEYS:
            raise ConfigError(
                f"{part!r} is not sent to the model; put it into {prompt_key!r}, or remove it"
            )
    if prompt_key in _LIST_KEYS and not isinstance(row[prompt_key], list):
        type_name = type(row[prompt_key]).__name__
        raise ConfigError(f"{prompt_key} is of the type {type_name}; give a list")
    return prompt_key


def _validate_prompt(value: Any) -> Prompt:
    """Return a valid prompt in immutable form. A chat must have usable parts and tool calls."""
    prompt: Any = checked_prompt(value)
    if is_chat(prompt):
        check_messages(prompt)
    return prompt


def _with_images(prompt: Any, images: Sequence[Any]) -> Prompt:
    """Return the prompt as chat messages that have a row's `images` as content parts."""
    if is_token_ids(prompt):
        raise ConfigError("images need text or messages as the prompt, not token ids")
    messages = prompt if is_chat(prompt) else [{"role": "user", "content": prompt}]
    messages = with_marks_as_placeholders(messages)
    return checked_prompt(with_files(messages, IMAGE, list(map(_file_of, images))))


def _file_of(value: Any) -> Any:
    """Return the file in a cell. A Hugging Face dataset keeps its bytes, or else its path."""
    return value.get("bytes") or value.get("path") if isinstance(value, dict) else value


def _template_arguments(row: Mapping[str, Any]) -> dict[str, Any]:
    """Return a row's tools, `chat_template_kwargs` and non-default flags for the chat template."""
    template = {key: row[key] for key in _TEMPLATE_KEYS if key in row}
    for flag, default in _TEMPLATE_FLAG_DEFAULTS.items():
        if row.get(flag, default) is not default:
            template[flag] = row[flag]
    return template


def _parse_adapter(lora_request: Any, base: Path) -> Adapter:
    """Return the adapter that a row's `lora_request` names, with its path resolved from `base`.

    The oracle needs the adapter's files, so it is a ConfigError if they are only on a server.
    """
    lora_path = lora_request.get("lora_path") if isinstance(lora_request, dict) else None
    path = base / Path(lora_path).expanduser() if isinstance(lora_path, str) else None
    if path is None or not path.exists():
        raise ConfigError(
            f"lora_request is {lora_request!r:.120}, and there is no adapter at its lora_path; "
            "give the adapter's folder on this machine, absolute or relative to the file"
        )
    adapter = Adapter(str(path.resolve()), name=lora_request.get("lora_name"))
    _check_readable(adapter)
    return adapter


@lru_cache(maxsize=256)
def _check_readable(adapter: Adapter) -> None:
    """Raise a ConfigError unless the adapter's settings can be read. A success is cached."""
    read_settings(adapter)


@lru_cache(maxsize=1024)
def _intended_key(key: str) -> str | None:
    """Return the known key of which this one seems to be a typo, or None if it seems to be none.

    An unknown key otherwise gets only a notice, which is too little for a typo.
    """
    known_keys = {*PROMPT_KEYS, *_LENGTH_KEYS, *_EXPECTED_KEYS, *_KEYWORD_KEYS, *_JSON_KEYS}
    known_keys.update(_IMAGE_KEYS, AUDIO_KEYS)
    if key in known_keys or key == "prompts":
        return None
    return check.nearest(key, known_keys, _TYPO_LIKENESS)


def _present_key(row: Mapping[str, Any], synonyms: Sequence[str]) -> str | None:
    """Return the first of these synonymous keys that the row has, or None if it has none.

    It is a ConfigError if the row has several with different values.
    """
    keys = [key for key in synonyms if key in row]
    if not keys:
        return None
    first, *others = keys
    if any(row[key] != row[first] for key in others):
        raise ConfigError(f"{' and '.join(keys)} mean the same here but differ; keep one")
    return first


def _value_of_any(row: Mapping[str, Any], synonyms: Sequence[str]) -> Any:
    """Return the row's value under any of these synonymous keys, or None if it has none of them."""
    key = _present_key(row, synonyms)
    return None if key is None else row[key]


def _parse_cell(name: str, cell: str) -> Any:
    """Return the text of a cell as the kind of value that the column `name` takes.

    Lists and objects are written in JSON, and flags as true or false. Keywords may also be
    separated by commas, semicolons or bars. Any other cell stays text.
    """
    json_keys = (*_KEYWORD_KEYS, *_IMAGE_KEYS, *_JSON_KEYS)
    has_json = name in json_keys and cell.lstrip().startswith(("[", "{"))
    if has_json or name in _LIST_KEYS:
        try:
            return parse_json(cell, name)
        except ConfigError:
            kind = "object" if name in _JSON_OBJECT_KEYS else "list"
            raise ConfigError(f"{name} is not valid JSON; write it as a JSON {kind}") from None
    if name in _TEMPLATE_FLAG_DEFAULTS:
        return {"true": True, "false": False}.get(cell.strip().lower(), cell)
    if name in _KEYWORD_KEYS:
        return [word.strip() for word in re.split(r"[,;|]", cell) if word.strip()]
    return cell


def _as_whole_number(value: Any) -> Any:
    """Return text or a float that spells a whole number as an int, and any other value unchanged.

    pandas writes 32.0 in a column with gaps. "1.000" may mean a thousand, so it is not converted.
    """
    if not isinstance(value, str | float):
        return value
    match = re.fullmatch(r"\+?([0-9]{1,9})([.,]00?)?", str(value).strip())
    return int(match[1]) if match else value
