"""The statistics that the verdict of an audit stores."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .record import Record


@dataclass(frozen=True, kw_only=True)
class SuspectStats(Record):
    """A part of the model, or a known fault, that was fitted to the engine's errors.

    Attributes:
        kind: "head", "matrix", "expert", "damage", "channels", "FP8", "INT8" or "probe".
        place: "layer 12", "encoder layer 2" or "every layer".
        names: The part's name and those of any parts with the same effect, or the probe's name.
        size: For a head, matrix or expert, the gain minus 1. For a probe, a multiple of its size.
        margin: The half width of the size's confidence interval.
        share: The share of the variance of the engine's errors that it explains.
        t: How many standard errors its effect lies from zero.
        significant: Whether it significantly exceeds what a healthy run shows of it.
    """

    kind: str
    place: str
    names: Sequence[str]
    size: float
    margin: float
    share: float
    t: float
    significant: bool


@dataclass(frozen=True, kw_only=True)
class AuditFigures(Record):
    """What an audit measured.

    Attributes:
        level: The level of evidence, "top-k" or "chosen".
        drift: The mean drift of all steps.
        floor: The mean drift of the oracle's own run in the engine's precision.
        suspects: All that were fitted: faults first, and within those the highest share first.
        layers: For each layer, the highest estimated share of the errors that one part explains.
        visible: For "head", "matrix" and "expert", the smallest error in a gain that would have
            failed the check in the median one of those parts.
    """

    level: str
    requests: int
    tokens: int
    drift: float
    floor: float
    suspects: Sequence[SuspectStats]
    layers: Sequence[float]
    visible: Mapping[str, float]


@dataclass(frozen=True, kw_only=True)
class AuditStats(Record):
    """An audit's figures, under a key of their own."""

    MARKER = "audit"

    audit: AuditFigures
