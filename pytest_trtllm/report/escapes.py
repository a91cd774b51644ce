"""Text from a model, an engine or a file, made unable to steer a terminal or a CI runner."""

from __future__ import annotations

import re
import unicodedata

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_UNUSUAL = re.compile(r"[^\n -~]")
# Runners obey `::name::` at the start of a line of their log, and `##[name]` or `##vso[` anywhere.
_COMMAND = re.compile(r"^[^\S\n]*:(?=:)|#(?=#(?:vso)?\[)", re.M | re.I)
# Persian, Indic scripts and emoji need these two.
_JOINERS = "\u200c\u200d"


def visible(text: str) -> str:
    """Controls, the marks that turn the direction of writing among them, as Python spells them."""
    return _UNUSUAL.sub(lambda found: _spelled(found[0]), text)


def _spelled(char: str) -> str:
    harmless = char.isprintable() or char in _JOINERS or unicodedata.category(char) == "Zs"
    return char if harmless else repr(char)[1:-1]


def for_log(text: str) -> str:
    return _COMMAND.sub(r"\g<0>\\", visible(_COLOUR.sub("", text)))


def one_line(text: str) -> str:
    return for_log(text.replace("\n", r"\n"))
