"""The statistics of the checks that score an engine on a benchmark."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .record import DamagedStatistics, Record, require_same_length


class PlannedLook(NamedTuple):
    """A point of the sequential test: how many samples it sees, and its false-alarm probability."""

    samples: int
    alpha: float


@dataclass(frozen=True, kw_only=True)
class MetricDefinition(Record):
    """The stored form of `gates.paired.Metric`, which explains the fields."""

    name: str
    worst: float = 0.0
    smooth: bool = False


@dataclass(frozen=True, kw_only=True)
class MetricScores(Record):
    """One metric's score on each sample that ran, in points, where higher is better.

    Attributes:
        names: The id of each sample that ran. A check that fails early has not run them all.
        before: Each sample's score in the baseline, or in the reference if there is no baseline.
        after: Each sample's score on the engine.
        tokens_before: Each sample's output length before, or None if lengths are not compared.
        tokens_after: Each sample's output length on the engine, or None likewise.
        samples: How many samples the task has in all.
        score: The mean score before, over all samples.
        budget: The points by which the mean score may drop.
        is_users_budget: Whether the user set the budget, which makes it the limit of a pass.
        compared_with: Whose scores `before` are: the "baseline" or the "original" model.
    """

    names: Sequence[str]
    before: Sequence[float]
    after: Sequence[float]
    tokens_before: Sequence[int] | None = None
    tokens_after: Sequence[int] | None = None
    samples: int
    score: float
    budget: float
    is_users_budget: bool = False
    compared_with: str = "before"
    looks: Sequence[PlannedLook]
    metric: MetricDefinition

    def validate(self) -> None:
        """Raise DamagedStatistics unless each list has an item per sample, and looks are valid."""
        require_same_length(
            names=self.names,
            before=self.before,
            after=self.after,
            tokens_before=self.tokens_before,
            tokens_after=self.tokens_after,
        )
        if (self.tokens_before is None) != (self.tokens_after is None):
            raise DamagedStatistics("only one of tokens_before and tokens_after is stored")
        for look in self.looks:
            if look.samples < 0 or not 0 <= look.alpha <= 1:
                raise DamagedStatistics(f"{list(look)} is no count of samples and a probability")
        if len(self.after) > self.samples:
            raise DamagedStatistics(f"there are {len(self.after)} scores of {self.samples} samples")


@dataclass(frozen=True, kw_only=True)
class PairedStats(MetricScores):
    """The scores of a paired check. The inherited fields are those of the task's first metric.

    Attributes:
        means: The engine's mean score for each metric by name, judged or not.
        others: The scores of the further metrics that are judged.
    """

    MARKER = "metric"

    means: Mapping[str, float]
    others: Sequence[MetricScores] = ()

    def validate(self) -> None:
        """Raise DamagedStatistics unless all metrics cover one set of samples and have a mean."""
        super().validate()
        for other in self.others:
            require_same_length(after=self.after, others=other.after)
        if self.metric.name not in self.means:
            raise DamagedStatistics(f"means lacks the metric {self.metric.name!r:.40}")


@dataclass(frozen=True, kw_only=True)
class AggregateStats(Record):
    """The parameters of TensorRT-LLM's test of one score. The score is the verdict's `measured`.

    Attributes:
        reference: The score in the accuracy reference file.
        theta: The smallest change that the test is likely to detect.
        alpha: The false-alarm probability.
        sigma: The standard deviation of one sample's score.
        beta: The probability of missing a change of `theta`.
    """

    MARKER = "theta"

    reference: float
    theta: float
    alpha: float
    sigma: float
    num_samples: int
    higher_is_better: bool
    beta: float
