"""A run's results, as results.json stores them."""

from __future__ import annotations

import json
import math
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, ClassVar

from ..core.errors import ConfigError
from ..core.verdict import PASSED, RECORDED, Result

FORMAT = 2
# A test that made no check of ours but whose own assertions held is "ran".
HARMLESS = (PASSED, RECORDED, "ran", "skipped", "waived")
# The note of a run that may end well without comparing anything.
NOT_ASKED = "Nothing was compared, and nothing had to be."
_encoded = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode


@dataclass
class Run:
    """`planned` names every test of the whole selection, of which a shard runs a part.

    `loads` has an entry for each start of an engine, and `durations` the seconds of each group of
    tests that share one. A run that was cut short is not `complete`. `limits` are those under
    which the results were judged again, if they were.
    """

    # pydantic holds each field of a stored run, and of its results, to its annotation.
    __pydantic_config__: ClassVar = {
        "strict": True,
        "revalidate_instances": "always",
        "allow_inf_nan": False,
    }

    results: list[Result] = field(default_factory=list)
    planned: list[str] = field(default_factory=list)
    loads: list[dict[str, Any]] = field(default_factory=list)
    durations: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    started: str = ""
    limits: dict[str, Any] = field(default_factory=dict)
    complete: bool = False

    @classmethod
    def starting(cls) -> Run:
        return cls(started=time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime()))

    @property
    def compared_something(self) -> bool:
        """A sound export does not make up for engines that were all skipped."""
        engines = [r for r in self.results if not r.gate.startswith("export") or r.status != PASSED]
        return any(result.judged for result in engines or self.results)

    @property
    def troubled(self) -> bool:
        return any(result.status not in HARMLESS for result in self.results)

    @property
    def empty(self) -> bool:
        """Whether it had to compare something, and did not."""
        return not self.compared_something and NOT_ASKED not in self.notes

    @property
    def failed(self) -> bool:
        return not self.complete or self.empty or self.troubled

    def end(self, status: int, *, must_compare: bool) -> int:
        """From pytest's exit status, the one to use. It is 0 exactly if the run has not failed."""
        if self.empty and not must_compare:
            self.notes.append(NOT_ASKED)
        if status and not self.failed:
            why = f"it exited with {status:d} for a cause outside these checks; see its log"
            self.results.append(Result(status="failed", test="pytest", summary=why))
        return status or int(self.failed)

    @property
    def counts(self) -> Counter[str]:
        return Counter(result.status for result in self.results)

    def to_json(self) -> str:
        return _dumped({"format": FORMAT, **vars(self)}, "\n") + "\n"

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Run:
        """A format is also read by every later release, which converts it here."""
        if stored.get("format") not in range(1, FORMAT + 1):
            raise ConfigError(
                f"its format is {stored.get('format')!r}, and this release reads up to {FORMAT}; "
                "give a results.json, or upgrade pytest-trtllm"
            )
        try:
            given = {entry.name: stored[entry.name] for entry in fields(cls)}
            return cls(**{**given, "results": [Result(**one) for one in stored["results"]]})
        except (KeyError, TypeError) as error:
            raise ConfigError(f"it is not a whole results.json ({error}); make it again") from None


def plain(value: Any) -> Any:
    """Only what strict JSON and xdist can carry."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, str | int | None):
        return value
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if is_dataclass(value):
        value = vars(value)
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    return str(value)


def _dumped(value: Any, margin: str) -> str:
    """A key or an object a line, but any other list on one: most of the file is their numbers."""
    inner = f"{margin} "
    if isinstance(value, Result):
        value = vars(value)
    if value and isinstance(value, Mapping):
        lines = (
            f"{inner}{_encoded(str(key))}: {_dumped(one, inner)}" for key, one in value.items()
        )
        return f"{{{','.join(lines)}{margin}}}"
    if value and isinstance(value, list | tuple) and isinstance(value[0], Result | Mapping):
        return f"[{','.join(inner + _dumped(one, inner) for one in value)}{margin}]"
    try:
        return _encoded(value)
    except (TypeError, ValueError):
        return _encoded(plain(value))
