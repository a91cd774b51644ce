"""What a check concludes: its rules' findings, its verdict, and the result that reports show."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from . import validation as check
from .frozen import FrozenMap, freeze

# The statuses of a verdict.
PASSED = "passed"
REGRESSION = "regression"
INCONCLUSIVE = "inconclusive"
RECORDED = "recorded"

# The status of a test that passed without making a check, and the two summaries that it may have.
RAN = "ran"
OWN_ASSERTIONS = "own assertions only"
NO_TOKENS = "generated no token"

# The kinds of finding are the first three statuses, and the following.
# A regression that can never be accepted as a baseline, such as NaN.
HARD_FAILURE = "hard failure"
# Inconclusive until a baseline is accepted.
NEEDS_BASELINE = "needs a baseline"
# Inconclusive, and accepting the run as a baseline requires --trtllm-accept-reason.
NEEDS_REASON = "needs a reason"
# The run was stored as a baseline.
ACCEPTED = "accepted"
# These four never change the status. The first three add to the verdict's details or data, and a
# notice is shown in the reports even if the check passes.
CAUSE = "likely cause"
NOTE = "note"
ADVICE = "next step"
NOTICE = "notice"


@dataclass(frozen=True)
class Finding:
    """What one rule found. `gates.rules.decide` makes a verdict of a check's findings.

    Attributes:
        summary: One line that states the finding.
        details: Further lines with the evidence.
        kind: One of the kinds above, which determines the effect on the verdict's status.
        rule: The name of the rule.
        part: The stage that the finding is about, or "" for the whole check.
        measured: The value that the rule tested, in the gate's unit.
        limit: The value at which the rule fails, in the same unit.
        data: Statistics for the verdict to keep, from a record in `core.statistics`.
        gate: The gate to name in the verdict, if that is not the task's own.
        shown: `measured` and `limit` as the table prints them, or empty.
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
    shown: Sequence[str] = ()


@dataclass(frozen=True)
class Verdict:
    """The outcome of one check: passed, recorded, regression or inconclusive, with the evidence.

    `gate` names the set of rules that decided it. `measured` and `limit` are in that gate's unit.
    `data` has the statistics behind them, which the records in `core.statistics` parse.
    """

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
    """One row of a report: a check's verdict, or the reason why a test reached none.

    Attributes:
        status: A verdict's status, an error's (see errors.py), "skipped", "waived", or for a test
            that made no check "ran" or "failed".
        test: The pytest node id.
        case: A name of the test that is the same wherever it is collected.
        configuration: The short name of the engine's dtype, layout and options.
        task: The name under which the task's reference is stored.
        gate: The verdict's gate, or "" if the test reached no verdict.
        tokens: How many tokens the engine generated or scored for the check. For a test without a
            check, it counts only those that were generated.
        provenance: The versions, options and hardware that the check ran with.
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
        """Whether the check passed, found a regression, or recorded a reference or baseline."""
        return self.status in (PASSED, REGRESSION, RECORDED)

    @property
    def passed_own_assertions(self) -> bool:
        """Whether the test made no check, but had an engine generate something, and passed."""
        return self.status == RAN and self.summary == OWN_ASSERTIONS

    @property
    def failed_own_assertions(self) -> bool:
        """Whether the test had an engine generate something, and then failed by its own code."""
        return self.status == "failed" and bool(self.backend)
