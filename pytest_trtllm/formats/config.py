"""Our own config: models x configurations x suites."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core import input_limits
from ..core import validation as check
from ..core.capabilities import BUILT_IN
from ..core.errors import ConfigError
from ..core.frozen import freeze
from .specs import FIELDS, check_key, field_name
from .text import naming, read_yaml

FORMAT = 1
_ROW_KEYS = ("suites", "backends", "prompts")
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


def read_config(path: Path) -> list[Row]:
    stored = read_yaml(path)
    with naming(path):
        top = _mapping(stored, "the file")
        # First, as a newer file may well have keys that this release lacks.
        check.whole("version", version := top.get("version", FORMAT), 1)
        if version > FORMAT:
            raise ConfigError(
                f"version is {version}, and this release reads up to {FORMAT}; "
                "upgrade pytest-trtllm"
            )
        check.known_keys(top, ("version", "backend", "models"))
        check.text("backend", top.get("backend"), optional=True)
        models = _list(top.get("models"), "models")
    rows, tests = [], 0
    for number, entry in enumerate(models, 1):
        with naming(f"{path}, model {number}"):
            model = _keys(
                {"model": entry} if isinstance(entry, str) else entry, "a model", "configs"
            )
            configs = _list(model.pop("configs", [{}]), "configs")
        for count, config in enumerate(configs, 1):
            place = f"{path}, model {number}, config {count}"
            with naming(place):
                fields = model | _keys(config, "a config")
                rows.append(_row(place, path.parent, fields, _backend(top.get("backend"))))
            with naming(path):
                input_limits.at_most(
                    tests := tests + len(rows[-1].suites), input_limits.TESTS, "tests"
                )
    return rows


def _keys(value: Any, what: str, *also: str) -> dict[str, Any]:
    found, known = _mapping(value, what), {*FIELDS, *_ROW_KEYS, *also}
    for name in found:
        check_key(name, known)
    return found


def _row(place: str, base: Path, fields: dict[str, Any], backend: str | None) -> Row:
    suites = [_suite(entry) for entry in _list(fields.pop("suites", ["drift"]), "suites")]
    backends = _list(fields.pop("backends"), "backends") if "backends" in fields else []
    prompts = fields.pop("prompts", None)
    check.text("prompts", prompts, optional=True)
    if "backend" in fields:
        fields["backend"] = _backend(fields["backend"])
    return Row(place, base, fields, suites, list(map(_backend, backends)), prompts, backend)


def _backend(name: Any) -> Any:
    """`TensorRT-LLM` and `trtllm` are ours. Another package's name stays as it is."""
    return _BACKENDS.get(re.sub(r"[\s_-]", "", str(name).lower()), name)


def _suite(entry: Any) -> tuple[str, Mapping[str, Any]]:
    if isinstance(entry, str):
        entry = {entry: None}
    if not isinstance(entry, Mapping) or len(entry) != 1:
        raise ConfigError(f"a suite is {entry!r:.200}; write `name` or `name: {{setting: value}}`")
    ((name, settings),) = entry.items()
    if not isinstance(settings, Mapping | None):
        raise ConfigError(f"the settings of {name} are {settings!r:.200}; give a mapping")
    return _plain(name), freeze(_mapping(settings or {}, name, _plain))


def _plain(key: Any) -> str:
    return str(key).strip().lower().replace("-", "_")


def _mapping(
    value: Any, what: str, spell: Callable[[Any], str] = lambda key: field_name(_plain(key))
) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        given = "empty" if value is None else f"{value!r:.60}"
        raise ConfigError(f"{what} is {given}; give a mapping of keys to values")
    found: dict[str, Any] = {}
    for key, item in value.items():
        name = spell(key)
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
