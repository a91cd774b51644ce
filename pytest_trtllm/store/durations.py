"""Remembering how long each group of tests took.

The durations only guide the order of the next run, so failing to read or write them is no error.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ..core.errors import ConfigError
from .files import lock, write_atomically

FORMAT = 1
_FILE_NAME = "durations.json"


def read(cache: Path) -> dict[str, float]:
    """Return the seconds that each group of tests last took, or nothing if that cannot be read."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        stored = json.loads((cache / _FILE_NAME).read_text(encoding="utf-8"))
        return {group: float(seconds) for group, seconds in stored["durations"].items()}
    return {}


def update(cache: Path, measured: Mapping[str, float]) -> None:
    """Store the seconds that these groups of tests took, and keep those of all other groups."""
    with suppress(ConfigError), lock(cache / "locks" / "durations"):
        stored = {"format": FORMAT, "durations": {**read(cache), **measured}}
        write_atomically(cache / _FILE_NAME, json.dumps(stored, indent=1, sort_keys=True))
