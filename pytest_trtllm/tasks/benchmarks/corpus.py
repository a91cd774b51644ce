"""Turning a score of a whole corpus, such as BLEU, into samples that the paired gate can judge.

The items are dealt into parts, and each part becomes one sample. Its score is the jackknife's
pseudo-value, which reflects how the corpus's score changes when that part is left out.
"""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from ...core.llm import LLM
from ...core.statistics.scores import PlannedLook
from ..task import JudgeInputs
from .records import SamplesByIndex, ScoredSample
from .scored import ScoredTask

# Each part costs one more scoring of the corpus.
_MAX_PARTS = 64
# The function that gives a metric's points from the values of all items. None means their mean.
Total = Callable[[list[Any]], float] | None


class CorpusTask(ScoredTask):
    """A scored task whose metrics may need all outputs at once.

    `totals` has one entry for each metric. If it is empty, this is an ordinary scored task.
    Otherwise every item runs before any is scored, so there are no early looks.
    """

    totals: Sequence[Total] = ()

    def looks(self, inputs: JudgeInputs) -> list[PlannedLook]:
        """Return the points at which to judge: only the end, if the corpus is scored as a whole."""
        if self.totals:
            return [PlannedLook(len(inputs.reference.rows), inputs.alpha)]
        return super().looks(inputs)

    def measure(self, llm: LLM, inputs: JudgeInputs) -> SamplesByIndex:
        """Return the engine's scored samples. A corpus that is scored as a whole runs in full."""
        return self.run(llm) if self.totals else super().measure(llm, inputs)

    def samples_of_parts(
        self, values: Sequence[Sequence[Any]], tokens: Sequence[int]
    ) -> SamplesByIndex:
        """Deal the items into at most 64 parts, and return one scored sample for each part.

        A part's score is its jackknife pseudo-value, and its length is its items' mean length.
        `values[metric][item]` is what an item contributes to a metric, and `tokens` has each item's
        output length. If every metric is a plain mean, each item is a part of its own.
        """
        parts = min(len(self.items), _MAX_PARTS) if any(self.totals) else len(self.items)
        scores_by_metric = [
            _pseudo_values(metric_values, total, parts)
            for metric_values, total in zip(values, self.totals, strict=True)
        ]
        samples = {}
        for part, scores in enumerate(zip(*scores_by_metric, strict=True)):
            first, *others = self.items[part::parts]
            name = f"{first.id} and {len(others)} more" if others else first.id
            samples[part] = ScoredSample.rounded(name, scores, round(fmean(tokens[part::parts])))
        return samples


def _pseudo_values(values: Sequence[Any], total: Total, parts: int) -> list[float]:
    """Return a corpus metric's jackknife pseudo-value for each of `parts` parts of the items.

    Their mean is the metric on all `values`, and their spread gives its standard error. Item `i`
    belongs to part `i % parts`. A `total` of None means that the metric is the values' mean.
    """
    if total is None and parts == len(values):
        return list(values)
    total = total or fmean
    whole = total(list(values))
    leave_one_out = []
    for part in range(parts):
        rest = [value for index, value in enumerate(values) if index % parts != part]
        leave_one_out.append(total(rest) if rest else whole)
    mean = fmean(leave_one_out)
    return [whole + (parts - 1) * (mean - score) for score in leave_one_out]
