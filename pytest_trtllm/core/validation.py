"""Checks that values run on construction."""

from __future__ import annotations

import difflib
import math
from collections.abc import Collection, Iterable
from typing import Any

from .errors import ConfigError


def whole(name: str, value: Any, least: int = 0, *, optional: bool = False) -> None:
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ConfigError(f"{name} is {value!r}; give a whole number of at least {least}")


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
    real = isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
    if not real or not low <= value <= high or (above and value == low):
        span = f"{'(' if above else '['}{low:g}, {high:g}]"
        raise ConfigError(f"{name} is {value!r}; give a finite number in {span}")


def flag(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise ConfigError(f"{name} is {value!r}; give true or false")


def text(name: str, value: Any, *, optional: bool = False) -> None:
    if value is None and optional:
        return
    if not isinstance(value, str) or not value:
        raise ConfigError(f"{name} is {value!r}; give a non-empty string")


def suggestion(value: Any, known: Iterable[str]) -> str:
    choices = sorted(known)
    near = difflib.get_close_matches(str(value).lower(), choices, n=1)
    return (f"Did you mean {near[0]!r}? " if near else "") + f"Choose from: {', '.join(choices)}"


def one_of(name: str, value: Any, known: Collection[str]) -> None:
    if not isinstance(value, str) or value not in known:
        raise ConfigError(f"unknown {name} {value!r}. {suggestion(value, known)}")


def known_keys(keys: Iterable[Any], known: Collection[str], kind: str = "key") -> None:
    for key in keys:
        one_of(kind, key, known)
