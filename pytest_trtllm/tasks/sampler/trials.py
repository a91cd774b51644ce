"""One set of sampling settings, and whether an engine's tokens are what it should give."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ...core.sampling import SamplingConfig
from ...gates import frequencies
from ...gates.checklist import BROKEN, HELD, UNCHECKED, Part
from ...gates.frequencies import Distribution, Draw
from ..task import Rows
from .expected_distributions import Step

# An ignored setting must be at least this likely to give a forbidden token for a trial to count.
_POWER = 0.95


@dataclass(frozen=True)
class Outcome:
    """What was generated for the prompt of the trial's row number `row`."""

    row: int
    tokens: Sequence[int]


class Trial:
    """`rows` are the stored distributions, one a prompt."""

    def __init__(
        self, sampling: SamplingConfig, rows: Rows, slack: float, texts: Mapping[int, str]
    ) -> None:
        self.texts = texts
        self.sampling = sampling
        self.rows = rows
        self.slack = slack
        top_k = 1 if sampling.greedy else sampling.top_k
        self._steps: dict[tuple[int, ...], tuple[Step, Distribution]] = {
            (index, *step["after"]): (
                step,
                Distribution(step["logprobs"], slack, top_k, sampling.top_p),
            )
            for index, row in enumerate(rows)
            for step in row["steps"]
        }

    def _known(self, outcome: Outcome) -> Iterator[tuple[Step, Distribution, int]]:
        """Each token's step and rank, for as long as the oracle's distributions are stored."""
        for position, token in enumerate(outcome.tokens):
            if (key := (outcome.row, *outcome.tokens[:position])) not in self._steps:
                return
            step, source = self._steps[key]
            yield step, source, [*step["ids"], token].index(token)

    def leaves_the_best(self, outcome: Outcome) -> bool:
        return any(rank for _, _, rank in self._known(outcome))

    def part(self, outcomes: Sequence[Outcome], alpha: float) -> Part:
        draws, if_ignored = [], []
        for outcome in outcomes:
            if not outcome.tokens:
                return Part(BROKEN, "an output is empty")
            for position, (step, source, rank) in enumerate(self._known(outcome)):
                if not source.allows(rank):
                    return Part(BROKEN, self._forbidden(outcome, position, step, rank))
                draws.append(Draw(source, [at == rank for at in range(len(step["ids"]) + 1)]))
                rest = max(0.0, 1 - sum(step["ignored"]))
                if_ignored.append(Draw(source, [*step["ignored"], rest]))
        if not self.sampling.greedy and (odd := frequencies.misfit(draws, alpha)):
            return Part(
                BROKEN,
                f"{odd.count:.0f} of {len(draws)} draws were among the model's likeliest "
                f"{odd.cut}, where {odd.low:.0f} to {odd.high:.0f} were to be expected",
            )
        seen = f"{len(draws)} tokens fit the model's distributions within {self.slack:.2f} nats"
        if self._would_fail(if_ignored, alpha):
            return Part(HELD, seen)
        return Part(UNCHECKED, f"{seen}, but so would those of an engine that ignores it")

    def _would_fail(self, draws: Sequence[Draw], alpha: float) -> bool:
        if math.prod(1 - min(draw.forbidden, 1) for draw in draws) < 1 - _POWER:
            return True
        return not self.sampling.greedy and frequencies.misfit(draws, alpha) is not None

    def _forbidden(self, outcome: Outcome, position: int, step: Step, rank: int) -> str:
        def spelled(tokens: Sequence[int]) -> str:
            return repr("".join(map(self.texts.__getitem__, tokens)))

        read = (*self.rows[outcome.row]["prompt"][-12:], *outcome.tokens[:position])
        place = f"rank {rank + 1}" if rank < len(step["ids"]) else f"a rank beyond {rank}"
        return (
            f"after {spelled(read)}, position {position} is {spelled([outcome.tokens[position]])}, "
            f"which has {place} and cannot be chosen; the best is {spelled(step['ids'][:1])}"
        )
