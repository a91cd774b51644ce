"""Rows with named columns, from JSON Lines, a JSON array or CSV."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import Any

from ..core.errors import ConfigError
from .delimited import parse_table
from .text import json_records, read_text

CSV_SUFFIXES = (".csv", ".tsv")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_WRAPPERS = ("data", "examples", "items", "prompts", "records", "rows")


def read_table(path: Path, columns: Collection[str] = ()) -> list[tuple[int, dict[str, Any]]]:
    """Each row with the line where it starts.

    CSV cells are text, and CSV column names come in lower case with underscores. `columns` are
    names of which the header has at least one: they make finding it under a title certain.
    """
    text, suffix = read_text(path), path.suffix.lower()
    if suffix not in CSV_SUFFIXES and (suffix in JSON_SUFFIXES or text.lstrip()[:1] in ("[", "{")):
        rows = json_rows(text, path)
    elif (table := parse_table(text, path, columns)) is None and text.strip():
        raise ConfigError(f"{path} has no header; name its columns ({', '.join(sorted(columns))})")
    else:
        rows = table or []
    if not rows:
        raise ConfigError(f"{path} has no rows; add some, or give another file")
    for line, row in rows:
        if not isinstance(row, dict):
            raise ConfigError(f"{path}, line {line}: {row!r:.40} is no row; give a JSON object")
    return rows


def json_rows(text: str, path: Path) -> list[tuple[int, Any]]:
    """The file's records, also where one object holds them all, as in `{"data": [...]}`."""
    records = json_records(text, path)
    if len(records) == 1 and isinstance(whole := records[0][1], dict):
        held = [whole[key] for key in _WRAPPERS if isinstance(whole.get(key), list)]
        if len(held) == 1 and text.lstrip().startswith("{"):
            return [(records[0][0], row) for row in held[0]]
    return records
