"""Reading rows with named columns from JSON Lines, a JSON array, CSV or Parquet."""

from __future__ import annotations

import json
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..core import input_limits
from ..core.contents import parser_errors, read_bytes
from ..core.errors import ConfigError
from .delimited import column_name, parse_table
from .text import json_records, parse_json, prefix_errors, read_text

CSV_SUFFIXES = (".csv", ".tsv")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
# The keys under which one JSON object may contain all the rows.
_WRAPPERS = ("data", "examples", "items", "prompts", "records", "rows")
_PARQUET_BATCH_ROWS = 64


def read_table(
    path: Path, columns: Collection[str], lists: Collection[str] = ()
) -> list[tuple[int, dict[str, Any]]]:
    """Return each row of a JSON, JSON Lines or CSV file as its line number and its values by name.

    A CSV header must have at least one of `columns`, and its names are put in snake case. So are
    JSON keys that spell one of `columns`. CSV cells stay text, except that JSON lists are parsed in
    the columns that `lists` names. A file without rows is a ConfigError.
    """
    text = read_text(path)
    suffix = path.suffix.lower()
    looks_like_json = suffix not in CSV_SUFFIXES and text.lstrip().startswith(("[", "{"))
    if suffix in JSON_SUFFIXES or looks_like_json:
        rows = [
            (line, _normalise_json_row(path, line, row, columns))
            for line, row in json_rows(text, path)
        ]
    else:
        table = parse_table(text, path, columns)
        if table is None and text.strip():
            names = ", ".join(sorted(columns))
            raise ConfigError(f"{path} has no header; name its columns ({names})")
        rows = [(line, _parse_list_cells(row, lists)) for line, row in table or ()]
    if not rows:
        raise ConfigError(f"{path} has no rows; add some, or give another file")
    return rows


def parquet_rows(path: Path) -> list[tuple[int, Any]]:
    """Return each row of a Parquet file as its number, from 1, and a dict of its non-null
    values.
    """
    import pyarrow.parquet

    data = read_bytes(path, input_limits.TEXT_BYTES)
    with parser_errors(path, "Parquet"):
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data))
        input_limits.at_most(file.metadata.num_rows, input_limits.ROWS, "rows")
        rows: list[Any] = []
        unpacked_bytes = 0
        # Read a few rows at a time, as a small file can unpack to any size.
        for batch in file.iter_batches(_PARQUET_BATCH_ROWS, use_threads=False):
            unpacked_bytes += batch.nbytes
            input_limits.at_most(unpacked_bytes, input_limits.TEXT_BYTES, "bytes when unpacked")
            rows += map(_without_nulls, batch.to_pylist())
    return list(enumerate(rows, 1))


def _without_nulls(value: Any) -> Any:
    """Return a copy of a Parquet value without the null entries of its mappings, at any depth.

    All mappings in a column have the same keys, so each has nulls for the keys that only others
    use.
    """
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _parse_list_cells(row: dict[str, str], columns: Collection[str]) -> dict[str, Any]:
    """Return a copy of a CSV row in which JSON lists in these columns are parsed.

    A cell that is not a valid JSON list stays text.
    """
    parsed: dict[str, Any] = dict(row)
    for name, cell in row.items():
        if name in columns and cell.lstrip().startswith("["):
            with suppress(ConfigError):
                parsed[name] = parse_json(cell, "a cell")
    return parsed


def _normalise_json_row(
    path: Path, line: int, row: Any, columns: Collection[str]
) -> dict[str, Any]:
    """Return a JSON row with each key that spells one of `columns` in another way renamed to that
    column.

    It is a ConfigError if the row is not an object, or if two keys would get the same name.
    """
    with prefix_errors(f"{path}, line {line}"):
        if not isinstance(row, dict):
            raise ConfigError(f"{row!r:.40} is no row; give a JSON object")
        check_characters(row)
    snake_case = {key: column_name(key) for key in row}
    renames = {key: name for key, name in snake_case.items() if name in columns and name not in row}
    if len(set(renames.values())) < len(renames):
        raise ConfigError(f"{path}, line {line}: {' and '.join(renames)} repeat a key; keep one")
    return {str(renames.get(key, key)): value for key, value in row.items()}


def check_characters(value: Any) -> None:
    """Raise a ConfigError if any string in the value has half of a surrogate pair.

    JSON can spell such a character, but no tokenizer accepts it.
    """
    try:
        json.dumps(value, ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError as error:
        half = error.object[error.start]
        raise ConfigError(f"it has {half!a}, half of a character; remove it") from None


def json_rows(text: str, path: Path) -> list[tuple[int, Any]]:
    """Return the line number and value of each row of JSON Lines or of a JSON array.

    The rows may also be wrapped in one object, as in `{"data": [...]}`. Then they all get the line
    number of that object.
    """
    records = json_records(text, path)
    if len(records) != 1:
        return records
    [(line, document)] = records
    if isinstance(document, dict) and text.lstrip().startswith("{"):
        row_lists = [document[key] for key in _WRAPPERS if isinstance(document.get(key), list)]
        if len(row_lists) == 1:
            [rows] = row_lists
            input_limits.at_most(len(rows), input_limits.ROWS, "rows", path)
            return [(line, row) for row in rows]
    return records
