"""What the process that ran a test sends to the reporter, on the test's pytest report."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..core.frozen import plain
from ..core.verdict import Result


@dataclass(frozen=True, kw_only=True)
class Message:
    """The results of one phase of a test. It travels as plain JSON values, as xdist requires.

    `position` is the test's place in the reports, and `group` names the tests that share its
    engine. `loads` are the engine starts since the last message. `error` is the status of an error
    of ours that is not a regression. Only a process's first message has `planned`, the names of all
    tests before sharding, and `notes` on the run.
    """

    is_accuracy_test: bool
    is_empty_shard: bool
    position: int
    group: str
    results: Sequence[Result]
    loads: Sequence[dict[str, Any]]
    error: str | None = None
    planned: list[str] | None = None
    notes: Sequence[str] = ()

    def attach_to(self, report: Any) -> None:
        """Store this message on a pytest report, where xdist will carry it to the controller."""
        report.trtllm = plain(self)

    @classmethod
    def of(cls, report: Any) -> Message | None:
        """Return the message on a pytest report, or None if the report is not of our tests."""
        fields = getattr(report, "trtllm", None)
        if not fields:
            return None
        results = [Result(**result) for result in fields["results"]]
        return cls(**{**fields, "results": results})
