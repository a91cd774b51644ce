"""From the keys of a config row, a marker or the command line to an LLMSpec."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ..core import validation as check
from ..core.errors import ConfigError
from ..core.spec import LLMSpec, short_name
from .llm_options import SPELLINGS, Settings, checked_field, for_engine_flow, split_options
from .optimum import is_optimum, optimum_options
from .text import naming, read_yaml_frozen

FIELDS = frozenset(field.name for field in dataclasses.fields(LLMSpec)) - {"server_id"}
_SPELLINGS = {**SPELLINGS, "extra_llm_api_options": "options"}


def field_name(key: Any) -> Any:
    """The spec's field that a key stands for, however it is spelled; else the key itself."""
    plain = str(key).strip().lower().replace("-", "_")
    return plain if plain in FIELDS else _SPELLINGS.get(plain, key)


def check_key(name: Any, known: Collection[str] = FIELDS) -> None:
    check.one_of("key", name, known, _SPELLINGS)


def build_spec(fields: Mapping[str, Any], base: Path) -> LLMSpec:
    """Relative paths are taken from `base`, the folder of the file that names them."""
    row = _row(fields, base)
    source, lifted, options = _options(row.values.pop("options", {}), base)
    world_size = lifted.values.pop("world_size", None)
    if "model" in lifted.values and "model" in row.values:
        _check_same_model(row.values, lifted.values.pop("model"), source)
    for name, value in lifted.values.items():
        row.put(name, value, f"{lifted.keys[name]} in {source}")
    if "model" not in row.values:
        raise ConfigError("no model is named; give a path, a hub id or a folder under the root")
    engine = row.values.get("flow") == "engine"
    spec = LLMSpec(**row.values, options=for_engine_flow(options) if engine else options)
    if world_size not in (None, spec.world_size):
        raise ConfigError(
            f"{source} asks for {world_size} GPUs (world_size), but tp={spec.tp} x pp={spec.pp} "
            f"is {spec.world_size}; make them agree"
        )
    return spec


def _row(fields: Mapping[str, Any], base: Path) -> Settings:
    row = Settings()
    for key, value in fields.items():
        name = field_name(key)
        check_key(name)
        if value is None:
            continue
        if name in ("model", "checkpoint") and isinstance(value, str | os.PathLike):
            value = _anchored(os.fspath(value), base)
        # The options may yet be a file's name.
        row.put(name, value if name == "options" else checked_field(name, value, key), key)
    return row


def _options(given: Any, base: Path) -> tuple[str, Settings, dict[str, Any]]:
    """Where the options come from, the spec's fields among them, and the rest."""
    source = "options"
    if isinstance(given, str | os.PathLike):
        path = base / os.path.expanduser(given)  # noqa: PTH111 - Path's raises for an unknown user
        source, base, given = str(path), path.parent, read_yaml_frozen(path)
    if not isinstance(given, Mapping | None):
        raise ConfigError(f"{source} holds {given!r:.60}; give a mapping of LLM options")
    options = given or {}
    with naming(source):
        if is_optimum(options):
            options = optimum_options(options, base, source)
        lifted, rest = split_options(options)
    if "model" in lifted.values:
        lifted.values["model"] = _anchored(lifted.values["model"], base)
    return source, lifted, rest


def _check_same_model(row: Mapping[str, Any], named: str, source: str) -> None:
    """A local copy of a hub model has the same last name."""
    ours = [str(row[name]) for name in ("model", "checkpoint") if name in row]
    if short_name(named).lower() not in (short_name(one).lower() for one in ours):
        raise ConfigError(
            f"{source} is for the model {named!r}, but the row names {' and '.join(ours)}; "
            f"to judge it against {row['model']}'s references, set checkpoint: {named}"
        )


def _anchored(name: str, base: Path) -> str:
    """A path made absolute. Any other name is left for the models root and the hub."""
    path = base / os.path.expanduser(name)  # noqa: PTH111 - as above
    configs = ("config.json", "decoder/config.json")
    local = name and any(os.path.isfile(path / config) for config in configs)  # noqa: PTH113
    return os.path.normpath(path) if local or name.startswith((".", "/", "~")) else name
