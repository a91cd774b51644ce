"""A run's results, as results.json stores them."""

from __future__ import annotations

import json
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

from ..core.errors import ConfigError
from ..core.frozen import plain
from ..core.verdict import PASSED, RAN, RECORDED, Result
from .upgrade import FORMAT, upgrade

# The statuses that do not fail a run. A test "ran" if it made no accuracy check and its own
# assertions passed.
NON_FAILING_STATUSES = (PASSED, RECORDED, RAN, "skipped", "waived")
# This note marks a stored run that may succeed without comparing anything, such as an empty shard.
NOTHING_REQUIRED_NOTE = "Nothing was compared, and nothing had to be."
_encode_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode


@dataclass
class RunResults:
    """The results of one pytest run, or of several jobs merged into one.

    Attributes:
        planned: The name of every test in the whole selection, of which a shard runs a part.
        loads: An entry for each start of an engine.
        durations: The seconds taken by each group of tests that share an engine.
        notes: Lines about the run as a whole, which every report shows.
        started: The time at which the run began, in UTC.
        limits: The limits under which the results were judged again, or empty if they were not.
        complete: False while the run is going, and if it was cut short or lacks some jobs.
    """

    # pydantic checks each field of a stored run, and of its results, against its annotation.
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
    def starting(cls) -> RunResults:
        """Return an incomplete run without results, whose start time is now."""
        return cls(started=time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime()))

    @property
    def compared_something(self) -> bool:
        """Whether any check passed, found a regression or recorded a reference or baseline.

        A test that applied its own assertions to generated text counts too. Passed export checks
        count only if the run has no other results, as a sound export does not make up for engines
        that were all skipped.
        """
        other_results = [
            result
            for result in self.results
            if not (result.gate.startswith("export") and result.status == PASSED)
        ]
        results = other_results or self.results
        return any(
            result.judged or result.passed_own_assertions or result.failed_own_assertions
            for result in results
        )

    @property
    def has_failing_result(self) -> bool:
        """Whether any result fails the run, as a regression, an error or an inconclusive check."""
        return any(result.status not in NON_FAILING_STATUSES for result in self.results)

    @property
    def shown_notes(self) -> list[str]:
        """The notes that reports print, which are all but `NOTHING_REQUIRED_NOTE`."""
        return [note for note in self.notes if note != NOTHING_REQUIRED_NOTE]

    @property
    def absent_tests(self) -> set[str]:
        """The planned tests that have no result here, as when other shards run them."""
        return set(self.planned) - {result.case for result in self.results}

    @property
    def empty(self) -> bool:
        """Whether the run was required to compare something, and compared nothing."""
        return not self.compared_something and NOTHING_REQUIRED_NOTE not in self.notes

    @property
    def failed(self) -> bool:
        """Whether the run is incomplete, has a failing result, or wrongly compared nothing."""
        return not self.complete or self.empty or self.has_failing_result

    def end(self, status: int, *, must_compare: bool) -> int:
        """Reconcile the run with pytest's exit status, and return the status to exit with.

        That is 0 exactly if the run has not failed. If pytest failed for another cause, a failed
        result is added. Without `must_compare`, a run that compared nothing may succeed.
        """
        if self.empty and not must_compare:
            self.notes.append(NOTHING_REQUIRED_NOTE)
        if status and not self.failed:
            reason = f"it exited with {status:d} for a cause outside these checks; see its log"
            self.results.append(Result(status="failed", test="pytest", summary=reason))
        return status or int(self.failed)

    @property
    def counts(self) -> Counter[str]:
        """The number of results that have each status."""
        return Counter(result.status for result in self.results)

    def to_json(self) -> str:
        """Return the text of the run's results.json."""
        return _format_json({"format": FORMAT, **plain(self)}, "\n") + "\n"

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> RunResults:
        """Build a run from the parsed contents of a results.json of this or any earlier release.

        Raises ConfigError if the format is unknown or a field is missing. Types are not checked.
        """
        current = upgrade(stored)
        try:
            values = {run_field.name: current[run_field.name] for run_field in fields(cls)}
            values["results"] = [Result(**result) for result in current["results"]]
            return cls(**values)
        except (KeyError, TypeError) as error:
            raise ConfigError(f"it is not a whole results.json ({error}); make it again") from None


def _format_json(value: Any, line_start: str) -> str:
    """Return JSON text with each key on its own line, but each list of numbers on a single line.

    `line_start` is a newline and the current indentation. `json.dumps(indent=...)` would give every
    number a line, and most of a results.json is numbers.
    """
    inner_start = f"{line_start} "
    if value and isinstance(value, dict):
        members = (
            f"{inner_start}{_encode_json(key)}: {_format_json(item, inner_start)}"
            for key, item in value.items()
        )
        return f"{{{','.join(members)}{line_start}}}"
    if value and isinstance(value, list) and isinstance(value[0], dict):
        items = (inner_start + _format_json(item, inner_start) for item in value)
        return f"[{','.join(items)}{line_start}]"
    return _encode_json(value)
