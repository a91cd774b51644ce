"""What a gate concludes, and the record of it that reports are made from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from . import validation as check
from .frozen import FrozenMap, freeze

PASSED = "passed"
REGRESSION = "regression"
INCONCLUSIVE = "inconclusive"
RECORDED = "recorded"

# A finding is of one of the first three kinds above, or of these.
HARD_FAILURE = "hard failure"
NEEDS_BASELINE = "needs a baseline"
NEEDS_REASON = "needs a reason"
ACCEPTED = "accepted"
CAUSE = "likely cause"
NOTE = "note"
ADVICE = "next step"
NOTICE = "notice"


@dataclass(frozen=True)
class Finding:
    """What one rule found. A note only adds details and data; a notice is shown on a pass too.

    `part` is the stage that it is about, `gate` its own where that is not the task's, and `repeat`
    names more measuring, which could settle it. `shown` has `measured` and `limit` in words.
    """

    summary: str
    details: Sequence[str] = ()
    kind: str = NOTE
    rule: str = ""
    part: str = ""
    measured: float | None = None
    limit: float | None = None
    data: Mapping[str, Any] = field(default_factory=FrozenMap)
    gate: str = ""
    repeat: str | None = None
    shown: Sequence[str] = ()


@dataclass(frozen=True)
class Verdict:
    """`measured` and `limit` are in the gate's own unit; `data` holds the numbers behind them."""

    status: str
    gate: str
    summary: str
    measured: float | None = None
    limit: float | None = None
    details: Sequence[str] = ()
    data: Mapping[str, Any] = field(default_factory=FrozenMap)

    def __post_init__(self) -> None:
        check.one_of("status", self.status, (PASSED, REGRESSION, INCONCLUSIVE, RECORDED))
        object.__setattr__(self, "details", tuple(self.details))
        object.__setattr__(self, "data", freeze(self.data))

    def __str__(self) -> str:
        return "\n  ".join((f"{self.gate}: {self.summary}", *self.details))


@dataclass(frozen=True, kw_only=True)
class Result:
    """One row of a report: a verdict, or the reason why a test reached none.

    `status` is a verdict's, an error's (see errors.py), "skipped", "waived" or "failed".
    `case` names a configured test in the same way wherever it is collected.
    """

    status: str
    test: str = ""
    case: str = ""
    model: str = ""
    configuration: str = ""
    task: str = ""
    gate: str = ""
    backend: str = ""
    device: str = ""
    summary: str = ""
    details: Sequence[str] = ()
    measured: float | None = None
    limit: float | None = None
    tokens: int = 0
    seconds: float = 0.0
    data: Mapping[str, Any] = field(default_factory=FrozenMap)
    provenance: Mapping[str, Any] = field(default_factory=FrozenMap)

    @property
    def judged(self) -> bool:
        """Whether an engine's output was held against something, or stored to be."""
        return self.status in (PASSED, REGRESSION, RECORDED)
