"""The gate for a check that is made of independent sub-checks, which reports call its parts.

The `text`, `sampler` and `chat` suites use it. One broken sub-check is a regression, and a required
one that could not be exercised makes the check inconclusive.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from ..core import validation as check
from ..core.errors import ConfigError
from ..core.statistics.checklist import ChecklistStats
from ..core.verdict import INCONCLUSIVE, PASSED, REGRESSION, Finding
from .rules import Rule, apply, with_cells

# The statuses of a sub-check, as results.json stores them: passed, failed, and not exercised.
HELD = "held"
BROKEN = "broken"
UNCHECKED = "not checked"
# How reports say each.
_WORDS = {HELD: "passed", BROKEN: "broken", UNCHECKED: "not checked"}


@dataclass(frozen=True)
class SubCheck:
    """The result of one sub-check: its status, and a `note` that says what was seen.

    It passes only if the engine was in a situation in which it could have failed. It is not
    `required` if the model itself never gets into that situation.
    """

    status: str
    note: str
    required: bool = True


class _Named(Protocol):
    """A sample of an engine's output that messages can refer to by name."""

    @property
    def name(self) -> str:
        """Return the words by which a message refers to this sample."""


_Sample = TypeVar("_Sample", bound=_Named)
# What a test says of one sample: a phrase that describes its fault, True if it passed, or False if
# it did not exercise the behaviour.
SampleResult = str | bool


def tally(
    test: Callable[[_Sample], SampleResult],
    samples: Iterable[_Sample],
    *,
    if_passed: str,
    if_unchecked: str,
) -> SubCheck:
    """Run a test on each sample, and combine the results into one sub-check.

    The first faulty sample fails it. Otherwise it passes if any sample exercised the behaviour,
    with the note `if_passed`, in which "{}" stands for their number. If none did, it is unchecked,
    with the note `if_unchecked`.
    """
    exercised = 0
    for sample in samples:
        result = test(sample)
        if isinstance(result, str):
            return SubCheck(BROKEN, f"{sample.name} {result}")
        if result:
            exercised += 1
    if not exercised:
        return SubCheck(UNCHECKED, if_unchecked)
    return SubCheck(HELD, if_passed.format(exercised))


def checked_leave_out(names: Any, known: Collection[str]) -> Sequence[str]:
    """Return the setting `leave_out`; raise ConfigError unless it is a list of `known` names."""
    if not isinstance(names, list | tuple):
        raise ConfigError(f"leave_out is {names!r}; give a list of parts")
    check.known_keys(names, known, "part")
    return names


def _names_with_status(parts: Mapping[str, SubCheck], status: str) -> list[str]:
    """Return the names of the sub-checks that have this status, in order."""
    return [name for name, part in parts.items() if part.status == status]


def _broken(parts: Mapping[str, SubCheck]) -> Finding | None:
    """Return a finding that names the failed sub-checks and explains the first, if any failed."""
    names = _names_with_status(parts, BROKEN)
    if not names:
        return None
    summary = f"broken: {', '.join(names)}; {parts[names[0]].note}"
    return with_cells(summary, f"{len(names)} of {len(parts)} parts broken", "0")


def _unchecked(parts: Mapping[str, SubCheck]) -> Finding | None:
    """Return a finding that names the required sub-checks that were not exercised, if any."""
    names = [name for name in _names_with_status(parts, UNCHECKED) if parts[name].required]
    if not names:
        return None
    listed = ", ".join(names)
    advice = f"to go without, give the suite the setting leave_out: [{listed}]"
    measured = f"{len(names)} of {len(parts)} parts not checked"
    return with_cells(f"not checked: {listed}; {advice}", measured, "0")


def _passed(parts: Mapping[str, SubCheck]) -> str | None:
    """Return how many sub-checks passed and which were unchecked, or None if none passed."""
    if not _names_with_status(parts, HELD):
        return None
    if unchecked := _names_with_status(parts, UNCHECKED):
        return f"{_describe_count(parts)}; not checked: {', '.join(unchecked)}"
    return _describe_count(parts)


def _describe_count(parts: Mapping[str, SubCheck]) -> str:
    """Return a phrase that says how many of the sub-checks passed."""
    return f"{len(_names_with_status(parts, HELD))} of {len(parts)} parts passed"


RULES = (
    Rule("broken", REGRESSION, _broken, "A part is broken", final=True),
    Rule("unchecked", INCONCLUSIVE, _unchecked, "A required part could not be checked"),
    Rule("held", PASSED, _passed, "A part has passed"),
)


def judge(all_parts: Mapping[str, SubCheck], leave_out: Sequence[str] = ()) -> list[Finding]:
    """Return the findings on the sub-checks that are not in `leave_out`, and a note of each."""
    parts = {name: part for name, part in all_parts.items() if name not in leave_out}
    # The summary already explains the first broken one.
    other_broken = _names_with_status(parts, BROKEN)[1:]
    listed = *other_broken, *_names_with_status(parts, UNCHECKED), *_names_with_status(parts, HELD)
    lines = [f"{name} {_WORDS[parts[name].status]}: {parts[name].note}" for name in listed]
    if leave_out:
        lines.append(f"left out: {', '.join(leave_out)}")
    stats = ChecklistStats(parts={name: part.status for name, part in parts.items()})
    shown = _describe_count(parts), "-"
    if unchecked := len(_names_with_status(parts, UNCHECKED)):
        # "10 of 12 parts passed" would read as two failures in a row that passed.
        shown = f"{len(_names_with_status(parts, HELD))} passed, {unchecked} not checked", "-"
    return [*apply(RULES, parts), Finding("", lines, data=stats.to_data(), shown=shown)]
