"""The typed form of a scored task's references, baselines and measurements.

They contain ids, hashes and scores, and never a dataset's text.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...store.references import Reference
from ..task import BaselineCandidate, Recording

# The decimals to which scores are stored.
DECIMALS = 4


@dataclass(frozen=True)
class ScoredSample:
    """The result of one sample of a benchmark, which is one row of a reference or baseline.

    Attributes:
        id: The sample's name in its dataset.
        scores: One score for each of the task's metrics, in points.
        tokens: The length of the output.
        hash: A digest of the sample's prompt and expected answer. Only references have it.
    """

    id: str
    scores: Sequence[float]
    tokens: int
    hash: str | None = None

    @classmethod
    def rounded(cls, sample_id: str, scores: Iterable[float], tokens: int) -> ScoredSample:
        """Return a sample with its scores rounded as stored ones are, so that equal runs tie."""
        return cls(sample_id, tuple(round(float(score), DECIMALS) for score in scores), tokens)

    @classmethod
    def parse(cls, row: Mapping[str, Any]) -> ScoredSample:
        """Return the sample in one stored row of a reference or baseline."""
        return cls(row["id"], tuple(row["scores"]), row["tokens"], row.get("hash"))

    def to_row(self) -> dict[str, Any]:
        """Return the sample as the JSON object that a reference or baseline stores."""
        row = {"id": self.id, "scores": list(self.scores), "tokens": self.tokens}
        return row if self.hash is None else {**row, "hash": self.hash}


# The samples that have run, by their index among the task's items, in the order of that index.
SamplesByIndex = Mapping[int, ScoredSample]


def scores_of(samples: Iterable[ScoredSample], metric_index: int) -> list[float]:
    """Return each sample's score for one metric, given by its position in the task's metrics."""
    return [sample.scores[metric_index] for sample in samples]


@dataclass(frozen=True)
class ScoredReference:
    """The float32 oracle's scores on a task.

    Attributes:
        samples: One for each of the task's items, in their order.
        healthy_loss: The points of mean score that the oracle loses in each dtype. The key is the
            dtype for the first metric, and "DTYPE METRIC" for the others.
        source: What the samples are, in words.
    """

    samples: Sequence[ScoredSample]
    healthy_loss: Mapping[str, float]
    source: str

    @classmethod
    def parse(cls, stored: Reference) -> ScoredReference:
        """Return the typed content of a scored task's stored reference."""
        samples = [ScoredSample.parse(row) for row in stored.rows]
        return cls(samples, stored.facts["healthy_loss"], stored.facts.get("source", ""))

    def to_recording(self) -> Recording:
        """Return the reference as the JSON rows and facts that are stored."""
        rows = [sample.to_row() for sample in self.samples]
        return Recording(rows, {"healthy_loss": self.healthy_loss, "source": self.source})


@dataclass(frozen=True)
class ScoredBaseline:
    """An engine's accepted scores on a task, one sample for each item.

    `guided` says whether it used guided decoding, and is None for tasks that never do.
    """

    samples: Sequence[ScoredSample]
    guided: bool | None = None

    @classmethod
    def parse(cls, stored: Reference) -> ScoredBaseline:
        """Return the typed content of a scored task's stored baseline."""
        return cls([ScoredSample.parse(row) for row in stored.rows], stored.facts.get("guided"))

    def to_candidate(self) -> BaselineCandidate:
        """Return the baseline as the JSON rows and facts that accepting it would store."""
        facts = {} if self.guided is None else {"guided": self.guided}
        return BaselineCandidate([sample.to_row() for sample in self.samples], facts)


@dataclass(frozen=True)
class ScoresToJudge:
    """An engine's scores so far, beside the reference's and the baseline's, if there is one."""

    engine: SamplesByIndex
    reference: ScoredReference
    baseline: ScoredBaseline | None

    @property
    def expected(self) -> Sequence[ScoredSample]:
        """Return the samples to compare the engine with: the baseline's, else the reference's."""
        return (self.baseline or self.reference).samples
