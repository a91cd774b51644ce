"""Helpers that format texts, lists, sizes and tables briefly."""

from __future__ import annotations

from collections.abc import Sequence


def first_line(text: str) -> str:
    """Return the text up to its first newline."""
    return text.partition("\n")[0]


def truncate(text: str, max_length: int) -> str:
    """Return the first `max_length` characters of the text, with "..." if there were more."""
    return text if len(text) <= max_length else f"{text[:max_length]}..."


def short_list(names: Sequence[str], max_shown: int = 10) -> str:
    """Return the first names joined by commas, followed by a count of those left out, if any."""
    text = ", ".join(names[:max_shown])
    if len(names) > max_shown:
        text += f" and {len(names) - max_shown:,} more"
    return text


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 check" or "1,200 checks"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def size_text(size: int) -> str:
    """Return a number of bytes in the largest binary unit that fits, such as "1.5 GiB"."""
    for unit, power in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size >= 2**power:
            return f"{size / 2**power:.1f} {unit}"
    return f"{size} B"


def table(heading: Sequence[str], rows: Sequence[Sequence[str]], alignments: str) -> list[str]:
    """Return the lines of a table with padded columns, or no lines at all if there are no rows.

    `alignments` has "<" (left) or ">" (right) for each column.
    """
    if not rows:
        return []
    lines = [heading, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["  ".join(map("{:{}{}}".format, line, alignments, widths)).rstrip() for line in lines]
