"""Plain keyword arguments into the release's own objects. A name that it lacks is an error."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, get_args

from ...core import validation as check
from ...core.errors import ConfigError, Unsupported
from ..standalone.llm_api import built
from . import release


def constructed(flow: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    args_class = release.args_class(flow)
    _require(arguments, release.field_names(args_class), f"the {flow} flow's option ")
    made = {}
    for key, value in arguments.items():
        try:
            made[key] = built(key, value, _check_keys)
        except (AssertionError, KeyError, TypeError, ValueError) as error:
            raise ConfigError(
                f"{release.name()} refuses the option {key}: {error}\nCorrect it in the options"
            ) from error
        if isinstance(made[key], dict) and key != "speculative_config":
            _check_keys(key, value, *_members(args_class.model_fields[key].annotation))
    return made


def _require(values: Mapping[str, Any], known: set[str], what: str) -> None:
    for key in values:
        if key not in known:
            raise Unsupported(
                f"{release.name()} lacks {what}{key}. Leave it out, or use a release that has it. "
                f"{check.suggestion(key, known)}"
            )


def _check_keys(key: str, values: Mapping[str, Any], *kinds: Any) -> None:
    """A model that forbids unknown keys reports them itself. The others would drop them."""
    strict = any(getattr(kind, "model_config", {}).get("extra") == "forbid" for kind in kinds)
    known = {name for kind in kinds for name in release.field_names(kind)}
    if known and not strict:
        _require(values, known, f"the option {key}.")


def _members(annotation: Any) -> Iterator[Any]:
    yield annotation
    for member in get_args(annotation):
        yield from _members(member)
