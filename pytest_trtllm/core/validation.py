"""Checks of the values that users give, one by one or by the annotations of a dataclass."""

from __future__ import annotations

import dataclasses
import difflib
import math
import os
import re
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache, partial
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

from .errors import ConfigError
from .frozen import FrozenMap, freeze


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
    finite = real and abs(value) <= sys.float_info.max
    if not finite or not low <= value <= high or (above and value == low):
        least = f" {'above' if above else 'of at least'} {low:g}" if low > -math.inf else ""
        most = f" up to {high:g}" if high < math.inf else ""
        raise _wrong(name, value, f"a finite number{least}{most}")


def flag(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise _wrong(name, value, "true or false")


def text(name: str, value: Any, *, optional: bool = False) -> None:
    if value is None and optional:
        return
    if not isinstance(value, str) or not value:
        raise ConfigError(f"{name} is {value!r:.200}; give a non-empty string")


def section(config: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    """The mapping under this key; empty if there is none."""
    if not isinstance(found := config.get(key), Mapping | None):
        raise ConfigError(f"{key} is {found!r:.60}; give a mapping (a JSON object)")
    return found or {}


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


def among(*known: str) -> Any:
    return partial(one_of, known=known)


def _path(name: str, value: Any) -> str:
    return checked(name, os.fspath(value) if isinstance(value, os.PathLike) else value, str)


# The function gets a name and a value. It raises, or may return a value to keep in its place.
Count = Annotated[int, partial(whole, least=1)]
Positive = Annotated[float, partial(number, low=0, above=True)]
NotNegative = Annotated[float, partial(number, low=0)]
PathText = Annotated[str, _path]
_PLAIN: dict[Any, Any] = {bool: flag, int: whole, float: number, str: text}
_PLURALS = {int: "whole numbers", str: "strings"}


def checked(name: str, value: Any, kind: Any) -> Any:
    """The value, made immutable, if it fits the annotation. A plain `int` is not negative."""
    origin, inner = get_origin(kind), get_args(kind)
    if kind is Any:
        return freeze(value)
    if origin in (Union, UnionType):
        return _checked_union(name, value, inner)
    if origin is Sequence:
        if isinstance(value, str | Mapping) or not isinstance(value, Iterable):
            raise _wrong(name, value, f"a list of {_PLURALS.get(inner[0], 'mappings')}")
        return tuple(checked(f"an item of {name}", item, inner[0]) for item in value)
    if origin is Mapping:
        if not isinstance(value, Mapping):
            raise _wrong(name, value, "a mapping")
        return FrozenMap({key: checked(f"{name}.{key}", value[key], inner[1]) for key in value})
    if check := inner[1] if origin is Annotated else _PLAIN.get(kind):
        kept = check(name, value)
        return value if kept is None else kept
    if not isinstance(value, origin or kind):
        raise _wrong(name, value, f"{kind.__name__}(...)")
    return value


def _checked_union(name: str, value: Any, members: Sequence[Any]) -> Any:
    """Return the value as the first member of the union that it fits accepts it."""
    if value is None and NoneType in members:
        return None
    refusals = []
    for member in members:
        if member is not NoneType:
            try:
                return checked(name, value, member)
            except ConfigError as error:
                refusals.append(str(error))
    # Most refusals begin alike, and read better as one sentence.
    opening = f"{name} is {value!r:.200}; give "
    first, *others = dict.fromkeys(refusals)
    raise ConfigError("; or ".join([first, *(text.removeprefix(opening) for text in others)]))


@cache
def annotations_of(kind: Any) -> dict[str, Any]:
    hints = get_type_hints(kind, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(kind)}


class Checked:
    """For a frozen dataclass: each field that is given passes through `checked`."""

    def __post_init__(self) -> None:
        kind: Any = type(self)
        for name, annotation in annotations_of(kind).items():
            if (value := getattr(self, name)) is not kind.__dataclass_fields__[name].default:
                object.__setattr__(self, name, checked(name, value, annotation))
