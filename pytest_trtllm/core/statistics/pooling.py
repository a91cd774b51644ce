"""The statistics of a check of an embedding model or a reranker."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from .record import Record


@dataclass(frozen=True, kw_only=True)
class StageError(Record):
    """How far one stage's outputs are from the oracle's.

    An embedding's error is its distance from the oracle's, as a share of that one's length. A
    score's error is in logits.

    Attributes:
        inputs: The number of outputs that were compared.
        error: Their mean error.
        floor: The mean of their noise floors, or of their baseline's errors where those are larger.
    """

    inputs: int
    error: float
    floor: float


@dataclass(frozen=True, kw_only=True)
class PoolingStats(Record):
    """The errors of each stage by its name, and the known `fault` that explains a failure."""

    MARKER = "stage_errors"

    stage_errors: Mapping[str, StageError]
    fault: str | None = None
