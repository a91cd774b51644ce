"""What a check that passed could not have seen."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .record import Record


class BlindSpot(NamedTuple):
    """A `subject` in which a fault would have passed, and the `suite` that tests it.

    The suite is None for a fault that the engine's rounding hides, which no suite would show.
    """

    subject: str
    suite: str | None = None


@dataclass(frozen=True, kw_only=True)
class BlindSpots(Record):
    """A passed check's blind spots, in groups.

    A check has a group only if it can say something about it. A fault is a blind spot of a whole
    run if every check that has its group lists it.
    """

    MARKER = "unseen"

    unseen: Mapping[str, Sequence[BlindSpot]]
