"""The sequential test of a scored task: the order of its samples, and judging look by look."""

from __future__ import annotations

import random
from collections.abc import Sequence

from ...core.statistics.scores import MetricScores, PairedStats
from ...core.verdict import Finding
from ...gates import paired
from ...gates.paired import Budget, Metric
from ...gates.rules import fails

# A damaged results.json may claim any number.
_MAX_SAMPLES = 10_000_000


def run_order(count: int) -> list[int]:
    """Return the indices of a task's `count` items in the fixed order in which they are run.

    They are shuffled if there are enough for an early look, which needs a fair sample. Files are
    often sorted by subject or length.
    """
    order = list(range(count))
    if len(paired.plan_looks(count, 1)) > 1:
        random.Random(0).shuffle(order)
    return order


def judge_in_turn(stats: PairedStats, budget: Budget = None) -> list[Finding] | None:
    """Return the findings of the first planned look that fails, or else those of the last look.

    Return None if the samples that have run end before either. Any judged metric can fail a look
    or leave the user's budget unresolved, but only the first can otherwise make it inconclusive. A
    `budget` replaces those in the statistics.
    """
    order = run_order(min(stats.samples, _MAX_SAMPLES))
    samples_run = len(stats.after)
    # The statistics list the samples that ran in the order of the task's items.
    positions = {index: position for position, index in enumerate(sorted(order[:samples_run]))}
    findings = None
    for size, alpha in stats.looks:
        if size > samples_run:
            return None
        seen = sorted(positions[index] for index in order[:size])
        findings = _judge_metric(stats, seen, alpha, budget)
        for other_metric in stats.others:
            other_findings = _judge_metric(other_metric, seen, alpha, budget)
            if fails(other_findings) or other_findings[0].rule == "budget-unresolved":
                findings += other_findings
        if fails(findings):
            break
    return findings


def _judge_metric(
    scores: MetricScores, seen: Sequence[int], alpha: float, budget: Budget
) -> list[Finding]:
    """Return the paired gate's findings on one metric, for the samples at the positions `seen`.

    A `budget` replaces the one in `scores`, unless it is None.
    """
    metric = Metric(scores.metric.name, scores.metric.worst, scores.metric.smooth)
    token_counts = [
        side for side in (scores.tokens_before, scores.tokens_after) if side is not None
    ]
    look = paired.Look(
        before=[scores.before[position] for position in seen],
        after=[scores.after[position] for position in seen],
        metric=metric,
        budget=scores.budget if budget is None else metric.allowed(budget, scores.score),
        is_users_budget=scores.is_users_budget or budget is not None,
        compared_with=scores.compared_with,
        alpha=alpha,
        names=[scores.names[position] for position in seen],
        lengths=[[side[position] for position in seen] for side in token_counts],
    )
    return paired.judge(look)
