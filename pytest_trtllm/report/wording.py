"""Texts, lists, sizes and tables, made short enough to read."""

from __future__ import annotations

from collections.abc import Sequence


def first_line(text: str) -> str:
    return text.partition("\n")[0]


def cut(text: str, most: int) -> str:
    return text[:most] + "..." * (len(text) > most)


def some(names: Sequence[str], most: int = 10) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)


def size_text(size: int) -> str:
    for unit, power in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size >= 2**power:
            return f"{size / 2**power:.1f} {unit}"
    return f"{size} B"


def table(heading: Sequence[str], rows: Sequence[Sequence[str]], alignments: str) -> list[str]:
    """Without rows, it has no heading either."""
    lines = [heading, *rows] if rows else []
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["  ".join(map("{:{}{}}".format, line, alignments, widths)).rstrip() for line in lines]
