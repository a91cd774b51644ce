"""Our own config: models x configurations x suites."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field

from ..core import input_limits
from ..core.capabilities import BUILT_IN
from ..core.errors import ConfigError
from ..core.frozen import freeze
from .schema import Closed, validated
from .specs import FIELDS, check_key, field_name
from .text import blank_keys, naming, parse_yaml, read_text

FORMAT = 1
_ROW_KEYS = ("name", "suites", "backends", "prompts")
_T = TypeVar("_T")
_BACKENDS = {name.replace("-", ""): name for name in BUILT_IN}
_BACKENDS["trtllm"] = "tensorrt-llm"


@dataclass(frozen=True)
class Row:
    """One configuration of one model. `fields` are an LLMSpec's, and `place` is for messages.

    `backend` is the file's default, which a flag overrides; a backend in `fields` is pinned.
    """

    place: str
    base: Path
    fields: Mapping[str, Any]
    suites: Sequence[tuple[str, Mapping[str, Any]]] = (("drift", {}),)
    backends: Sequence[str] = ()
    prompts: str | None = None
    backend: str | None = None
    name: str | None = None


def _plain(key: Any) -> str:
    return str(key).strip().lower().replace("-", "_")


def _spelled(value: Any, spell: Callable[[Any], str] = lambda key: field_name(_plain(key))) -> Any:
    """A mapping with its keys in our spelling."""
    if not isinstance(value, Mapping):
        given = "nothing" if value is None else f"{value!r:.60}"
        raise ConfigError(f"found {given}; give a mapping of keys to values")
    found: dict[str, Any] = {}
    for key, item in value.items():
        if spell(key) in found:
            raise ConfigError(f"{spell(key)} is given twice, once as {key!r}; keep one")
        found[spell(key)] = item
    return found


def _backend(name: str) -> str:
    """`TensorRT-LLM` and `trtllm` are ours. Another package's name stays as it is."""
    return _BACKENDS.get(re.sub(r"[\s_-]", "", name.lower()), name)


def _suite(entry: Any) -> tuple[str, Mapping[str, Any]]:
    entry = {entry: None} if isinstance(entry, str) else entry
    if not isinstance(entry, Mapping) or len(entry) != 1:
        raise ConfigError(f"a suite is {entry!r:.200}; write `name` or `name: {{setting: value}}`")
    ((name, settings),) = entry.items()
    return _plain(name), freeze(_spelled({} if settings is None else settings, _plain))


def _split(value: Any) -> Any:
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


_Text = Annotated[str, Field(min_length=1)]
_Backend = Annotated[_Text, AfterValidator(_backend)]
_List = Annotated[list[_T], Field(min_length=1), BeforeValidator(_split)]


class _File(Closed):
    version: int = Field(FORMAT, ge=1)
    backend: _Backend | None = None
    models: _List[Any]


class _OwnKeys(Closed):
    """Those of a model or a config that are not simply a spec's fields."""

    configs: _List[Any] = Field([])
    name: _Text | None = None
    suites: _List[Annotated[Any, AfterValidator(_suite)]] = Field([])
    backend: _Backend | None = None
    backends: _List[_Backend] = Field([])
    prompts: _Text | None = None


def read_config(path: Path) -> list[Row]:
    text = read_text(path, input_limits.SETTINGS_BYTES)
    stored, rows, tests = parse_yaml(text, path), list[Row](), 0
    with naming(path):
        top = _spelled(stored)
        # First, as a newer file may well have keys that this release lacks.
        if isinstance(version := top.get("version"), int) and version > FORMAT:
            raise ConfigError(
                f"version is {version}, and this release reads up to {FORMAT}; "
                "upgrade pytest-trtllm"
            )
        file = validated(_File, top)
    for number, entry in enumerate(file.models, 1):
        with naming(f"{path}, model {number}"):
            model = _keys({"model": entry} if isinstance(entry, str) else entry)
        for count, config in enumerate(model.pop("configs", [{}]), 1):
            with naming(place := f"{path}, model {number}, config {count}"):
                fields = _merged(model, _keys(config))
            own = {name: fields.pop(name) for name in _ROW_KEYS if name in fields}
            rows.append(Row(place, path.parent, fields, backend=file.backend, **own))
            tests += len(rows[-1].suites)
            input_limits.at_most(tests, input_limits.TESTS, "tests", path)
    _refuse_blanks(text, path)
    return rows


def _keys(value: Any) -> dict[str, Any]:
    found = _spelled(value)
    for name in found:
        check_key(name, {*FIELDS, *_OwnKeys.model_fields})
    own = {name: found[name] for name in _OwnKeys.model_fields if name in found}
    checked = validated(_OwnKeys, own)
    return found | {name: getattr(checked, name) for name in own}


def _merged(model: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    if "configs" in config:
        raise ConfigError("configs belongs beside model; move it there")
    fields = model | config
    for name in ("checkpoint", "options"):
        # As a script writes a variable that is not set. It may only cancel the model's.
        if name in fields and fields[name] is None and model.get(name) is None:
            raise ConfigError(f"{name} is empty; give it a value or leave it out")
    return fields


def _refuse_blanks(text: str, path: Path) -> None:
    """Among the engine's options a blank is None, and after a suite's name it is no settings."""
    for line, keys in blank_keys(text):
        *above, name = (field_name(_plain(key)) for key in keys)
        if "options" not in above and above[-1:] != ["suites"]:
            raise ConfigError(
                f"{path}, line {line}: {name} is empty; give it a value or leave it out"
            )
