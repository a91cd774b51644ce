"""Estimating how much requests' drifts scatter from all the stages of a workload together.

A stage of eight requests knows that scatter so poorly that its limit would lie far above its
margin. The other stages' requests have the same kind of prompt and the same engine, so they help to
estimate it, as the groups of an analysis of variance do. Each stage keeps its own mean.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ...core.statistics.drift import Spread
from .comparison import StageComparison
from .plan import Stage
from .steps import mean


def with_pooled_spread(
    comparison: StageComparison,
    stage: Stage,
    stages: Sequence[Stage],
    first_tries: Mapping[str, StageComparison],
) -> StageComparison:
    """Return a stage's comparison with the spread of the whole workload, if that knows more.

    A request that several stages send counts once, as an engine may round it alike each time.
    """
    if not (stage.control or comparison.is_control) or not _scatters_evenly(comparison):
        return comparison
    others = [(other, first_tries[other.name]) for other in stages if other.name != stage.name]
    counted: set[int] = set()
    groups = []
    for source, its_comparison in ((stage, comparison), *others):
        indices, log_ratios = source.indices, its_comparison.log_ratios("decode")
        by_index = {indices[place]: value for place, value in log_ratios.items()}
        groups.append([value for index, value in by_index.items() if index not in counted])
        counted.update(by_index)
    if len(groups[0]) < 2 or all(len(group) < 2 for group in groups[1:]):
        return comparison
    return replace(comparison, spread=_pooled([group for group in groups if group]))


def _scatters_evenly(comparison: StageComparison) -> bool:
    """Return whether a healthy engine's requests scatter about alike in every stage.

    They do not where a few of them have a routing flip, or against a baseline or tokens alone.
    """
    may_flip = comparison.is_moe or any(step.routing_allowance for step in comparison.steps)
    return comparison.has_steady_floors and not may_flip


def _pooled(groups: Sequence[Sequence[float]]) -> Spread:
    """Return the standard deviation of the values around the mean of their own group."""
    squares = sum((value - mean(group)) ** 2 for group in groups for value in group)
    freedom = sum(len(group) - 1 for group in groups)
    return Spread(round(math.sqrt(squares / freedom), 5), freedom)
