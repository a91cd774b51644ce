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
from ..core.conversation import is_message
from ..core.errors import ConfigError
from ..core.frozen import FrozenMap
from ..core.generation import Adapter, PromptField, Request, checked_prompt, is_chat
from . import traffic
from .adapters import read_settings
from .delimited import SEPARATORS, column_name, parse_column, parse_table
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
class PromptRow(check.Checked):
    """A prompt, with how much to generate and what to expect where the file says.

    `template` holds the chat's `tools` and `chat_template_kwargs`; `unread` names the other keys.
    It is `traffic` if it comes from a log or another tool's dataset, and one of a sample if the
    file has `among` rows.
    """

    prompt: PromptField
    max_new_tokens: check.Count | None = None
    expected: str | None = None
    keywords: Sequence[str] = ()
    template: Mapping[str, Any] = field(default_factory=FrozenMap)
    unread: Sequence[str] = field(default=(), compare=False)
    response_format: Mapping[str, Any] | None = None
    lora_request: Adapter | None = None
    traffic: bool = field(default=False, compare=False)
    among: int = field(default=0, compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.template or is_chat(self.prompt):
            Request(self.prompt, **self.template)  # for its checks, while the line is known

    @property
    def features(self) -> set[object]:
        """What may take it down another path of a server or a template."""
        turns: Any = self.prompt if is_chat(self.prompt) else ()
        found = {(str(turn["role"]), type(turn.get("content")), *sorted(turn)) for turn in turns}
        form = self.response_format and str(self.response_format.get("type"))
        switches = map(str, self.template.get("chat_template_kwargs", {}).items())
        return {type(self.prompt[0]), *found, *self.template, *switches, form, self.lora_request}


def read_prompts(path: Path, samples: int | str | None = None) -> list[PromptRow]:
    """docs/files.md has the formats. `samples` is a number of rows, or "all"."""
    if samples != "all":
        check.whole("samples", samples, 2, optional=True)
    parquet = path.suffix.lower() == ".parquet"
    records, from_cells = (parquet_rows(path), False) if parquet else _records(path)
    rows, documents = [], set()
    for line, record in records:
        with naming(f"{path}, {'row' if parquet else 'line'} {line}"):
            row = _row(record, from_cells, path.parent)
        # lm-eval logs a sample again for each of its filters.
        harness = row.traffic and "doc_id" in record
        if not harness or row.prompt not in documents:
            rows.append(row)
        documents |= {row.prompt} if harness else set()
    if not rows:
        raise ConfigError(f"{path} has no prompts; put one on each line")
    if samples is None and len(rows) > LARGE and (parquet or any(row.traffic for row in rows)):
        samples = SAMPLES
    if not isinstance(samples, int) or samples >= len(rows):
        return rows
    lengths = [len(str(row.prompt)) + len(str(row.template)) for row in rows]
    chosen = traffic.covering(lengths, [row.features for row in rows], samples)
    return [replace(rows[index], among=len(rows)) for index in chosen]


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


def _row(record: Any, from_cells: bool, base: Path) -> PromptRow:
    if not isinstance(record, dict):
        check_characters(record)
        return PromptRow(record)
    given: dict[str, Any] = {}
    for key, value in record.items():
        if value in (None, [], {}) or (isinstance(value, str) and not value.strip()):
            continue
        if column_name(key) in given:
            raise ConfigError(f"the key {column_name(key)!r} appears twice; keep one")
        cell = from_cells or (key in _WRITTEN and isinstance(value, str))
        given[column_name(key)] = _cell(column_name(key), value) if cell else value
    if other := _of_another_tool(given):
        return replace(_row(other, False, base), traffic=True)
    name = next(filter(None, (_only(given, group) for group in _PROMPTS)), None)
    for key in given:
        meant = _misspelt(key)
        if meant and meant not in given and (name is None or meant not in _HEADERS[0]):
            raise ConfigError(f"unknown key {key!r}. Did you mean {meant!r}? If not, rename it")
    if name is None:
        raise ConfigError(
            f"no prompt in {record!r:.80}; give it under prompt, text, messages or input_ids"
        )
    if part := next((part for part in _PROMPT_PARTS if part in given and name not in _IDS), None):
        raise ConfigError(f"{part!r} is not sent to the model; put it into {name!r}, or remove it")
    if name in (*_IDS, "messages") and not isinstance(given[name], list):
        raise ConfigError(f"{name} is {given[name]!r:.40}; give a list")
    length, expected, keywords = (
        given.get(_only(given, names)) for names in (_LENGTHS, _EXPECTED, _KEYWORDS)
    )
    prompt, form = checked_prompt(given[name]), given.get("response_format")
    template = {key: given[key] for key in _TEMPLATE if key in given and is_chat(prompt)}
    check_characters([given[name], expected, keywords, template, form])
    read = {*template, *_OF_THE_REQUEST, *_LENGTHS, *_EXPECTED, *_KEYWORDS, *_LABELS}
    return PromptRow(
        prompt,
        _whole(length),
        str(expected) if type(expected) is int else expected,
        [keywords] if isinstance(keywords, str) else () if keywords is None else keywords,
        template,
        tuple(key for key in given if key not in read and given[key] != given[name]),
        form,
        _adapter(given["lora_request"], base) if "lora_request" in given else None,
        "model" in given,
    )


def _of_another_tool(given: Mapping[str, Any]) -> dict[str, Any] | None:
    ours = {key for group in _PROMPTS for key in group if key in given}
    texts = [given.get("instruction"), given.get("input")]
    if ours == {"instruction", "input"} and {*map(type, texts)} == {str} and texts[0] != texts[1]:
        return {**given, "instruction": "{}\n\n{}".format(*texts), "input": None}  # Alpaca's
    return None if ours else traffic.reshaped(given)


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
            raise ConfigError(f"{name} is {cell!r:.60}; write it as a JSON {kind}") from None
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
