"""Checks that values run on construction."""

from __future__ import annotations

import difflib
import math
import re
import sys
from collections.abc import Collection, Iterable
from typing import Any

from .errors import ConfigError


def whole(name: str, value: Any, least: int = 0, *, optional: bool = False) -> None:
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise _wrong(name, value, f"a whole number of at least {least}")


def number(
    name: str,
    value: Any,
    low: float = -math.inf,
    high: float = math.inf,
    *,
    above: bool = False,
    optional: bool = False,
) -> None:
    """`above` leaves `low` itself out of the range."""
    if value is None and optional:
        return
    real = isinstance(value, int | float) and not isinstance(value, bool)
    if (
        not (real and abs(value) <= sys.float_info.max)
        or not low <= value <= high
        or (above and value == low)
    ):
        span = f"{'(' if above else '['}{low:g}, {high:g}]"
        raise _wrong(name, value, f"a finite number in {span}")


def flag(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise _wrong(name, value, "true or false")


def text(name: str, value: Any, *, optional: bool = False) -> None:
    if value is None and optional:
        return
    if not isinstance(value, str) or not value:
        raise ConfigError(f"{name} is {value!r:.200}; give a non-empty string")


def _wrong(name: str, value: Any, wanted: str) -> ConfigError:
    quoted = isinstance(value, str) and re.fullmatch(r"[0-9.]+|true|false", value, re.IGNORECASE)
    hint = ", not text in quotes" if quoted else ""
    return ConfigError(f"{name} is {value!r:.200}; give {wanted}{hint}")


def nearest(value: Any, known: Iterable[str], likeness: float = 0.6) -> str | None:
    """In any letter case."""
    choices = {name.lower(): name for name in known}
    near = difflib.get_close_matches(str(value)[:200].lower(), choices, 1, likeness)
    return choices[near[0]] if near else None


def suggestion(value: Any, known: Iterable[str], spellings: Iterable[str] = ()) -> str:
    """`spellings` are other names, which may be suggested but are not listed."""
    choices = sorted(known)
    near = nearest(value, (*choices, *spellings))
    return (f"Did you mean {near!r}? " if near else "") + f"Choose from: {', '.join(choices)}"


def listed(items: Iterable[Any], conjunction: str = "and") -> str:
    words = list(map(str, items))
    return f" {conjunction} ".join(filter(None, (", ".join(words[:-1]), *words[-1:])))


def one_of(name: str, value: Any, known: Collection[str], spellings: Iterable[str] = ()) -> None:
    if not isinstance(value, str) or value not in known:
        raise ConfigError(f"unknown {name} {value!r:.200}. {suggestion(value, known, spellings)}")


def known_keys(keys: Iterable[Any], known: Collection[str], kind: str = "key") -> None:
    for key in keys:
        one_of(kind, key, known)
