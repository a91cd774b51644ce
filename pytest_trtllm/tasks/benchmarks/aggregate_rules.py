"""The aggregate gate: TensorRT-LLM's own hypothesis test of one score against one stored number."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from statistics import NormalDist

from ...core.statistics.scores import AggregateStats
from ...core.verdict import HARD_FAILURE, INCONCLUSIVE, PASSED, REGRESSION, Finding
from ...gates.paired import GROSS_LOSS
from ...gates.rules import Rule

_normal_quantile = NormalDist().inv_cdf


@dataclass(frozen=True)
class Hypothesis:
    """The parameters of TensorRT-LLM's one-sided z-test for one benchmark.

    `alpha` is the probability of a false alarm, and `beta` that of missing a change of `theta`.
    `sigma` is the assumed standard deviation of one sample's score.
    """

    alpha: float
    sigma: float
    num_samples: int
    higher_is_better: bool = True
    beta: float = 0.2

    @property
    def _standard_error(self) -> float:
        """Return the standard error of the difference between two independent runs' mean scores."""
        return math.sqrt(2 * self.sigma**2 / self.num_samples)

    @property
    def theta(self) -> float:
        """Return the smallest change of the score that is detected with probability 1 - `beta`."""
        return -(_normal_quantile(self.alpha) + _normal_quantile(self.beta)) * self._standard_error

    def threshold(self, reference: float) -> float:
        """Return the worst mean score that still passes, given the reference file's score."""
        margin = -_normal_quantile(self.alpha) * self._standard_error
        return reference - margin if self.higher_is_better else reference + margin


# By the name of the reference file. An entry in it may override any field.
HYPOTHESES = {
    "cnn_dailymail": Hypothesis(0.002, 11.06, 512),
    "gpqa_diamond": Hypothesis(0.05, 50, 198),
    "gsm8k": Hypothesis(0.05, 50, 1319),
    "humaneval": Hypothesis(0.002, 15.08, 164),
    "json_mode_eval": Hypothesis(0.05, 50, 100),
    "longbench_v2": Hypothesis(0.05, 50, 215),
    "mmlu": Hypothesis(0.05, 50, 4096),
    "mmmu": Hypothesis(0.05, 50, 900),
    "passkey_retrieval_64k": Hypothesis(0.5, 0, 20),
    "passkey_retrieval_128k": Hypothesis(0.5, 0, 20),
    "SlimPajama-6B": Hypothesis(0.01, 4.48, 86, higher_is_better=False),
    "voxpopuli": Hypothesis(0.05, 50, 32, higher_is_better=False),
    "zero_scrolls": Hypothesis(0.002, 6.97, 80),
}


def unfailable(reference: float, hypothesis: Hypothesis) -> str | None:
    """Return a message if no score could miss the threshold for this reference score, else None.

    No score is below 0, so a placeholder such as `accuracy: 0` would pass anything.
    """
    threshold = hypothesis.threshold(reference)
    if threshold > 0 or not hypothesis.higher_is_better:
        return None
    return (
        f"the reference is {reference:g} and its threshold {threshold:.3f}, which no score could "
        "miss; put a measured score in the file, or raise num_samples"
    )


@dataclass(frozen=True)
class AggregateScore:
    """An engine's mean score (`value`) on the metric `name`, beside the reference file's."""

    name: str
    value: float
    reference: float
    hypothesis: Hypothesis

    @property
    def threshold(self) -> float:
        """Return the worst mean score that still passes."""
        return self.hypothesis.threshold(self.reference)

    def finding(self) -> Finding:
        """Return a finding with both scores, the threshold and the smallest detectable change."""
        hypothesis, threshold = self.hypothesis, self.threshold
        summary = (
            f"{self.name} is {self.value:.3f}, and {self.reference:.3f} in the file: it must be at "
            f"{'least' if hypothesis.higher_is_better else 'most'} {threshold:.3f}; the smallest "
            f"detectable change is {hypothesis.theta:.3f}"
        )
        stats = AggregateStats(reference=self.reference, theta=hypothesis.theta, **vars(hypothesis))
        shown = f"{self.name} {self.reference:.2f} -> {self.value:.2f}", f"{threshold:.2f}"
        return Finding(
            summary, measured=self.value, limit=threshold, data=stats.to_data(), shown=shown
        )


def _not_finite(score: AggregateScore) -> str | None:
    """Return a message if the engine's score is NaN or infinite, and else None."""
    return None if math.isfinite(score.value) else f"{score.name} is not finite"


def _unfailable(score: AggregateScore) -> str | None:
    """Return a message if the threshold is so low that no score could miss it, and else None."""
    return unfailable(score.reference, score.hypothesis)


def _beyond(score: AggregateScore) -> Finding | None:
    """Return a finding if the engine's score is worse than the threshold, and else None."""
    if score.hypothesis.higher_is_better:
        is_worse = score.value < score.threshold
    else:
        is_worse = score.value > score.threshold
    return score.finding() if is_worse else None


def _gross(score: AggregateScore) -> Finding | None:
    """Return a finding if the score is under half the reference, or double where lower is better.

    This rule follows the test of the threshold, so it finds a loss that a loose threshold let pass.
    """
    lower, higher = score.value, score.reference
    if not score.hypothesis.higher_is_better:
        lower, higher = higher, lower
    if lower >= (1 - GROSS_LOSS) * higher:
        return None
    finding = score.finding()
    advice = "a loss of half the score is within that threshold, so raise num_samples"
    return replace(finding, summary=f"{finding.summary}; {advice}")


RULES = (
    Rule("not-finite", HARD_FAILURE, _not_finite, "The score is NaN or infinite"),
    Rule("unfailable", INCONCLUSIVE, _unfailable, "No score could miss the threshold", final=True),
    Rule("beyond", REGRESSION, _beyond, "The score is beyond the threshold", final=True),
    Rule("loose", INCONCLUSIVE, _gross, "Half the score is lost, within the threshold", final=True),
    Rule("within-threshold", PASSED, AggregateScore.finding, "No rule above found anything"),
)
