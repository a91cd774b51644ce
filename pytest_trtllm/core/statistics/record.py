"""The base class of the statistics records, which converts them to and from JSON values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import MISSING, Field, dataclass, fields
from functools import cache
from typing import Any, ClassVar, TypeVar, cast, get_args, get_origin, get_type_hints

_RecordT = TypeVar("_RecordT", bound="Record")
_NONE = type(None)
# No statistic comes near this, and sums of smaller numbers cannot overflow.
_LARGEST_NUMBER = 1e100
_TYPE_NAMES = {float: "a finite number", int: "a whole number", str: "text", bool: "true or false"}


class DamagedStatistics(Exception):
    """Stored statistics lack a value, or have one that no run could have written."""


# What computing with stored statistics raises if they are damaged. A number of the right type may
# still be out of range, as a negative drift is for a logarithm.
UNUSABLE_STATISTICS = (DamagedStatistics, ValueError, ArithmeticError)


@dataclass(frozen=True)
class Record:
    """A group of statistics that is stored as a JSON object, with a key for each field.

    A field may be a number, text, another record, a NamedTuple (stored as a list), a sequence or
    mapping of those, or None. A field that defaults to None is not stored while it is None. A field
    declared with `field(metadata={"key": "name"})` is stored under that name.

    `MARKER` is the key whose presence in a verdict's data shows that the verdict has this record.
    """

    MARKER: ClassVar[str] = ""

    def to_data(self) -> dict[str, Any]:
        """Return the record as plain dicts and lists, in the layout that results.json has."""
        data = {}
        for field in fields(self):
            value = getattr(self, field.name)
            if value is not None or field.default is not None:
                data[_stored_key(field)] = _to_data(value)
        return data

    @classmethod
    def from_data(cls: type[_RecordT], data: Mapping[str, Any]) -> _RecordT:
        """Parse the record from a verdict's data, ignoring the keys that belong to other records.

        Raises DamagedStatistics, naming the value, if one is missing, has the wrong type, is not
        finite or contradicts the others.
        """
        return _parse_record(cls, data, "")

    @classmethod
    def find(cls: type[_RecordT], data: Mapping[str, Any]) -> _RecordT | None:
        """Parse the record from a verdict's data, or return None if the verdict has no such record.

        Raises DamagedStatistics if the record is there and cannot be parsed.
        """
        return cls.from_data(data) if cls.is_in(data) else None

    @classmethod
    def is_in(cls, data: Mapping[str, Any]) -> bool:
        """Return whether a verdict's data has this record, without checking that it is intact."""
        return cls.MARKER in data

    def validate(self) -> None:
        """Raise DamagedStatistics if the parsed fields contradict each other.

        This does nothing in the base class.
        """


def intact_record(record_type: type[_RecordT], data: Mapping[str, Any]) -> _RecordT | None:
    """Return the record parsed from a verdict's data, or None if it is absent or damaged."""
    try:
        return record_type.find(data)
    except DamagedStatistics:
        return None


def require_same_length(**columns: Sequence[object] | None) -> None:
    """Raise DamagedStatistics unless all the named lists that are not None are equally long."""
    lengths = {name: len(column) for name, column in columns.items() if column is not None}
    if len(set(lengths.values())) > 1:
        counts = ", ".join(f"{name} has {length}" for name, length in lengths.items())
        raise DamagedStatistics(f"these lists must be equally long, but {counts}")


def parse(annotation: Any, value: Any, path: str = "") -> Any:
    """Convert a stored JSON value to the annotated type, or raise DamagedStatistics.

    `path` is where the value is stored, such as "ratios.whole[3]", for the error's message.
    """
    if annotation in _TYPE_NAMES:
        return _parse_scalar(annotation, value, path)
    origin, arguments = get_origin(annotation), get_args(annotation)
    if _NONE in arguments:
        (inner_type,) = (argument for argument in arguments if argument is not _NONE)
        return None if value is None else parse(inner_type, value, path)
    if origin is Sequence:
        _require_type(value, (list, tuple), "a list", path)
        return [parse(arguments[0], item, f"{path}[{index}]") for index, item in enumerate(value)]
    if origin is Mapping:
        _require_type(value, (Mapping,), "an object", path)
        return {key: parse(arguments[1], item, f"{path}.{key}") for key, item in value.items()}
    if issubclass(annotation, Record):
        return _parse_record(annotation, value, path)
    return _parse_named_tuple(annotation, value, path)


def _parse_scalar(scalar_type: type, value: Any, path: str) -> Any:
    """Return the stored value if it is of the scalar type, and raise DamagedStatistics if not."""
    if scalar_type in (str, bool):
        if isinstance(value, scalar_type):
            return value
    elif isinstance(value, int | float) and not isinstance(value, bool):
        is_finite = abs(value) <= _LARGEST_NUMBER
        if is_finite and scalar_type is float:
            return value
        # Tools that rewrite JSON may spell 72 as 72.0.
        if is_finite and value % 1 == 0:
            return int(value)
    raise DamagedStatistics(f"{path} is {value!r:.40}, and should be {_TYPE_NAMES[scalar_type]}")


def _parse_record(record_type: type[_RecordT], data: Any, path: str) -> _RecordT:
    """Build and validate a record from a stored JSON object, or raise DamagedStatistics."""
    _require_type(data, (Mapping,), "an object", path)
    values = {}
    field_types = _field_types(cast(type, record_type))
    for field in fields(record_type):
        key = _stored_key(field)
        field_path = f"{path}.{key}" if path else key
        if key in data:
            values[field.name] = parse(field_types[field.name], data[key], field_path)
        elif field.default is MISSING and field.default_factory is MISSING:
            raise DamagedStatistics(f"{field_path} is missing")
    record = record_type(**values)
    record.validate()
    return record


def _parse_named_tuple(tuple_type: type, row: Any, path: str) -> Any:
    """Build a NamedTuple from a stored list with an item for each field, or raise an error."""
    item_types = list(_field_types(tuple_type).values())
    if not isinstance(row, list | tuple) or len(row) != len(item_types):
        raise DamagedStatistics(f"{path} is {row!r:.40}, and should list {len(item_types)} values")
    return tuple_type(
        *(parse(item_types[index], item, f"{path}[{index}]") for index, item in enumerate(row))
    )


def _require_type(value: Any, types: tuple[type, ...], description: str, path: str) -> None:
    """Raise DamagedStatistics unless the stored value is an instance of one of the types."""
    if not isinstance(value, types):
        raise DamagedStatistics(f"{path} is {value!r:.40}, and should be {description}")


@cache
def _field_types(record_type: type) -> dict[str, Any]:
    """Return the evaluated annotation of each field of a record or NamedTuple, by field name."""
    return get_type_hints(record_type)


def _stored_key(field: Field[Any]) -> str:
    """Return the JSON key under which a record's field is stored."""
    return str(field.metadata.get("key", field.name))


def _to_data(value: Any) -> Any:
    """Return a field's value with its records as dicts and its tuples as lists."""
    if isinstance(value, Record):
        return value.to_data()
    if isinstance(value, Mapping):
        return {key: _to_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_data(item) for item in value]
    return value
