"""Validation of a file's keys and types with pydantic, with its errors reworded as ConfigErrors."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError, model_validator

from ..core import validation as check
from ..core.errors import ConfigError

T = TypeVar("T")
_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


class OpenSchema(BaseModel):
    """A base for the schema of a mapping in another program's file, whose unknown keys are ignored.

    Types are strict, so no value is converted.
    """

    model_config = ConfigDict(strict=True, frozen=True, defer_build=True, protected_namespaces=())


class ClosedSchema(OpenSchema):
    """A base for the schema of a mapping in which an unknown key is an error."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, value: Any) -> Any:
        """Return the input unchanged, or raise a ConfigError with a suggestion if it has an unknown
        key.
        """
        if isinstance(value, Mapping):
            check.known_keys(value, cls.model_fields)
        return value


def validated(kind: type[T], value: Any) -> T:
    """Return the value as pydantic validates it for the type `kind`.

    If it does not fit, raise a ConfigError with the key and value of the first problem. The caller
    adds the file's name.
    """
    try:
        return _adapter(kind).validate_python(value)
    except ValidationError as errors:
        error = errors.errors()[0]
    key_path = ".".join(map(str, error["loc"]))
    if error["type"] == "value_error":
        reason = str(error["ctx"]["error"])
        raise ConfigError(f"{key_path}: {reason}" if key_path else reason)
    if error["type"] == "missing":
        raise ConfigError(f"{key_path} is missing; add it")
    if error["type"] == "model_type":
        expectation = "it should be a mapping"
    else:
        expectation = error["msg"].replace("Input", "it")
    raise ConfigError(f"{key_path or 'it'} is {error['input']!r:.60}; {expectation}")
