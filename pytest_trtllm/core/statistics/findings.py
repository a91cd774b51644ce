"""What a verdict of any gate stores about how it was decided."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from .record import Record


@dataclass(frozen=True, kw_only=True)
class StoredFinding(Record):
    """The fields of a `Finding` that are needed to decide its verdict again."""

    rule: str
    kind: str
    part: str
    summary: str


@dataclass(frozen=True, kw_only=True)
class VerdictFindings(Record):
    """The findings behind a verdict.

    Attributes:
        findings: Every finding that bears on the status, except passes.
        accepting: True if the run was asked to accept a baseline.
        findings_incomplete: True if the run stopped applying rules once the check had failed, so
            that `findings` may lack some.
    """

    MARKER = "findings"

    findings: Sequence[StoredFinding]
    accepting: bool | None = None
    findings_incomplete: bool | None = None


@dataclass(frozen=True, kw_only=True)
class ReportTexts(Record):
    """The texts that reports take from the data of any result, with or without a verdict.

    Attributes:
        notices: The lines that are shown even for a pass, or None if there are none.
        shown: The measured value and its limit as the table prints them, or empty.
        rule: The name of the rule that kept the check from passing, or None.
        evidence: A drift check's level of evidence, as in `DriftStats`, or None for other checks.
        rerun: The command that runs a failed test again, or None.
    """

    notices: Sequence[str] | None = None
    shown: Sequence[str] = ()
    rule: str | None = None
    evidence: str | None = None
    rerun: str | None = None
