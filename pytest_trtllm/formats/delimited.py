"""CSV and its relatives, as spreadsheets save them and people type them."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from itertools import islice, zip_longest
from pathlib import Path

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
_EXCEL_HINT = re.compile(r'"?sep=(.)"?(?=\n)', re.IGNORECASE)


def column_name(cell: str) -> str:
    """`Max new-tokens` is `max_new_tokens`."""
    return "_".join(cell.lower().replace("-", " ").split())


def parse_table(
    text: str, path: Path, known: Collection[str] = ()
) -> list[tuple[int, dict[str, str]]] | None:
    """The rows under the header. With `known`, the header must have one of these names, or None."""
    text, separators = _unwrapped(text, path)
    heads = {separator: _head(text, separator) for separator in separators}
    found = _named_header(heads, known) if known else _likely_header(heads)
    if found is None:
        return None
    separator, (start, header) = found
    _check_title(path, heads[separator], (start, header))
    names = _names(path, start, header)
    separator = separator if len(names) > 1 else _NO_SEPARATOR
    below = text.split("\n", start - 1)[-1]
    padded = separator + " " in below.partition("\n")[0]
    records = _records(below, path, separator, start, padded)[1:]
    # Where files were joined, the header comes again.
    records = [record for record in records if not _repeats(record[1], names)]
    _check_footer(path, records)
    width = max((index for index, name in enumerate(names, 1) if name), default=0)
    _check_ending(path, text, records, width)
    with naming(path):
        input_limits.at_most(len(records) * len(names), input_limits.VALUES, "cells")
    return [(line, _row(path, line, names[:width], cells, separator)) for line, cells in records]


def parse_rows(text: str, path: Path, fits: Callable[[list[str]], bool]) -> list[Record]:
    """The records of a file with no header, split so that most of the first ones fit."""
    text, separators = _unwrapped(text, path)
    separator = max(
        sorted(separators, key=",".__ne__),
        key=lambda one: sum(fits(cells) for _, cells in _head(text, one)),
    )
    return _records(text, path, separator)


def parse_column(text: str, path: Path) -> list[tuple[int, str]]:
    """The cells of a file with one column and no header."""
    text, _ = _unwrapped(text, path)
    native = "\t" if path.suffix.lower() == ".tsv" else ","
    for separator in SEPARATORS:
        records = list(islice(_lenient(text, separator), input_limits.ROWS))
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
    with naming(path):
        input_limits.check_values(text, "".join(SEPARATORS))
    if fenced := _FENCED.fullmatch(text):
        text = fenced[1]
    if (hint := _EXCEL_HINT.match(text)) and hint[1] in SEPARATORS:
        return text[hint.end() :], (hint[1],)
    return text, SEPARATORS


def _read(text: str, separator: str, first: int, *, strict: bool, padded: bool) -> Iterator[Record]:
    """The records that are not empty, each with the line where it starts."""
    lines = (line[0] for line in _LINE.finditer(text))
    reader = csv.reader(lines, delimiter=separator, strict=strict, skipinitialspace=padded)
    while True:
        line = first + reader.line_num
        # The limit is shared by the whole process, and too small for a long prompt.
        limit = csv.field_size_limit(input_limits.TEXT_BYTES)
        try:
            cells = next(reader, None)
        except csv.Error as error:
            cause = "the file is cut off" if "end of data" in str(error) else "text follows it"
            raise ConfigError(
                f"line {line}: a quote is not closed, or {cause} ({error}); put the whole "
                "cell in quotes and double each quote inside it"
            ) from None
        finally:
            csv.field_size_limit(limit)
        if cells is None:
            return
        if any(cell.strip() for cell in cells):
            yield line, [cell.strip() for cell in cells] if padded else cells


def _records(
    text: str, path: Path, separator: str, first: int = 1, padded: bool = False
) -> list[Record]:
    with naming(path):
        records = _read(text, separator, first, strict=True, padded=padded)
        found = list(islice(records, input_limits.ROWS + 1))
        input_limits.at_most(len(found), input_limits.ROWS, "rows")
    return found


def _lenient(text: str, separator: str) -> Iterator[Record]:
    """For trying a separator, which may well be the wrong one."""
    with suppress(ConfigError):
        yield from _read(text, separator, 1, strict=False, padded=True)


def _head(text: str, separator: str) -> list[Record]:
    return list(islice(_lenient(text, separator), _HEAD_ROWS))


def _named_header(
    heads: dict[str, list[Record]], known: Collection[str]
) -> tuple[str, Record] | None:
    """The first row with a known name, split by the separator that gives it most cells."""
    found = [
        (separator, record)
        for separator, head in heads.items()
        for record in head
        if any(column_name(cell) in known for cell in record[1])
    ]
    return min(found, key=lambda one: (one[1][0], -len(one[1][1])), default=None)


def _likely_header(heads: dict[str, list[Record]]) -> tuple[str, Record] | None:
    """The first row of several cells whose width the next row, and most others, have too."""
    found = []
    for separator, head in heads.items():
        for index, record in enumerate(head):
            alike = [len(cells) == len(record[1]) for _, cells in head[index + 1 :]]
            fits = _filled(record) > 1 and any(alike[:1]) and 2 * sum(alike) >= len(alike)
            found.append(((not fits, record[0], -len(record[1])), separator, record))
    return min(found, key=lambda one: one[0])[1:] if found else None


def _filled(record: Record) -> int:
    return sum(bool(cell) for cell in record[1])


def _check_title(path: Path, head: list[Record], header: Record) -> None:
    """A title has fewer cells than the header, or an empty line under it. Else it may be data."""
    start, cells = header
    above = [record for record in head if record[0] < start]
    if not above:
        return
    line, last = above[-1]
    adjacent = line + sum(cell.count("\n") for cell in last) == start - 1
    if adjacent and _filled(above[-1]) >= _filled(header):
        raise ConfigError(
            f"{path}, line {start}: {cells!r:.80} may be a header under a title, or one more row; "
            "put the header on the first line, or an empty line above it"
        )


def _check_footer(path: Path, records: list[Record]) -> None:
    for line, (label, *rest) in records[1:][-1:]:
        figures = [cell.strip() for cell in rest if cell.strip()]
        totals = label.strip(" :").lower() in ("total", "totals", "sum", "grand total")
        if totals and figures and all(re.fullmatch(r"[\d.,]+", cell) for cell in figures):
            raise ConfigError(
                f"{path}, line {line}: {label!r} looks like a row of sums; "
                "remove it, or move it up if it is data"
            )


def _check_ending(path: Path, text: str, records: list[Record], width: int) -> None:
    """People leave out trailing cells, but not in the last row alone and with no line ending."""
    short = [line for line, cells in records if len(cells) < width]
    if len(records) > 2 and short == [records[-1][0]] and not text.endswith("\n"):
        raise ConfigError(
            f"{path}, line {short[0]}: the last row stops short, as if cut off; fetch the file "
            "again, or end that line if it is whole"
        )


def _names(path: Path, line: int, header: list[str]) -> list[str]:
    names = [column_name(cell) for cell in header]
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise ConfigError(f"{path}, line {line}: two columns are named {name!r}; rename one")
    return names


def _repeats(cells: list[str], names: list[str]) -> bool:
    return len(names) > 1 and all(
        column_name(cell[:80]) == name for cell, name in zip_longest(cells, names, fillvalue="")
    )


def _row(
    path: Path, line: int, names: list[str], cells: list[str], separator: str
) -> dict[str, str]:
    width = len(names)
    if any(cell.strip() for cell in cells[width:]):
        raise ConfigError(
            f"{path}, line {line}: more cells than the header's {width}; put a cell that holds "
            f"{separator!r} in quotes, or name the extra column"
        )
    cells = cells + [""] * (width - len(cells))
    return {name: cell for name, cell in zip(names, cells, strict=False) if name}
