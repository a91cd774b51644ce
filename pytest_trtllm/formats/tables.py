"""Rows with named columns, from JSON Lines, a JSON array, CSV or Parquet."""

from __future__ import annotations

import json
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..core import input_limits
from ..core.contents import parsing, read_bytes
from ..core.errors import ConfigError
from .delimited import column_name, parse_table
from .text import json_records, naming, parse_json, read_text

CSV_SUFFIXES = (".csv", ".tsv")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_WRAPPERS = ("data", "examples", "items", "prompts", "records", "rows")


def read_table(
    path: Path, columns: Collection[str], lists: Collection[str] = ()
) -> list[tuple[int, dict[str, Any]]]:
    """Each row with the line where it starts.

    CSV cells are text, or JSON lists in the columns `lists`. The header has at least one of
    `columns`, and names come in lower case with underscores. JSON may spell those as a header may.
    """
    text, suffix = read_text(path), path.suffix.lower()
    if suffix not in CSV_SUFFIXES and (suffix in JSON_SUFFIXES or text.lstrip()[:1] in ("[", "{")):
        rows = [(line, _named(path, line, row, columns)) for line, row in json_rows(text, path)]
    elif (table := parse_table(text, path, columns)) is None and text.strip():
        raise ConfigError(f"{path} has no header; name its columns ({', '.join(sorted(columns))})")
    else:
        rows = [
            (line, {name: _listed(cell) if name in lists else cell for name, cell in row.items()})
            for line, row in table or ()
        ]
    if not rows:
        raise ConfigError(f"{path} has no rows; add some, or give another file")
    return rows


def parquet_rows(path: Path) -> list[tuple[int, Any]]:
    """Numbered from 1."""
    import pyarrow.parquet

    data = read_bytes(path, input_limits.TEXT_BYTES)
    with parsing(path, "Parquet"):
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data))
        input_limits.at_most(file.metadata.num_rows, input_limits.ROWS, "rows")
        rows, size = list[Any](), 0
        # A few at a time, as a small file can unpack to any size.
        for batch in file.iter_batches(64, use_threads=False):
            size += batch.nbytes
            input_limits.at_most(size, input_limits.TEXT_BYTES, "bytes when unpacked")
            rows += map(_without_gaps, batch.to_pylist())
    return list(enumerate(rows, 1))


def _without_gaps(value: Any) -> Any:
    """A column's mappings all have the same keys, so each has nulls for those of the others."""
    if isinstance(value, dict):
        return {key: _without_gaps(item) for key, item in value.items() if item is not None}
    return list(map(_without_gaps, value)) if isinstance(value, list) else value


def _listed(cell: str) -> Any:
    with suppress(ConfigError):
        if cell.lstrip().startswith("["):
            return parse_json(cell, "a cell")
    return cell


def _named(path: Path, line: int, row: Any, columns: Collection[str]) -> dict[str, Any]:
    with naming(f"{path}, line {line}"):
        if not isinstance(row, dict):
            raise ConfigError(f"{row!r:.40} is no row; give a JSON object")
        check_characters(row)
    spelt = {key: column_name(key) for key in row}
    names = {key: name for key, name in spelt.items() if name in columns and name not in row}
    if len(set(names.values())) < len(names):
        raise ConfigError(f"{path}, line {line}: {' and '.join(names)} repeat a key; keep one")
    return {str(names.get(key, key)): value for key, value in row.items()}


def check_characters(value: Any) -> None:
    """JSON can spell half of a surrogate pair, which no tokenizer takes."""
    try:
        json.dumps(value, ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError as error:
        half = error.object[error.start]
        raise ConfigError(f"it has {half!a}, half of a character; remove it") from None


def json_rows(text: str, path: Path) -> list[tuple[int, Any]]:
    """The file's records, also where one object holds them all, as in `{"data": [...]}`."""
    records = json_records(text, path)
    if len(records) == 1 and isinstance(whole := records[0][1], dict):
        held = [whole[key] for key in _WRAPPERS if isinstance(whole.get(key), list)]
        if len(held) == 1 and text.lstrip().startswith("{"):
            input_limits.at_most(len(held[0]), input_limits.ROWS, "rows", path)
            return [(records[0][0], row) for row in held[0]]
    return records
