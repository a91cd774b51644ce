"""Compares two runs on benchmark scores, text similarity, an export's cost and checklists."""

from __future__ import annotations

import math
from statistics import fmean

from ...core.statistics.checklist import ChecklistStats
from ...core.statistics.export import ExportCostStats
from ...core.statistics.record import DamagedStatistics
from ...core.statistics.scores import AggregateStats, MetricScores, PairedStats
from ...core.statistics.similarity import SimilarityStats
from ...core.verdict import Result
from ...gates import checklist, paired
from ...gates.intervals import centre_lower_bound
from .metric import MARGIN, Difference, Figure, RunMetric, increases, pair_by_name

# The points that a smooth score may lose, which is 0.1% of a perplexity.
_ALLOWED_SMOOTH_LOSS = 0.1
_ALLOWED_SIMILARITY_LOSS = 0.02
# In nats a token. A few passages give a noisy perplexity, and an 8-bit export has almost no KL.
_PERPLEXITY_SLACK = 0.02
_KL_SLACK = 1e-3


def _score_figure(result: Result) -> Figure:
    """Return the mean of a paired check's first metric, as a percentage or a perplexity."""
    stats = PairedStats.from_data(result.data)
    metric = paired.Metric(**stats.metric.to_data())
    return Figure(metric.title, metric.value(stats.means[metric.name]))


def _scores_by_metric(result: Result) -> dict[str, MetricScores]:
    """Return the per-sample scores of each judged metric of a paired check, by metric name."""
    stats = PairedStats.from_data(result.data)
    return {scores.metric.name: scores for scores in (stats, *stats.others)}


def _compare_scores(old: Result, new: Result, alpha: float) -> Difference:
    """Compare every metric that both runs scored, and return one that is worse, or the first."""
    before, after = _scores_by_metric(old), _scores_by_metric(new)
    names = [name for name in after if name in before]
    differences = [_compare_metric(before[name], after[name], alpha / len(names)) for name in names]
    compared = [difference for difference in differences if difference.worse is not None]
    if not compared:
        return Difference(None, "their samples or metrics differ")
    return next((difference for difference in compared if difference.worse), compared[0])


def _compare_metric(old: MetricScores, new: MetricScores, alpha: float) -> Difference:
    """Test whether one metric dropped significantly on the samples that both runs reached.

    A run that fails stops early, so it may have scored fewer.
    """
    before, after = pair_by_name(old.names, old.after, new.names, new.after)
    if not before or old.metric != new.metric or old.samples != new.samples:
        return Difference(None, "their samples differ")
    drop_bound = paired.drop_lower_bound(
        before, after, alpha, binary=paired.is_binary(before, after)
    )
    metric = paired.Metric(**new.metric.to_data())
    change = f"{metric.spelled(fmean(before))} -> {metric.spelled(fmean(after))}"
    allowed = _ALLOWED_SMOOTH_LOSS if metric.smooth else 0
    return Difference(drop_bound > allowed, f"{metric.title} {change}, on {len(after):,} samples")


def _similarity_figure(result: Result) -> Figure:
    """Return the mean similarity of the generated texts to the expected ones."""
    return Figure("similarity", fmean(SimilarityStats.from_data(result.data).ratios))


def _compare_similarity(old: Result, new: Result, alpha: float) -> Difference:
    """Test whether similarity dropped significantly on the prompts that both runs have."""
    old_stats, new_stats = SimilarityStats.from_data(old.data), SimilarityStats.from_data(new.data)
    before, after = pair_by_name(
        old_stats.names, old_stats.ratios, new_stats.names, new_stats.ratios
    )
    if not before:
        return Difference(None, "their prompts differ")
    loss_bound = centre_lower_bound(increases(after, before), alpha)
    text = f"similarity {fmean(before):.2f} -> {fmean(after):.2f}, on {len(after)} texts"
    return Difference(loss_bound > _ALLOWED_SIMILARITY_LOSS, text)


