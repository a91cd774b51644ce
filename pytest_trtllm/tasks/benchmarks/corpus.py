"""Scores that need the whole corpus, such as BLEU, as rows that the paired gate can judge."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from ...core.llm import LLM
from ..task import JudgeInputs
from .scored import ScoredTask, row

# Each costs one scoring of the corpus.
PARTS = 64
# A metric's points, from what each sample gave for it. None stands for their mean.
Total = Callable[[list[Any]], float] | None


class CorpusTask(ScoredTask):
    """If it has `totals`, one a metric, all its samples run before any is scored."""

    totals: Sequence[Total] = ()

    def looks(self, inputs: JudgeInputs) -> list[tuple[int, float]]:
        return (
            [(len(inputs.reference.rows), inputs.alpha)] if self.totals else super().looks(inputs)
        )

    def measure(self, llm: LLM, inputs: JudgeInputs) -> Any:  # type: ignore[override]
        return self.run(llm) if self.totals else super().measure(llm, inputs)

    def pooled(self, values: Sequence[Sequence[Any]], tokens: Sequence[int]) -> dict[int, Any]:
        """`values` are by metric, then by item. Each row is of a part of the items."""
        count = min(len(self.items), PARTS) if any(self.totals) else len(self.items)
        columns = [_shares(*pair, count) for pair in zip(values, self.totals, strict=True)]
        rows = {}
        for at, scores in enumerate(zip(*columns, strict=True)):
            first, *others = self.items[at::count]
            name = first.id + f" and {len(others)} more" * bool(others)
            rows[at] = row(name, scores, round(fmean(tokens[at::count])))
        return rows


def _shares(values: Sequence[Any], total: Total, count: int) -> list[float]:
    """The jackknife's pseudo-values: their mean is the total, and their spread gives its error."""
    if total is None and count == len(values):
        return list(values)
    whole = (total := total or fmean)(list(values))
    parts = ([v for at, v in enumerate(values) if at % count != out] for out in range(count))
    without = [total(part) if part else whole for part in parts]
    return [whole + (count - 1) * (fmean(without) - one) for one in without]
