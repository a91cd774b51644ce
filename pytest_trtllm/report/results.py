"""A run's results, as results.json stores them."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..core.errors import ConfigError
from ..core.frozen import thaw
from ..core.verdict import PASSED, RECORDED, Result

FORMAT = 1
# A test that made no check of ours but whose own assertions held is "ran".
HARMLESS = (PASSED, RECORDED, "ran", "skipped", "waived")


@dataclass
class Run:
    """`planned` names every test of the whole selection, of which a shard runs a part.

    `loads` has an entry for each start of an engine, and `durations` the seconds of each group of
    tests that share one. A run that was cut short is not `complete`.
    """

    results: list[Result] = field(default_factory=list)
    planned: list[str] = field(default_factory=list)
    loads: list[dict[str, Any]] = field(default_factory=list)
    durations: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    complete: bool = False

    @property
    def compared_something(self) -> bool:
        return any(result.judged for result in self.results)

    @property
    def counts(self) -> Counter[str]:
        return Counter(result.status for result in self.results)

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, **plain(self)}, indent=1, ensure_ascii=False) + "\n"

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Run:
        if stored.get("format") != FORMAT:
            raise ConfigError(
                f"its format is {stored.get('format')!r}, and this release reads {FORMAT}; "
                "give a results.json, or upgrade pytest-trtllm"
            )
        try:
            fields = {name: stored[name] for name in cls.__dataclass_fields__}
            return cls(**{**fields, "results": [Result(**one) for one in stored["results"]]})
        except (KeyError, TypeError) as error:
            raise ConfigError(f"it is not a whole results.json ({error}); make it again") from None


def plain(value: Any) -> Any:
    """Only what strict JSON and xdist can carry."""
    value = thaw(value)
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    return value if isinstance(value, str | int | None) else str(value)
