"""Reading users' prompts from text, JSON, JSON Lines, CSV, Parquet, and other tools' logs."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..core import input_limits
from ..core import validation as check
from ..core.audio import check_clip
from ..core.content_parts import with_located_files
from ..core.conversation import is_message
from ..core.credentials import mask_credentials, mask_tokens
from ..core.errors import ConfigError
from ..core.frozen import FrozenMap, freeze, thaw
from ..core.generation import Adapter, PromptField, Request, is_chat
from ..core.images import check_image
from ..core.media import AudioFiles
from . import traffic
from .audio_rows import AUDIO_KEYS, logged_transcription
from .delimited import SEPARATORS, column_name, parse_column, parse_table
from .prompt_fields import PROMPT_KEYS, PromptFields, normalise_row, parse_bare_prompt, parse_fields
from .sample import sample
from .tables import CSV_SUFFIXES, JSON_SUFFIXES, json_rows, parquet_rows
from .text import prefix_errors, read_text

# Unless `samples` says otherwise, a log of more than LARGE rows is cut to a sample of SAMPLES.
LARGE = 256
SAMPLES = 64
# The fields of a PromptRow that may contain a credential.
_TEXT_FIELDS = ("prompt", "expected", "keywords", "template", "response_format")
_LONGEST_HEADER = 10_000  # characters
_LOOKS_LIKE_JSON = re.compile(r'\s*(\{\s*"[^"\n]*"\s*:|\[\s*[\[{]\s*["\d{]|\[\s*"|\[\s*\d+\s*,)')


@dataclass(frozen=True)
class LogLine:
    """The file and the line or row number of a logged request. Reports show this instead of its
    text.
    """

    path: Path
    number: int

    def __str__(self) -> str:
        return f"{self.path.name}, {_position_word(self.path)} {self.number}"


@dataclass(frozen=True)
class PromptRow(check.Checked):
    """One validated prompt from a user's file, with the settings and expectations that its row
    gives.

    - `prompt` has any images as content parts of its messages. `audio` is a clip for Whisper.
    - `max_new_tokens` is how many tokens to generate, or None to let the task decide.
    - `expected` is the expected output, and `keywords` are words that the output should contain.
    - `template` has the arguments of a Request that go to the chat template, such as `tools`.
    - `unread` names the row's keys that no task uses.
    - `response_format` is that of OpenAI's API, and `lora_request` the adapter to apply.
    - `logged` is the row's location if the file is a request log or another tool's dataset, whose
      text must stay out of everything that we write. Otherwise it is None.
    - `masked` says that a credential in the row was replaced.
    - `file_notices` say what was left out of the whole file.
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
    audio: AudioFiles = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        for clip in self.audio:
            check_clip(clip)
        prompt: Any = self.prompt
        if is_chat(prompt):
            object.__setattr__(self, "prompt", freeze(with_located_files(prompt)))
        if self.template or is_chat(prompt):
            # Run a request's checks now, while an error can still name the line.
            for image in Request(self.prompt, **self.template).images:
                check_image(image)

    @property
    def origin(self) -> str:
        """The file and line of a logged request as text, or an empty string for any other
        prompt.
        """
        return str(self.logged) if self.logged else ""

    def without_credentials(self) -> PromptRow:
        """Return the row with the credentials in its text masked, so that no model can repeat them.

        In a prompt that the user wrote, only API tokens of well-known formats are masked.
        """
        mask = mask_credentials if self.logged else mask_tokens
        texts = {name: thaw(getattr(self, name)) for name in _TEXT_FIELDS}
        masked = mask(texts)
        return self if masked == texts else replace(self, **masked, masked=True)


@dataclass(frozen=True)
class _Entry:
    """A parsed row with its line number. `is_traffic` says that another tool wrote the row.

    Only the entries that are sampled become a PromptRow, as validating one is slow.
    """

    line: int
    fields: PromptFields
    is_traffic: bool = False


def read_prompts(path: Path, samples: int | str | None = None) -> list[PromptRow]:
    """Return the validated prompts of a file in any of the formats in docs/files.md, with
    credentials masked.

    `samples` is how many rows to keep in a reproducible sample, or "all". With None, only large
    logs and datasets are sampled.
    """
    if samples != "all":
        check.whole("samples", samples, 2, optional=True)
    entries, notices = _read_entries(path)
    is_log = any(entry.is_traffic for entry in entries)
    if len(entries) > LARGE:
        # Nobody writes so many chats or clips, or a Parquet file, by hand.
        if _is_parquet(path) or any(
            is_chat(entry.fields.prompt) or entry.fields.audio for entry in entries
        ):
            is_log = True
        if is_log and samples is None:
            samples = SAMPLES
    if isinstance(samples, int) and samples < len(entries):
        notices.append(
            f"the prompts are a seeded sample of {samples} of the file's {len(entries)}, which "
            "covers its lengths and features; the setting samples takes another number, or all"
        )
        indices = sample([entry.fields for entry in entries], samples)
        entries = [entries[index] for index in indices]
    rows = []
    for entry in entries:
        logged = LogLine(path, entry.line) if is_log else None
        with prefix_errors(f"{path}, {_position_word(path)} {entry.line}"):
            fields = vars(entry.fields).copy()
            if is_chat(fields["prompt"]):
                fields["prompt"] = with_located_files(fields["prompt"], path.parent)
            row = PromptRow(**fields, logged=logged, file_notices=notices)
            rows.append(row.without_credentials())
    return rows


def _is_parquet(path: Path) -> bool:
    """Return whether the file's name ends in `.parquet`."""
    return path.suffix.lower() == ".parquet"


