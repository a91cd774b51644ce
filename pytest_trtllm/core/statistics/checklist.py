"""The statistics of a check that tests several separate properties."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from .record import Record


@dataclass(frozen=True, kw_only=True)
class ChecklistStats(Record):
    """The status of each property by name: "held", "broken" or "not checked"."""

    MARKER = "parts"

    parts: Mapping[str, str]
