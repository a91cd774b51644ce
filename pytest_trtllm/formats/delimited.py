"""Reading CSV and its relatives, as spreadsheets save them and as people type them.

We choose the separator that gives the expected cells. csv.Sniffer guesses from the quotes and from
how often each separator occurs, so a quoted cell or a comma in a column's name misleads it.
"""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from ..core import input_limits
from ..core.errors import ConfigError
from .text import prefix_errors

SEPARATORS = ("\t", ",", ";", "|")
# A character that text does not have. It is for a single column, where commas belong to the text.
_NO_SEPARATOR = "\x1f"
# How many rows are read to try out a separator.
_HEAD_ROWS = 20
_LINE = re.compile(r".*\n|.+")
_FENCED = re.compile(r"```\w*(\n.*\n)```\s*", re.DOTALL)
_EXCEL_HINT = re.compile(r'"?sep=([\t,;|])"?(?=\n)', re.IGNORECASE)
_SUMS = re.compile(r" *(grand total|totals?|sum)[: ]*\t+[\d.,][\d.,\t]*", re.IGNORECASE)


class Record(NamedTuple):
    """One row of a delimited file: the number of the line where it starts, and its cells."""

    line: int
    cells: list[str]


def column_name(cell: str) -> str:
    """Return a header cell as a column name in snake case: `Max new-tokens` becomes
    `max_new_tokens`.
    """
    return "_".join(cell.lower().replace("-", " ").split())


def parse_table(
    text: str, path: Path, known: Collection[str]
) -> list[tuple[int, dict[str, str]]] | None:
    """Return the rows of a delimited table, each as its line number and its cells by column name.

    The header is the first row that has one of the `known` column names, and a title above it is
    skipped. Return None if there is no such row near the top. `path` is only for messages.
    """
    text, separators = _unwrap_table(text, path)
    candidates = [
        (record, separator)
        for separator in separators
        for record in _preview_records(text, path, separator)
        if any(column_name(cell) in known for cell in record.cells)
    ]
    if not candidates:
        return None
    # Take the earliest row, with the separator that gives it the most cells.
    header, separator = min(candidates, key=lambda pair: (pair[0].line, -len(pair[0].cells)))
    with prefix_errors(f"{path}, line {header.line}"):
        _check_title(_preview_records(text, path, separator), header)
        names = _column_names(header.cells)
    if len(names) == 1:
        separator = _NO_SEPARATOR
    table_text = text.split("\n", header.line - 1)[-1]
    is_padded = separator + " " in table_text.partition("\n")[0]
    records = _read_all_records(
        table_text, path, separator, header.line, skipinitialspace=is_padded
    )
    records = records[1:]  # The first is the header.
    if len(names) > 1:
        # Where files were concatenated, the header comes again.
        records = [record for record in records if not _repeats_header(record.cells, names)]
    input_limits.at_most(len(records) * len(names), input_limits.VALUES, "cells", path)
    while not names[-1]:
        names.pop()
    _check_last_row(text, path, records, len(names))
    return [(line, _cells_by_name(path, line, names, cells)) for line, cells in records]


def parse_rows(text: str, path: Path, fits: Callable[[list[str]], bool]) -> list[Record]:
    """Return the rows of a delimited file that has no header.

    The separator is the one with which most of the first rows satisfy `fits`. A comma wins a tie.
    """
    text, separators = _unwrap_table(text, path)
    comma_first = sorted(separators, key=lambda separator: separator != ",")
    fitting_rows = {
        separator: sum(fits(cells) for _, cells in _preview_records(text, path, separator))
        for separator in comma_first
    }
    best_separator = max(fitting_rows, key=lambda separator: fitting_rows[separator])
    return _read_all_records(text, path, best_separator)


def parse_column(text: str, path: Path) -> list[tuple[int, str]]:
    """Return the line number and text of each prompt in a CSV file of one column with no header.

    It is a ConfigError if the file seems to have several columns, or to begin with a header.
    """
    text, _ = _unwrap_table(text, path)
    suffix_separator = "\t" if path.suffix.lower() == ".tsv" else ","
    for separator in SEPARATORS:
        records = _preview_records(text, path, separator, input_limits.ROWS)
        split_records = [record for record in records if len(record.cells) > 1]
        splits_most_rows = 2 * len(split_records) > len(records)
        if split_records and (separator in (suffix_separator, "\t") or splits_most_rows):
            line, cells = split_records[0]
            raise ConfigError(
                f"{path}, line {line}: {separator!r} makes {len(cells)} columns, {cells!r:.80}, "
                "and no header says which is the prompt; add a header with a 'prompt' column, "
                "or name the file .txt if each line is one prompt"
            )
    records = _read_all_records(text, path, _NO_SEPARATOR)
    column = [(line, "".join(cells)) for line, cells in records]
    is_one_word = [bool(re.fullmatch(r"[A-Za-z_]+", cell.strip())) for _, cell in column]
    if len(column) > 1 and is_one_word[0] and not any(is_one_word[1:]):
        line, cell = column[0]
        raise ConfigError(
            f"{path}, line {line}: {cell!r} may be a header or a prompt; "
            "make 'prompt' the first line"
        )
    return column


