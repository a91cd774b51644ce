"""Validation of the values that users give, one at a time or by a dataclass's annotations.

Each check takes the name under which the user wrote the value, and raises a ConfigError that gives
the name, the value and what to write instead.

This is not pydantic, because workers validate too: they read adapters' configs and a server's
options, under a launcher's Python that may lack it. Files that only pytest's own process reads are
validated with pydantic, in formats/schema.py.
"""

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

_QUOTED_SCALAR = re.compile(r"[0-9.]+|true|false", re.IGNORECASE)


def whole(name: str, value: Any, least: int = 0, *, optional: bool = False) -> None:
    """Raise a ConfigError unless the value is an int, not a bool, of at least `least`.

    With `optional`, None is accepted too.
    """
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise _wrong_value(name, value, f"a whole number of at least {least}")


def number(
    name: str,
    value: Any,
    low: float = -math.inf,
    high: float = math.inf,
    *,
    above: bool = False,
    optional: bool = False,
) -> None:
    """Raise a ConfigError unless the value is a finite int or float from `low` to `high`.

    Both bounds are allowed, except that `above` excludes `low`. With `optional`, None is accepted.
    """
    if value is None and optional:
        return
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    # math.isfinite raises for an int that is too large for a float.
    is_finite = is_number and abs(value) <= sys.float_info.max
    if is_finite and low <= value <= high and not (above and value == low):
        return
    expected = "a finite number"
    if low > -math.inf:
        expected += f" above {low:g}" if above else f" of at least {low:g}"
    if high < math.inf:
        expected += f" up to {high:g}"
    raise _wrong_value(name, value, expected)


def flag(name: str, value: Any) -> None:
    """Raise a ConfigError unless the value is True or False."""
    if not isinstance(value, bool):
        raise _wrong_value(name, value, "true or false")


def text(name: str, value: Any, *, optional: bool = False) -> None:
    """Raise a ConfigError unless the value is a non-empty string, or None with `optional`."""
    if value is None and optional:
        return
    if not isinstance(value, str) or not value:
        raise ConfigError(f"{name} is {value!r:.200}; give a non-empty string")


