"""How long each group of tests took last time. They only guide the order, so none may be fatal."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ..core.errors import ConfigError
from .files import lock, write_atomically

FORMAT = 1


def read(cache: Path) -> dict[str, float]:
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        stored = json.loads((cache / "durations.json").read_text(encoding="utf-8"))
        return {group: float(seconds) for group, seconds in stored["durations"].items()}
    return {}


def update(cache: Path, measured: Mapping[str, float]) -> None:
    with suppress(ConfigError), lock(cache / "locks" / "durations"):
        stored = {"format": FORMAT, "durations": {**read(cache), **measured}}
        write_atomically(cache / "durations.json", json.dumps(stored, indent=1, sort_keys=True))