def _unwrap_table(text: str, path: Path) -> tuple[str, Sequence[str]]:
    """Return the text without a Markdown code fence or Excel's `sep=` line, and the separators to
    try.

    Line numbers stay the same. A `sep=` line leaves only the separator that it names.
    """
    input_limits.check_values(text, path, "".join(SEPARATORS))
    if fenced := _FENCED.fullmatch(text):
        text = fenced[1]
    if hint := _EXCEL_HINT.match(text):
        return text[hint.end() :], (hint[1],)
    return text, SEPARATORS


def _read_records(
    text: str, path: Path, max_records: int, first_line: int = 1, **dialect: Any
) -> list[Record]:
    """Return the first `max_records` non-blank rows, parsed with these options of `csv.reader`.

    `first_line` is the number in the file of the text's first line.
    """
    reader = csv.reader((match[0] for match in _LINE.finditer(text)), **dialect)
    records = []
    line = first_line
    # The default limit is too small for a long prompt. The whole process shares it, so restore it.
    previous_limit = csv.field_size_limit(input_limits.TEXT_BYTES)
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                if reader.dialect.skipinitialspace:
                    cells = [cell.strip() for cell in cells]
                records.append(Record(line, cells))
            if len(records) == max_records:
                break
            line = first_line + reader.line_num
    except csv.Error as error:
        raise ConfigError(
            f"{path}, line {line} is not valid CSV ({error}); put the whole cell in quotes and "
            "double each quote inside it, or fetch the file again if it is cut off"
        ) from None
    finally:
        csv.field_size_limit(previous_limit)
    return records


def _read_all_records(
    text: str, path: Path, separator: str, first_line: int = 1, **dialect: Any
) -> list[Record]:
    """Return all non-blank rows, split at `separator`. Bad quoting or too many rows is a
    ConfigError.
    """
    limit = input_limits.ROWS
    records = _read_records(
        text, path, limit + 1, first_line, delimiter=separator, strict=True, **dialect
    )
    input_limits.at_most(len(records), limit, "rows", path)
    return records


def _preview_records(
    text: str, path: Path, separator: str, max_records: int = _HEAD_ROWS
) -> list[Record]:
    """Return the first non-blank rows as `separator` would split them, with their cells stripped.

    Bad quoting is tolerated, as the separator is only being tried and may well be the wrong one.
    """
    return _read_records(text, path, max_records, delimiter=separator, skipinitialspace=True)


def _check_title(first_records: list[Record], header: Record) -> None:
    """Raise a ConfigError if the row just above the header could be data instead of a title.

    A title has fewer filled cells than the header, or an empty line under it.
    """
    header_width = sum(1 for cell in header.cells if cell)
    for line, cells in first_records:
        last_line = line + "".join(cells).count("\n")
        width = sum(1 for cell in cells if cell)
        if last_line == header.line - 1 and width >= header_width:
            raise ConfigError(
                f"{header.cells!r:.80} may be a header under a title, or one more row; "
                "put the header on the first line, or an empty line above it"
            )


def _check_last_row(text: str, path: Path, records: list[Record], width: int) -> None:
    """Raise a ConfigError if a table's last row is a spreadsheet's totals, or seems truncated.

    People do leave out trailing cells. So a row counts as truncated only if it alone has fewer
    than `width` cells, and the text has no final line ending.
    """
    if len(records) < 2:
        return
    last = records[-1]
    if _SUMS.fullmatch("\t".join(last.cells)):
        raise ConfigError(f"{path}, line {last.line} looks like a row of sums; remove it")
    short_lines = [record.line for record in records if len(record.cells) < width]
    if len(records) > 2 and short_lines == [last.line] and not text.endswith("\n"):
        raise ConfigError(
            f"{path}, line {last.line} stops short, as if cut off; fetch the file again, or end "
            "that line if it is whole"
        )


def _column_names(header: list[str]) -> list[str]:
    """Return the header's cells as column names in snake case. A repeated name is a ConfigError."""
    names = [column_name(cell) for cell in header]
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise ConfigError(f"two columns are named {name!r}; rename one")
    return names


def _repeats_header(cells: list[str], names: list[str]) -> bool:
    """Return whether a row's cells spell the same column names as the header."""
    pairs = zip_longest(cells, names, fillvalue="")
    return all(column_name(cell[:80]) == name for cell, name in pairs)


def _cells_by_name(path: Path, line: int, names: list[str], cells: list[str]) -> dict[str, str]:
    """Return a row's cells by column name, with "" for missing cells and without unnamed columns.

    A non-blank cell beyond the last column is a ConfigError.
    """
    if any(cell.strip() for cell in cells[len(names) :]):
        raise ConfigError(
            f"{path}, line {line}: more cells than the header's {len(names)}; put a cell that "
            "contains the separator in quotes, or name the extra column"
        )
    return {name: cell for name, cell in zip_longest(names, cells, fillvalue="") if name}
