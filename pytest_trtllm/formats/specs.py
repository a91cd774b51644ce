"""From the keys of a config row, a marker or the command line to an LLMSpec."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..core import validation as check
from ..core.errors import ConfigError
from ..core.spec import LLMSpec
from .text import read_yaml

FIELDS = frozenset(field.name for field in dataclasses.fields(LLMSpec))


def build_spec(fields: Mapping[str, Any], base: Path) -> LLMSpec:
    """Relative paths are taken from `base`, the folder of the file that names them."""
    check.known_keys(fields, FIELDS)
    if "model" not in fields:
        raise ConfigError("no model is named; give a path, a hub id or a folder under the root")
    values = dict(fields)
    for name in ("model", "checkpoint"):
        if isinstance(values.get(name), str | os.PathLike):
            values[name] = _anchored(os.fspath(values[name]), base)
    if isinstance(values.get("options"), str | os.PathLike):
        values["options"] = read_yaml(base / values["options"]) or {}
    return LLMSpec(**values)


def _anchored(name: str, base: Path) -> str:
    """A path made absolute. Any other name is left for the models root and the hub."""
    path = base / Path(name).expanduser()
    if name.startswith((".", "/", "~")) or (name and (path / "config.json").is_file()):
        return os.path.normpath(path)
    return name