def _position_word(path: Path) -> str:
    """Return what messages call a position in this file: "row" for Parquet, and otherwise
    "line".
    """
    return "row" if _is_parquet(path) else "line"


def _read_entries(path: Path) -> tuple[list[_Entry], list[str]]:
    """Return the parsed prompts of a file, and a notice if rows that ask for no text were skipped.

    A file without any prompt is a ConfigError.
    """
    records, is_csv = read_records(path)
    unit = _position_word(path)
    rows = []
    has_envelopes = False
    for line, record in records:
        with prefix_errors(f"{path}, {unit} {line}"):
            if isinstance(record, dict):
                record = normalise_row(record, is_csv=is_csv)
                has_envelopes = has_envelopes or traffic.has_envelope(record)
            rows.append((line, record))
    entries, skipped = [], []
    harness_prompts = set()
    for line, row in rows:
        with prefix_errors(f"{path}, {unit} {line}"):
            try:
                entry = _parse_entry(line, row, path.parent, has_envelopes)
            except traffic.NoGeneration as purpose:
                skipped.append(f"{unit} {line} ({purpose})")
                continue
        if entry.is_traffic and traffic.is_harness_sample(row):
            # lm-eval logs a sample again for each of its filters.
            if entry.fields.prompt in harness_prompts:
                continue
            harness_prompts.add(entry.fields.prompt)
        entries.append(entry)
    # No model serves both kinds of request, so only a log without the others is of a speech model.
    if not entries and (entries := _transcription_entries(path, rows)):
        kept_lines = {entry.line for entry in entries}
        skipped = [f"{unit} {line}" for line, _ in rows if line not in kept_lines]
    if skipped and not entries:
        raise ConfigError(
            f"{path} has no request for a chat or a completion, only others such as {skipped[0]}; "
            "give a log of such requests"
        )
    if not entries:
        raise ConfigError(f"{path} has no prompts; put one on each line")
    if not skipped:
        return entries, []
    return entries, [
        f"{len(skipped):,} of the {len(rows):,} entries of {path.name} ask for no chat or "
        f"completion and were left out; the first is {skipped[0]}"
    ]


def _transcription_entries(path: Path, rows: Sequence[tuple[int, Any]]) -> list[_Entry]:
    """Return the requests for a transcription among a log's rows, which come with their lines."""
    entries = []
    for line, row in rows:
        with prefix_errors(f"{path}, {_position_word(path)} {line}"):
            if request := logged_transcription(row):
                entries.append(_Entry(line, parse_fields(request, path.parent), is_traffic=True))
    return entries


def read_records(path: Path) -> tuple[Sequence[tuple[int, Any]], bool]:
    """Return the line number and raw value of each row of a prompts file, and whether it is CSV.

    The suffix decides the format, or else the text's beginning. Plain text has a prompt on each
    non-blank line.
    """
    if _is_parquet(path):
        return parquet_rows(path), False
    text = read_text(path)
    suffix = path.suffix.lower()
    if suffix in (".yaml", ".yml"):
        raise ConfigError(f"{path} is YAML; give prompts as text, JSON, JSON Lines or CSV")
    # trtllm-bench's datasets are JSON Lines under any name, often .txt.
    if suffix in JSON_SUFFIXES or (suffix not in CSV_SUFFIXES and _LOOKS_LIKE_JSON.match(text)):
        return _rejoin_single_prompt(json_rows(text, path)), False
    first_line = text.lstrip().partition("\n")[0]
    if suffix in CSV_SUFFIXES or _is_table_header(first_line):
        # "Prompts" is more often a title, so it is the header only where there is no other.
        for column_names in ({*PROMPT_KEYS, *AUDIO_KEYS}, {"prompts"}):
            table = parse_table(text, path, column_names)
            if table is not None:
                return table, True
        return parse_column(text, path), True
    lines = text.split("\n")
    input_limits.at_most(len(lines) - lines.count(""), input_limits.ROWS, "rows", path)
    return [(number, line) for number, line in enumerate(lines, 1) if line.strip()], False


def _is_table_header(line: str) -> bool:
    """Return whether a line is a CSV header: several column names, of which one is `prompt`."""
    for separator in SEPARATORS:
        names = [column_name(cell).strip('"') for cell in line[:_LONGEST_HEADER].split(separator)]
        if len(names) > 1 and "prompt" in names and all(map(str.isidentifier, names)):
            return True
    return False


def _rejoin_single_prompt(records: list[tuple[int, Any]]) -> list[tuple[int, Any]]:
    """Return the records as one prompt if all are chat messages or all are token ids, and else
    unchanged.

    Such a file is one JSON array that contains a single prompt, and not a list of prompts.
    """
    values = [value for _, value in records]
    if values and (all(map(is_message, values)) or all(type(value) is int for value in values)):
        return [(records[0][0], values)]
    return records


def _parse_entry(line: int, row: Any, base: Path, has_envelopes: bool) -> _Entry:
    """Return the prompt in one row, which a user may have written or another tool logged.

    `has_envelopes` says that the file is a log with requests nested under a key such as `body`. A
    row that asks for no generated text raises NoGeneration.
    """
    if not isinstance(row, dict):
        return _Entry(line, parse_bare_prompt(row))
    if has_envelopes and traffic.is_log_message(row):
        raise traffic.NoGeneration("no request")
    request = traffic.request_in(row)
    if request is None:
        return _Entry(line, parse_fields(row, base))
    return _Entry(line, parse_fields(normalise_row(request, is_csv=False), base), is_traffic=True)
