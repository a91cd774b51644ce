"""Our own config: models x configurations x suites."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core import validation as check
from ..core.errors import ConfigError
from ..core.frozen import freeze
from .specs import FIELDS, field_name
from .text import naming, read_yaml

FORMAT = 1
_ROW_KEYS = ("suites", "backends", "prompts")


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


def read_config(path: Path) -> list[Row]:
    stored = read_yaml(path)
    with naming(path):
        top = _mapping(stored, "the file")
        check.known_keys(top, ("version", "backend", "models"))
        if top.get("version", FORMAT) != FORMAT:
            raise ConfigError(
                f"version is {top['version']!r}, and this release reads {FORMAT}; "
                "upgrade pytest-trtllm"
            )
        check.text("backend", top.get("backend"), optional=True)
        models = _list(top.get("models"), "models")
    rows = []
    for number, entry in enumerate(models, 1):
        with naming(f"{path}, model {number}"):
            model = _mapping({"model": entry} if isinstance(entry, str) else entry, "a model")
            check.known_keys(model, {*FIELDS, *_ROW_KEYS, "configs"})
            configs = _list(model.pop("configs", [{}]), "configs")
        for count, config in enumerate(configs, 1):
            place = f"{path}, model {number}, config {count}"
            with naming(place):
                own = _mapping(config, "a config")
                check.known_keys(own, {*FIELDS, *_ROW_KEYS})
                rows.append(_row(place, path.parent, model | own, top.get("backend")))
    return rows


def _row(place: str, base: Path, fields: dict[str, Any], backend: str | None) -> Row:
    suites = [_suite(entry) for entry in _list(fields.pop("suites", ["drift"]), "suites")]
    backends = _list(fields.pop("backends"), "backends") if "backends" in fields else []
    prompts = fields.pop("prompts", None)
    check.text("prompts", prompts, optional=True)
    return Row(place, base, fields, suites, backends, prompts, backend)


def _suite(entry: Any) -> tuple[str, Mapping[str, Any]]:
    if isinstance(entry, str):
        entry = {entry: None}
    if not isinstance(entry, Mapping) or len(entry) != 1:
        raise ConfigError(f"a suite is {entry!r}; write `name` or `name: {{setting: value}}`")
    ((name, settings),) = entry.items()
    if not isinstance(settings, Mapping | None):
        raise ConfigError(f"the settings of {name} are {settings!r}; give a mapping")
    return str(name).strip().lower(), freeze(settings or {})


def _mapping(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ConfigError(f"{what} is {value!r:.60}; give a mapping of keys to values")
    found: dict[str, Any] = {}
    for key, item in value.items():
        name = field_name(str(key).strip().lower())
        if name in found:
            raise ConfigError(f"{name} is given twice, once as {key!r}; keep one")
        found[name] = item
    return found


def _list(value: Any, name: str) -> list[Any]:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    if not isinstance(value, list) or not value:
        raise ConfigError(f"{name} is {value!r:.60}; give a list with at least one entry")
    return value
