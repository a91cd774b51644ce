"""Users' prompts: text, JSON, JSON Lines, CSV, Parquet, and other tools' datasets and logs."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from ..core import input_limits
from ..core import validation as check
from ..core.conversation import check_messages, is_message
from ..core.credentials import mask_credentials, mask_tokens
from ..core.errors import ConfigError
from ..core.frozen import FrozenMap, thaw
from ..core.generation import Adapter, Prompt, PromptField, Request, checked_prompt, is_chat
from . import traffic
from .adapters import read_settings
from .delimited import SEPARATORS, column_name, parse_column, parse_table
from .sample import sample
from .tables import CSV_SUFFIXES, JSON_SUFFIXES, check_characters, json_rows, parquet_rows
from .text import naming, parse_json, read_text

_IDS = ("input_ids", "prompt_token_ids", "logits")
# The first group that a row has is its prompt. Ids come first, as in trtllm-bench.
_PROMPTS = (_IDS, ("prompt", "prompts", "messages"), ("text", "question", "instruction", "input"))
# "Prompts" is more often a title, so it is the header only where there is no other.
_HEADERS = ({name for group in _PROMPTS for name in group} - {"prompts"}, {"prompts"})
_LENGTHS = ("max_new_tokens", "max_tokens", "max_completion_tokens", "output_tokens")
_EXPECTED = ("expected", "expected_output", "reference")
_KEYWORDS = ("keywords", "keyword")
_TEMPLATE = ("tools", "chat_template_kwargs")
# Each with its default.
_TEMPLATE_FLAGS = {"continue_final_message": False, "add_generation_prompt": True}
_TEXT_FIELDS = ("prompt", "expected", "keywords", "template", "response_format")
_OF_THE_REQUEST = ("response_format", "lora_request")
# These may be written as JSON in a string.
_WRITTEN = (*_TEMPLATE, *_OF_THE_REQUEST)
# Leaving these out would test another prompt than the user's.
_PROMPT_PARTS = ("system", "system_prompt", "context")
# These only tell rows apart, so nothing is lost with them.
_LABELS = {"", "id", "task_id", "question_id", "custom_id", "index", "category", "source", "tags"}
# Unless `samples` says otherwise, traffic of more rows than the first is cut to the second.
LARGE, SAMPLES = 256, 64
_LOOKS_LIKE_JSON = re.compile(r'\s*(\{\s*"[^"\n]*"\s*:|\[\s*[\[{]\s*["\d{]|\[\s*"|\[\s*\d+\s*,)')


@dataclass(frozen=True)
class LogLine:
    """Where a logged request is. Reports show this in place of the request's text."""

    path: Path
    number: int

    def __str__(self) -> str:
        return f"{self.path.name}, {_unit(self.path)} {self.number}"


