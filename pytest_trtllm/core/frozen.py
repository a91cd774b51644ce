"""Immutable containers, their conversion to JSON values, and digests of their content."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import math
from collections.abc import Callable, ItemsView, Iterable, Iterator, Mapping, ValuesView
from typing import Any, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class FrozenMap(Mapping[K, V]):
    """An immutable mapping that can be hashed and pickled, and keeps its insertion order."""

    __slots__ = ("_items",)

    def __init__(self, items: Mapping[K, V] | Iterable[tuple[K, V]] = ()) -> None:
        self._items = dict(items)

    def __getitem__(self, key: K) -> V:
        return self._items[key]

    def __iter__(self) -> Iterator[K]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    # `Mapping` would supply the next three, but far slower, and every step's logprobs use them.
    def __contains__(self, key: object) -> bool:
        return key in self._items

    def items(self) -> ItemsView[K, V]:
        """Return a view of the keys with their values."""
        return self._items.items()

    def values(self) -> ValuesView[V]:
        """Return a view of the values."""
        return self._items.values()

    def __hash__(self) -> int:
        return hash(frozenset(self._items.items()))

    def __repr__(self) -> str:
        return repr(self._items)


def freeze(value: Any) -> Any:
    """Return a copy of a nested value in which mappings are FrozenMaps and lists are tuples."""
    if isinstance(value, Mapping):
        return FrozenMap((key, freeze(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(freeze(item) for item in value)
    return value


def thaw(value: Any) -> Any:
    """Return a copy in which dataclasses and mappings are dicts, and tuples are lists.

    Keys and all other values stay as they are.
    """
    return _to_containers(value, convert_key=_unchanged, convert_leaf=_unchanged)


def plain(value: Any) -> Any:
    """Return a copy that strict JSON and xdist can carry.

    Containers become dicts and lists, NaN and infinity become None, and keys and values of any
    other type become their `str`.
    """
    return _to_containers(value, convert_key=str, convert_leaf=_json_scalar)


def _to_containers(
    value: Any, convert_key: Callable[[Any], Any], convert_leaf: Callable[[Any], Any]
) -> Any:
    """Rebuild a nested value from dicts and lists, converting each key and each other value."""

    def walk(item: Any) -> Any:
        """Return one item of the value, rebuilt."""
        if isinstance(item, float | int | str):
            return convert_leaf(item)
        if isinstance(item, list | tuple):
            return [walk(element) for element in item]
        if dataclasses.is_dataclass(item):
            names = [field.name for field in dataclasses.fields(item)]
            return {name: walk(getattr(item, name)) for name in names}
        if isinstance(item, Mapping):
            return {convert_key(key): walk(element) for key, element in item.items()}
        return convert_leaf(item)

    return walk(value)


def _unchanged(value: Any) -> Any:
    """Return the value itself."""
    return value


def _json_scalar(value: Any) -> str | float | None:
    """Return a scalar as JSON allows it: None if it is not finite, and text if of another type."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, str | int | None):
        return value
    return str(value)


def changed_fields(value: Any) -> dict[str, Any]:
    """Return the fields of a dataclass instance that differ from their defaults, by name.

    Stored keys are made of these, so that a field added in a later release changes no key.
    """
    changed = {}
    for field in dataclasses.fields(value):
        factory = field.default_factory
        default = field.default if factory is dataclasses.MISSING else factory()
        if getattr(value, field.name) != default:
            changed[field.name] = getattr(value, field.name)
    return changed


def digest(value: Any, length: int = 16) -> str:
    """Return the first `length` hex digits of the SHA-256 of the value as JSON with sorted keys."""
    text = json.dumps(thaw(value), sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:length]