def section(config: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    """Return the mapping under `key`, or an empty one if the key is absent or null.

    Any other kind of value is a ConfigError.
    """
    value = config.get(key)
    if not isinstance(value, Mapping | None):
        raise ConfigError(f"{key} is {value!r:.60}; give a mapping (a JSON object)")
    return value or {}


def _wrong_value(name: str, value: Any, expected: str) -> ConfigError:
    """Return the error "NAME is VALUE; give EXPECTED", with a hint for a quoted number or flag."""
    message = f"{name} is {value!r:.200}; give {expected}"
    if isinstance(value, str) and _QUOTED_SCALAR.fullmatch(value):
        message += ", not text in quotes"
    return ConfigError(message)


def nearest(value: Any, known: Iterable[str], likeness: float = 0.6) -> str | None:
    """Return the known name that is spelled most like the value, ignoring letter case.

    Return None if no name reaches `likeness`, which is difflib's similarity ratio from 0 to 1.
    """
    by_lower_case = {name.lower(): name for name in known}
    matches = difflib.get_close_matches(str(value)[:200].lower(), by_lower_case, 1, likeness)
    return by_lower_case[matches[0]] if matches else None


def suggestion(value: Any, known: Iterable[str], spellings: Iterable[str] = ()) -> str:
    """Return a hint for a mistyped name: "Did you mean ...?" if one is close, then the choices.

    `spellings` are alternative names, which may be suggested but are not listed as choices.
    """
    choices = sorted(known)
    hint = f"Choose from: {', '.join(choices)}"
    if closest := nearest(value, (*choices, *spellings)):
        return f"Did you mean {closest!r}? {hint}"
    return hint


def listed(items: Iterable[Any], conjunction: str = "and") -> str:
    """Return the items as an English list, such as "a, b and c"."""
    words = [str(item) for item in items]
    halves = [", ".join(words[:-1]), *words[-1:]]
    return f" {conjunction} ".join(half for half in halves if half)


def one_of(name: str, value: Any, known: Collection[str], spellings: Iterable[str] = ()) -> None:
    """Raise a ConfigError that lists the choices unless the value is one of the known strings.

    `spellings` are not accepted, but the error may suggest one.
    """
    if not isinstance(value, str) or value not in known:
        raise ConfigError(f"unknown {name} {value!r:.200}. {suggestion(value, known, spellings)}")


def known_keys(keys: Iterable[Any], known: Collection[str], kind: str = "key") -> None:
    """Raise a ConfigError for the first key that is not known. The message calls it a `kind`."""
    for key in keys:
        one_of(kind, key, known)


def among(*known: str) -> Any:
    """Return a validator for `Annotated[str, ...]` that accepts only these strings."""
    return partial(one_of, known=known)


def _path_as_text(name: str, value: Any) -> str:
    """Return a path object or a non-empty string as a string, or raise a ConfigError."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    text(name, value)
    return value


# The second argument of Annotated is a validator. It is called with the field's name and value, and
# either raises a ConfigError, returns None to keep the value, or returns a value to replace it.
Count = Annotated[int, partial(whole, least=1)]
Positive = Annotated[float, partial(number, low=0, above=True)]
NotNegative = Annotated[float, partial(number, low=0)]
PathText = Annotated[str, _path_as_text]

_SCALAR_VALIDATORS: dict[Any, Any] = {bool: flag, int: whole, float: number, str: text}
_PLURALS = {int: "whole numbers", str: "strings"}


def checked(name: str, value: Any, kind: Any) -> Any:
    """Return an immutable form of the value if it fits the type annotation `kind`.

    Otherwise raise a ConfigError. Sequences become tuples and mappings become FrozenMaps. A plain
    `int` must not be negative, a `float` must be finite, and a `str` must not be empty.
    """
    if kind is Any:
        return freeze(value)
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return _checked_union(name, value, arguments)
    if origin is Sequence:
        return _checked_sequence(name, value, item_kind=arguments[0])
    if origin is Mapping:
        return _checked_mapping(name, value, item_kind=arguments[1])
    validator = arguments[1] if origin is Annotated else _SCALAR_VALIDATORS.get(kind)
    if validator:
        replacement = validator(name, value)
        return value if replacement is None else replacement
    if not isinstance(value, origin or kind):
        raise _wrong_value(name, value, f"{kind.__name__}(...)")
    return value


def _checked_sequence(name: str, value: Any, item_kind: Any) -> tuple[Any, ...]:
    """Return a tuple of the items of an iterable, each validated against `item_kind`.

    A string or a mapping is refused, although it is iterable.
    """
    if isinstance(value, str | Mapping) or not isinstance(value, Iterable):
        raise _wrong_value(name, value, f"a list of {_PLURALS.get(item_kind, 'mappings')}")
    items, item_name = tuple(value), f"an item of {name}"
    # Token ids come in thousands, and are validated again whenever a request is copied.
    if item_kind is int and all(type(item) is int and item >= 0 for item in items):
        return items
    return tuple(checked(item_name, item, item_kind) for item in items)


def _checked_mapping(name: str, value: Any, item_kind: Any) -> FrozenMap[Any, Any]:
    """Return an immutable copy of a mapping, with each value validated against `item_kind`."""
    if not isinstance(value, Mapping):
        raise _wrong_value(name, value, "a mapping")
    return FrozenMap({key: checked(f"{name}.{key}", value[key], item_kind) for key in value})


def _checked_union(name: str, value: Any, members: Sequence[Any]) -> Any:
    """Return the value as validated by the first member type of a union that accepts it.

    If none does, raise one ConfigError that says what each member would have accepted.
    """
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
    alternatives = [refusal.removeprefix(opening) for refusal in others]
    raise ConfigError("; or ".join([first, *alternatives]))


@cache
def annotations_of(kind: Any) -> dict[str, Any]:
    """Return the evaluated type annotation of each field of a dataclass, by field name."""
    hints = get_type_hints(kind, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(kind)}


class Checked:
    """A base for frozen dataclasses that validates their fields against their annotations.

    On construction, each field that is not at its default is validated and replaced with its
    immutable form. A value that does not fit is a ConfigError.
    """

    def __post_init__(self) -> None:
        dataclass: Any = type(self)
        for name, annotation in annotations_of(dataclass).items():
            value = getattr(self, name)
            if value is not dataclass.__dataclass_fields__[name].default:
                object.__setattr__(self, name, checked(name, value, annotation))