@dataclass(frozen=True)
class PromptRow(check.Checked):
    """A prompt, with how much to generate and what to expect where the file says.

    `template` holds the arguments of a Request that go to the chat template, and `unread` names
    the row's keys that no task reads. `logged` is set if the file is a request log or another
    tool's dataset, whose text must stay out of everything that we write. `masked` says that a
    credential was replaced in the row. `file_notices` say what was left out of the whole file.
    """

    prompt: PromptField
    max_new_tokens: check.Count | None = None
    expected: str | None = None
    keywords: Sequence[str] = ()
    template: Mapping[str, Any] = field(default_factory=FrozenMap)
    unread: Sequence[str] = field(default=(), compare=False)
    response_format: Mapping[str, Any] | None = None
    lora_request: Adapter | None = None
    logged: LogLine | None = field(default=None, compare=False)
    masked: bool = field(default=False, compare=False)
    file_notices: Sequence[str] = field(default=(), compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.template or is_chat(self.prompt):
            Request(self.prompt, **self.template)  # for its checks, while the line is known

    @property
    def origin(self) -> str:
        """The file and line of a logged request, and an empty string for any other prompt."""
        return str(self.logged) if self.logged else ""

    def without_credentials(self) -> PromptRow:
        """Return the row with its credentials masked, so that no model can repeat them."""
        mask = mask_credentials if self.logged else mask_tokens
        texts = {name: thaw(getattr(self, name)) for name in _TEXT_FIELDS}
        masked = mask(texts)
        return self if masked == texts else replace(self, **masked, masked=True)


@dataclass(frozen=True)
class _Entry:
    """A row as it was parsed. Only the rows that are sampled become a PromptRow, which is slow."""

    line: int
    fields: Mapping[str, Any]
    is_traffic: bool = False


def read_prompts(path: Path, samples: int | str | None = None) -> list[PromptRow]:
    """Return the prompts of a file in any of the formats in docs/files.md.

    `samples` is a number of rows, or "all". By default, only large logs and datasets are sampled.
    """
    if samples != "all":
        check.whole("samples", samples, 2, optional=True)
    entries, notices = _entries(path)
    is_log = any(entry.is_traffic for entry in entries)
    if len(entries) > LARGE:
        is_log = is_log or _is_parquet(path) or any(is_chat(e.fields["prompt"]) for e in entries)
        if is_log and samples is None:
            samples = SAMPLES
    if isinstance(samples, int) and samples < len(entries):
        notices.append(
            f"the prompts are a seeded sample of {samples} of the file's {len(entries)}, which "
            "covers its lengths and features; the setting samples takes another number, or all"
        )
        entries = [entries[index] for index in sample([e.fields for e in entries], samples)]
    rows = []
    for entry in entries:
        logged = LogLine(path, entry.line) if is_log else None
        with naming(f"{path}, {_unit(path)} {entry.line}"):
            row = PromptRow(**entry.fields, logged=logged, file_notices=notices)
            rows.append(row.without_credentials())
    return rows


def _is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet"


def _unit(path: Path) -> str:
    return "row" if _is_parquet(path) else "line"


def _entries(path: Path) -> tuple[list[_Entry], list[str]]:
    """Return the file's prompts, and a notice if a log has lines that ask for no text."""
    records, from_cells = (parquet_rows(path), False) if _is_parquet(path) else _records(path)
    unit, rows, has_envelopes = _unit(path), [], False
    for line, record in records:
        with naming(f"{path}, {unit} {line}"):
            if isinstance(record, dict):
                record = _parsed_cells(record, from_cells)
                has_envelopes = has_envelopes or traffic.has_envelope(record)
            rows.append((line, record))
    entries, left_out, documents = [], [], set()
    for line, row in rows:
        with naming(f"{path}, {unit} {line}"):
            try:
                entry = _entry(line, row, path.parent, has_envelopes)
            except traffic.NoGeneration as purpose:
                left_out.append(f"{unit} {line} ({purpose})")
                continue
        if entry.is_traffic and traffic.is_harness_sample(row):
            # lm-eval logs a sample again for each of its filters.
            if entry.fields["prompt"] in documents:
                continue
            documents.add(entry.fields["prompt"])
        entries.append(entry)
    if left_out and not entries:
        raise ConfigError(
            f"{path} has no request for a chat or a completion, only others such as {left_out[0]}; "
            "give a log of such requests"
        )
    if not entries:
        raise ConfigError(f"{path} has no prompts; put one on each line")
    if not left_out:
        return entries, []
    return entries, [
        f"{len(left_out):,} of the {len(rows):,} entries of {path.name} ask for no chat or "
        f"completion and were left out; the first is {left_out[0]}"
    ]


def _records(path: Path) -> tuple[Sequence[tuple[int, Any]], bool]:
    """What stands for each prompt, and whether its values are a table's cells."""
    text, suffix = read_text(path), path.suffix.lower()
    if suffix in (".yaml", ".yml"):
        raise ConfigError(f"{path} is YAML; give prompts as text, JSON, JSON Lines or CSV")
    # trtllm-bench's datasets are JSON Lines under any name, often .txt.
    if suffix in JSON_SUFFIXES or (suffix not in CSV_SUFFIXES and _LOOKS_LIKE_JSON.match(text)):
        return _rejoined(json_rows(text, path)), False
    if suffix in CSV_SUFFIXES or _is_header(text.lstrip().partition("\n")[0]):
        for names in _HEADERS:
            if (table := parse_table(text, path, names)) is not None:
                return table, True
        return parse_column(text, path), True
    lines = text.split("\n")
    input_limits.at_most(sum(map(bool, lines)), input_limits.ROWS, "rows", path)
    return [(n, line) for n, line in enumerate(lines, 1) if line.strip()], False


def _is_header(line: str) -> bool:
    for separator in SEPARATORS:
        names = [column_name(cell).strip('"') for cell in line[:10_000].split(separator)]
        if len(names) > 1 and "prompt" in names and all(map(str.isidentifier, names)):
            return True
    return False


def _rejoined(records: list[tuple[int, Any]]) -> list[tuple[int, Any]]:
    """A file that holds one list of messages or ids holds one prompt."""
    values = [value for _, value in records]
    if values and (all(map(is_message, values)) or all(type(value) is int for value in values)):
        return [(records[0][0], values)]
    return records


def _parsed_cells(record: Mapping[str, Any], from_cells: bool) -> dict[str, Any]:
    """Return the record with normalised keys, and with the JSON in its text cells parsed."""
    row = traffic.normalised(record)
    for name, value in row.items():
        if from_cells or (name in _WRITTEN and isinstance(value, str)):
            row[name] = _cell(name, value)
    return row


def _entry(line: int, row: Any, base: Path, has_envelopes: bool) -> _Entry:
    if not isinstance(row, dict):
        check_characters(row)
        return _Entry(line, {"prompt": _checked_prompt(row), "template": {}})
    if has_envelopes and traffic.is_log_message(row):
        raise traffic.NoGeneration("no request")
    if (request := traffic.request_in(row)) is None:
        return _Entry(line, _fields(row, base))
    return _Entry(line, _fields(_parsed_cells(request, False), base), is_traffic=True)


def _checked_prompt(value: Any) -> Prompt:
    prompt: Any = checked_prompt(value)
    if is_chat(prompt):
        check_messages(prompt)
    return prompt


def _fields(given: Mapping[str, Any], base: Path) -> dict[str, Any]:
    """Return the fields of the PromptRow for a row in our own keys."""
    name = next(filter(None, (_only(given, group) for group in _PROMPTS)), None)
    for key in given:
        meant = _misspelt(key)
        if meant and meant not in given and (name is None or meant not in _HEADERS[0]):
            raise ConfigError(f"unknown key {key!r}. Did you mean {meant!r}? If not, rename it")
    if name is None:
        raise ConfigError(
            f"no prompt among the keys {list(given)!r:.200}; give it under prompt, text, messages "
            "or input_ids"
        )
    if part := next((part for part in _PROMPT_PARTS if part in given and name not in _IDS), None):
        raise ConfigError(f"{part!r} is not sent to the model; put it into {name!r}, or remove it")
    if name in (*_IDS, "messages") and not isinstance(given[name], list):
        raise ConfigError(f"{name} is of the type {type(given[name]).__name__}; give a list")
    length, expected, keywords = (
        given.get(_only(given, names)) for names in (_LENGTHS, _EXPECTED, _KEYWORDS)
    )
    prompt, response_format = _checked_prompt(given[name]), given.get("response_format")
    template = _template_arguments(given) if is_chat(prompt) else {}
    check_characters([given[name], expected, keywords, template, response_format])
    read = {*_OF_THE_REQUEST, *_LENGTHS, *_EXPECTED, *_KEYWORDS, *_LABELS}
    if is_chat(prompt):
        read |= {*_TEMPLATE, *_TEMPLATE_FLAGS}
    if isinstance(keywords, str):
        keywords = [keywords]
    return {
        "prompt": prompt,
        "max_new_tokens": _whole(length),
        "expected": str(expected) if type(expected) is int else expected,
        "keywords": () if keywords is None else keywords,
        "template": template,
        "unread": tuple(key for key in given if key not in read and given[key] != given[name]),
        "response_format": response_format,
        "lora_request": _adapter(given["lora_request"], base) if "lora_request" in given else None,
    }


def _template_arguments(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return what a chat's row passes to the template, without the flags at their defaults."""
    template = {key: given[key] for key in _TEMPLATE if key in given}
    for flag, default in _TEMPLATE_FLAGS.items():
        if given.get(flag, default) is not default:
            template[flag] = given[flag]
    return template


def _adapter(request: Any, base: Path) -> Adapter:
    """The oracle needs its files, so they must be here and not only on a server."""
    path = request.get("lora_path") if isinstance(request, dict) else None
    if not isinstance(path, str) or not (place := base / Path(path).expanduser()).exists():
        raise ConfigError(
            f"lora_request is {request!r:.120}, and there is no adapter at its lora_path; give the "
            "adapter's folder on this machine, absolute or relative to the file"
        )
    return _readable(Adapter(str(place.resolve()), name=request.get("lora_name")))


@lru_cache(maxsize=256)
def _readable(adapter: Adapter) -> Adapter:
    read_settings(adapter)
    return adapter


@lru_cache(maxsize=1024)
def _misspelt(key: str) -> str | None:
    """Other keys only get a notice, which is too little for a slip in one of ours."""
    known = {*_HEADERS[0], *_LENGTHS, *_EXPECTED, *_KEYWORDS, *_WRITTEN}
    return None if key in known or key in _HEADERS[1] else check.nearest(key, known, 0.9)


def _only(given: Mapping[str, Any], names: Sequence[str]) -> str:
    """The one of these names that the row has, or the empty string."""
    found = [name for name in names if name in given]
    if any(given[name] != given[found[0]] for name in found[1:]):
        raise ConfigError(f"{' and '.join(found)} mean the same here but differ; keep one")
    return found[0] if found else ""


def _cell(name: str, cell: str) -> Any:
    """Cells are text, so lists are written in JSON. Keywords may also be separated by , ; or |."""
    optional = name in (*_KEYWORDS, *_WRITTEN) and cell.lstrip().startswith(("[", "{"))
    if optional or name in (*_IDS, "messages"):
        try:
            return parse_json(cell, name)
        except ConfigError:
            kind = "object" if name in _WRITTEN[1:] else "list"
            raise ConfigError(f"{name} is not valid JSON; write it as a JSON {kind}") from None
    if name in _TEMPLATE_FLAGS:
        return {"true": True, "false": False}.get(cell.strip().lower(), cell)
    if name in _KEYWORDS:
        return [word.strip() for word in re.split(r"[,;|]", cell) if word.strip()]
    return cell


def _whole(value: Any) -> Any:
    """pandas writes 32.0 in a column with gaps. 1.000 may mean a thousand, so it is refused."""
    if isinstance(value, str | float) and (
        match := re.fullmatch(r"\+?([0-9]{1,9})([.,]00?)?", str(value).strip())
    ):
        return int(match[1])
    return value
