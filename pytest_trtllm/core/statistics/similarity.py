"""The statistics of a check that compares generated texts with expected ones."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .record import DamagedStatistics, Record, require_same_length


class TextMeasure(NamedTuple):
    """All that is needed to judge an expected and a generated text at any threshold.

    Attributes:
        whole: The similarity of the whole texts, from 0 to 1.
        size: The length of the expected text, in characters.
        has_keywords: Whether the sample has keywords and the generated text contains them all.
        head: The similarity up to the near-tie at which the texts diverge, or None without one.
        head_size: The length of the expected text before that near-tie, in characters.
        blank: Whether both texts are empty and there are no keywords.
    """

    whole: float
    size: int
    has_keywords: bool
    head: float | None
    head_size: int
    blank: bool


@dataclass(frozen=True, kw_only=True)
class TextPair(Record):
    """The start of one sample's expected and generated texts, for the report to show."""

    name: str = ""
    similarity: float | None = None
    expected: str
    actual: str = ""


@dataclass(frozen=True, kw_only=True)
class SimilarityStats(Record):
    """How similar each generated text is to the expected one.

    Attributes:
        ratios: Each sample's similarity, from 0 to 1.
        compared: The share of the expected characters that could be compared.
        names: Each sample's name.
        measures: For each sample, a measure for every expected text that it may match.
        samples: The few least similar pairs of texts that are safe to show.
    """

    MARKER = "measures"

    ratios: Sequence[float]
    compared: float
    names: Sequence[str]
    measures: Sequence[Sequence[TextMeasure]]
    samples: Sequence[TextPair]

    def validate(self) -> None:
        """Raise DamagedStatistics unless every sample has a name, a ratio and a measure."""
        require_same_length(names=self.names, ratios=self.ratios, measures=self.measures)
        if not all(self.measures):
            raise DamagedStatistics("a sample has no measures")
