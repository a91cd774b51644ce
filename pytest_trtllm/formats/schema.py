"""Keys and types of what a file holds, checked by pydantic and told in our words."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError, model_validator

from ..core import validation as check
from ..core.errors import ConfigError

T = TypeVar("T")
_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


class Open(BaseModel):
    """A mapping in another program's file, of which we read some keys. Nothing is converted."""

    model_config = ConfigDict(strict=True, frozen=True, defer_build=True, protected_namespaces=())


class Closed(Open):
    """A mapping that may have no other keys."""

    @model_validator(mode="before")
    @classmethod
    def _known(cls, value: Any) -> Any:
        check.known_keys(value if isinstance(value, Mapping) else (), cls.model_fields)
        return value


def validated(kind: type[T], value: Any) -> T:
    """The first fault is a ConfigError with its key and value. `naming` adds the file."""
    try:
        return _adapter(kind).validate_python(value)
    except ValidationError as errors:
        error = errors.errors()[0]
    where = ".".join(map(str, error["loc"]))
    if error["type"] == "value_error":
        raise ConfigError(f"{where}: " * bool(where) + str(error["ctx"]["error"]))
    if error["type"] == "missing":
        raise ConfigError(f"{where} is missing; add it")
    wanted = "Input should be a mapping" if error["type"] == "model_type" else error["msg"]
    raise ConfigError(f"{where or 'it'} is {error['input']!r:.60}; {wanted.replace('Input', 'it')}")
