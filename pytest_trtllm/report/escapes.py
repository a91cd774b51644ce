"""Escapes text from a model, an engine or a file, so that it cannot steer a terminal or CI."""

from __future__ import annotations

import re
import unicodedata

_ANSI_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_NOT_PRINTABLE_ASCII = re.compile(r"[^\n -~]")
# Runners obey `::name::` at the start of a line of their log, and `##[name]` or `##vso[` anywhere.
_CI_COMMAND = re.compile(r"^[^\S\n]*:(?=:)|#(?=#(?:vso)?\[)", re.M | re.I)
# Persian, Indic scripts and emoji need these two invisible characters.
_JOINERS = "\u200c\u200d"


def visible(text: str) -> str:
    """Return the text with control characters other than newlines written as Python escapes.

    That includes the marks that change the direction of writing.
    """
    return _NOT_PRINTABLE_ASCII.sub(lambda match: _escape_if_control(match[0]), text)


def _escape_if_control(char: str) -> str:
    """Return the character itself if it is harmless to print, and otherwise its Python escape."""
    is_harmless = char.isprintable() or char in _JOINERS or unicodedata.category(char) == "Zs"
    return char if is_harmless else repr(char)[1:-1]


def for_log(text: str) -> str:
    """Return the text without colour codes, and with controls and CI runners' commands escaped."""
    printable = visible(_ANSI_COLOUR.sub("", text))
    return _CI_COMMAND.sub(r"\g<0>\\", printable)


def one_line(text: str) -> str:
    """Return the text as a single line that is safe to print, with newlines escaped too."""
    return for_log(text.replace("\n", r"\n"))