def _cost_figure(result: Result) -> Figure:
    """Return the perplexity of a quantised export."""
    return Figure("perplexity", ExportCostStats.from_data(result.data).after)


def _compare_cost(old: Result, new: Result, _alpha: float) -> Difference:
    """Test whether the later export loses more perplexity or KL to its original than the earlier.

    Both were measured on the same text, so there is no sampling noise to allow for.
    """
    old_cost, new_cost = ExportCostStats.from_data(old.data), ExportCostStats.from_data(new.data)
    if old_cost.tokens != new_cost.tokens:
        return Difference(None, "the costs were measured on different texts")
    old_loss = math.log(old_cost.after / old_cost.before)
    new_loss = math.log(new_cost.after / new_cost.before)
    is_worse = (
        new_loss > MARGIN * max(old_loss, 0) + _PERPLEXITY_SLACK
        or new_cost.kl > MARGIN * old_cost.kl + _KL_SLACK
    )
    text = (
        f"quantisation's cost in perplexity {math.expm1(old_loss):+.1%} -> "
        f"{math.expm1(new_loss):+.1%}, KL {old_cost.kl:.3g} -> {new_cost.kl:.3g} nats"
    )
    return Difference(is_worse, text)


def _aggregate_figure(result: Result) -> Figure:
    """Return the overall score of an aggregate check, to plot in its history."""
    return Figure("score", _aggregate_score(result))


def _aggregate_score(result: Result) -> float:
    """Return the overall score of an aggregate check, or raise DamagedStatistics without one."""
    if result.measured is None:
        raise DamagedStatistics("the result has no score")
    return result.measured


def _compare_aggregate(old: Result, new: Result, _alpha: float) -> Difference:
    """Test whether the score lost more, since the earlier run, than TensorRT-LLM's test allows.

    A paired test is not possible, as an aggregate check stores no single sample's score.
    """
    old_stats, new_stats = AggregateStats.from_data(old.data), AggregateStats.from_data(new.data)
    if old_stats.num_samples != new_stats.num_samples or new.limit is None:
        return Difference(None, "their samples differ")
    before, after = _aggregate_score(old), _aggregate_score(new)
    loss = before - after if new_stats.higher_is_better else after - before
    allowed = abs(new_stats.reference - new.limit)
    return Difference(loss > allowed, f"score {before:.2f} -> {after:.2f}")


def _passed_parts(result: Result) -> list[str]:
    """Return the names of the parts of a checklist that were tested and found correct."""
    parts = ChecklistStats.from_data(result.data).parts
    return [name for name, status in parts.items() if status == checklist.HELD]


def _checklist_figure(result: Result) -> Figure:
    """Return how many parts of a checklist were tested and found correct."""
    return Figure("parts that passed", len(_passed_parts(result)))


def _compare_checklist(old: Result, new: Result, _alpha: float) -> Difference:
    """Name the parts that passed before and no longer do. It is worse if one is now broken."""
    before, after = _passed_parts(old), _passed_parts(new)
    statuses = ChecklistStats.from_data(new.data).parts
    lost = {name: statuses.get(name, "left out") for name in before if name not in after}
    text = f"{len(before)} -> {len(after)} parts passed"
    text += "".join(f"; {name} is now {status}" for name, status in lost.items())
    return Difference(checklist.BROKEN in lost.values(), text)


SCORES = RunMetric((PairedStats,), _score_figure, _compare_scores)
SIMILARITY = RunMetric((SimilarityStats,), _similarity_figure, _compare_similarity)
EXPORT_COST = RunMetric((ExportCostStats,), _cost_figure, _compare_cost)
AGGREGATE = RunMetric((AggregateStats,), _aggregate_figure, _compare_aggregate)
CHECKLIST = RunMetric((ChecklistStats,), _checklist_figure, _compare_checklist)
