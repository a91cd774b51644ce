"""CSV and its relatives, as spreadsheets save them and people type them.

The separator is the one that gives the expected cells. csv.Sniffer guesses from the quotes and
from how often each occurs: a quoted cell, or a comma in a column's name, misleads it.
"""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

from ..core import input_limits
from ..core.errors import ConfigError
from .text import naming

Record = tuple[int, list[str]]

SEPARATORS = ("\t", ",", ";", "|")
# For one column, where a comma is part of the text.
_NO_SEPARATOR = "\x1f"
_HEAD_ROWS = 20
_LINE = re.compile(r".*\n|.+")
_FENCED = re.compile(r"```\w*(\n.*\n)```\s*", re.DOTALL)
_EXCEL_HINT = re.compile(r'"?sep=([\t,;|])"?(?=\n)', re.IGNORECASE)
_SUMS = re.compile(r" *(grand total|totals?|sum)[: ]*\t+[\d.,][\d.,\t]*", re.IGNORECASE)


def column_name(cell: str) -> str:
    """`Max new-tokens` is `max_new_tokens`."""
    return "_".join(cell.lower().replace("-", " ").split())


def parse_table(
    text: str, path: Path, known: Collection[str]
) -> list[tuple[int, dict[str, str]]] | None:
    """The rows under the first row that has one of these names; None if no row has."""
    text, separators = _unwrapped(text, path)
    headers = [
        (line, cells, separator)
        for separator in separators
        for line, cells in _head(text, path, separator)
        if any(column_name(cell) in known for cell in cells)
    ]
    if not headers:
        return None
    start, header, separator = min(headers, key=lambda one: (one[0], -len(one[1])))
    with naming(f"{path}, line {start}"):
        _check_title(_head(text, path, separator), start, header)
        names = _names(header)
    separator = separator if len(names) > 1 else _NO_SEPARATOR
    below = text.split("\n", start - 1)[-1]
    padded = separator + " " in below.partition("\n")[0]
    records = _records(below, path, separator, start, skipinitialspace=padded)[1:]
    if len(names) > 1:
        # Where files were joined, the header comes again.
        records = [(line, cells) for line, cells in records if not _repeats(cells, names)]
    input_limits.at_most(len(records) * len(names), input_limits.VALUES, "cells", path)
    while not names[-1]:
        names.pop()
    _check_last_row(text, path, records, len(names))
    return [(line, _row(path, line, names, cells)) for line, cells in records]


def parse_rows(text: str, path: Path, fits: Callable[[list[str]], bool]) -> list[Record]:
    """The records of a file with no header, split so that most of the first ones fit."""
    text, separators = _unwrapped(text, path)
    separator = max(
        sorted(separators, key=",".__ne__),
        key=lambda one: sum(fits(cells) for _, cells in _head(text, path, one)),
    )
    return _records(text, path, separator)


def parse_column(text: str, path: Path) -> list[tuple[int, str]]:
    """The cells of a file with one column and no header."""
    text, _ = _unwrapped(text, path)
    native = "\t" if path.suffix.lower() == ".tsv" else ","
    for separator in SEPARATORS:
        records = _head(text, path, separator, input_limits.ROWS)
        split = [(line, cells) for line, cells in records if len(cells) > 1]
        if split and (separator in (native, "\t") or 2 * len(split) > len(records)):
            line, cells = split[0]
            raise ConfigError(
                f"{path}, line {line}: {separator!r} makes {len(cells)} columns, {cells!r:.80}, "
                "and no header says which is the prompt; add a header with a 'prompt' column, "
                "or name the file .txt if each line is one prompt"
            )
    column = [(line, "".join(cells)) for line, cells in _records(text, path, _NO_SEPARATOR)]
    one_word = [bool(re.fullmatch(r"[A-Za-z_]+", cell.strip())) for _, cell in column]
    if len(column) > 1 and one_word[0] and not any(one_word[1:]):
        raise ConfigError(
            f"{path}, line {column[0][0]}: {column[0][1]!r} may be a header or a prompt; "
            "make 'prompt' the first line"
        )
    return column


