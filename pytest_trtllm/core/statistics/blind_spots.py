"""What a check that passed could not have seen."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .record import Record


class BlindSpot(NamedTuple):
    """A kind of `fault` that would have passed, and the `remedy` that would show it."""

    fault: str
    remedy: str


@dataclass(frozen=True, kw_only=True)
class BlindSpots(Record):
    """A passed check's blind spots, in groups.

    A check has a group only if it can say something about it. A fault is a blind spot of a whole
    run if every check that has its group lists it.
    """

    MARKER = "unseen"

    unseen: Mapping[str, Sequence[BlindSpot]]