def _unwrapped(text: str, path: Path) -> tuple[str, Sequence[str]]:
    """The table alone, on the same lines, and the separators that it may have."""
    input_limits.check_values(text, path, "".join(SEPARATORS))
    if fenced := _FENCED.fullmatch(text):
        text = fenced[1]
    hint = _EXCEL_HINT.match(text)
    return (text[hint.end() :], (hint[1],)) if hint else (text, SEPARATORS)


def _read(text: str, path: Path, most: int, first: int = 1, **dialect: Any) -> list[Record]:
    """The first records that are not empty, each with the line where it starts."""
    reader = csv.reader((line[0] for line in _LINE.finditer(text)), **dialect)
    found, line, padded = [], first, reader.dialect.skipinitialspace
    # The limit is shared by the whole process, and too small for a long prompt.
    limit = csv.field_size_limit(input_limits.TEXT_BYTES)
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                found.append((line, [cell.strip() for cell in cells] if padded else cells))
            if len(found) == most:
                break
            line = first + reader.line_num
    except csv.Error as error:
        raise ConfigError(
            f"{path}, line {line} is not valid CSV ({error}); put the whole cell in quotes and "
            "double each quote inside it, or fetch the file again if it is cut off"
        ) from None
    finally:
        csv.field_size_limit(limit)
    return found


def _records(text: str, path: Path, separator: str, first: int = 1, **dialect: Any) -> list[Record]:
    most = input_limits.ROWS
    found = _read(text, path, most + 1, first, delimiter=separator, strict=True, **dialect)
    input_limits.at_most(len(found), most, "rows", path)
    return found


def _head(text: str, path: Path, separator: str, most: int = _HEAD_ROWS) -> list[Record]:
    """For trying a separator, which may well be the wrong one."""
    return _read(text, path, most, delimiter=separator, skipinitialspace=True)


def _check_title(head: list[Record], start: int, header: list[str]) -> None:
    """A title has fewer cells than the header, or an empty line under it. Else it may be data."""
    for line, cells in head:
        adjacent = line + "".join(cells).count("\n") == start - 1
        if adjacent and sum(map(bool, cells)) >= sum(map(bool, header)):
            raise ConfigError(
                f"{header!r:.80} may be a header under a title, or one more row; "
                "put the header on the first line, or an empty line above it"
            )


def _check_last_row(text: str, path: Path, records: list[Record], width: int) -> None:
    """People leave out trailing cells, but not in the last row alone and with no line ending."""
    for line, cells in records[1:][-1:]:
        if _SUMS.fullmatch("\t".join(cells)):
            raise ConfigError(f"{path}, line {line} looks like a row of sums; remove it")
        short = [number for number, others in records if len(others) < width]
        if len(records) > 2 and short == [line] and not text.endswith("\n"):
            raise ConfigError(
                f"{path}, line {line} stops short, as if cut off; fetch the file again, or end "
                "that line if it is whole"
            )


def _names(header: list[str]) -> list[str]:
    names = [column_name(cell) for cell in header]
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise ConfigError(f"two columns are named {name!r}; rename one")
    return names


def _repeats(cells: list[str], names: list[str]) -> bool:
    pairs = zip_longest(cells, names, fillvalue="")
    return all(column_name(cell[:80]) == name for cell, name in pairs)


def _row(path: Path, line: int, names: list[str], cells: list[str]) -> dict[str, str]:
    if any(cell.strip() for cell in cells[len(names) :]):
        raise ConfigError(
            f"{path}, line {line}: more cells than the header's {len(names)}; put a cell that "
            "holds the separator in quotes, or name the extra column"
        )
    return {name: cell for name, cell in zip_longest(names, cells, fillvalue="") if name}
