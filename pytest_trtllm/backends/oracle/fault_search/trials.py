"""Running the model, with a fault planted, along the tokens that an engine generated."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ....core.errors import Unsupported
from ....core.generation import Logprobs
from ...transformers import anatomy
from ...transformers.batch import Row
from ...transformers.engine import Engine
from .. import reading
from ..probes import AppliedProbes
from .candidates import Change
from .misfit import Array, Observed

# The most of a step's reported tokens that are compared.
_TOP_K = 5
# Nearer to certainty, a reported logprob has too few digits for its log-odds.
_HIGHEST_LOGPROB = -1e-3
# Servers report a token that they have masked with a logprob below this, such as -9999.
_LOWEST_LOGPROB = -90.0


@dataclass(frozen=True)
class ReportedRow:
    """A teacher-forced row, and what the engine reported at those of its steps that are usable.

    `steps` has their indices. `tokens` and `is_reported` have a row for each of them and five
    columns, and `values` has the engine's values in the same shape.
    """

    row: Row
    steps: Any
    tokens: Any
    is_reported: Any
    values: Array

    @classmethod
    def of(cls, row: Row, path: Sequence[int], logprobs: Sequence[Logprobs]) -> ReportedRow | None:
        """Return the row along `path` with the engine's logprobs, or None if none are usable."""
        usable = {
            index: top
            for index, step in enumerate(logprobs[: len(path)])
            if (top := _usable_logprobs(step))
        }
        if not usable:
            return None
        tokens = torch.zeros(len(usable), _TOP_K, dtype=torch.long)
        reported = torch.full(tokens.shape, torch.nan, dtype=torch.float64)
        for place, top in enumerate(usable.values()):
            tokens[place, : len(top)] = torch.tensor(list(top))
            reported[place, : len(top)] = reported.new_tensor(list(top.values()))
        is_reported = ~reported.isnan()
        log_odds = reported[:, 0] - torch.log(-torch.expm1(reported[:, 0]))
        values = _comparable(reported, log_odds, is_reported)
        forced_row = reading.teacher_forced(row, path[: max(usable) + 1])
        return cls(forced_row, torch.tensor(list(usable)), tokens, is_reported, values)

    @property
    def length(self) -> int:
        """The number of tokens that one pass over this row reads."""
        return reading.padded_size([self.row])

    def values_of(self, logits: Any) -> Array:
        """Return the model's values at the usable steps, from its [steps, vocabulary] logits."""
        steps, tokens = self.steps.to(logits.device), self.tokens.to(logits.device)
        top = logits[steps[:, None], tokens]
        log_odds = top[:, 0]
        if not self.is_reported[:, 1].all():
            log_odds = log_odds - logits[steps].scatter(1, tokens[:, :1], -torch.inf).logsumexp(1)
        return _comparable(top.cpu().double(), log_odds.cpu().double(), self.is_reported)


def _usable_logprobs(step: Logprobs) -> dict[int, float]:
    """Return the highest finite logprobs of a step, or none if they say nothing of its logits."""
    finite = [token for token, logprob in step.items() if _LOWEST_LOGPROB < logprob < math.inf]
    top = sorted(finite, key=step.__getitem__, reverse=True)[:_TOP_K]
    if len(top) == 1 and step[top[0]] > _HIGHEST_LOGPROB:
        return {}
    return {token: step[token] for token in top}


def _comparable(top: Any, log_odds: Any, is_reported: Any) -> Array:
    """Return each step's reported columns of `top` about their mean, or a lone one's log-odds."""
    counts = is_reported.sum(1, keepdim=True)
    centred = top - top.where(is_reported, 0).sum(1, keepdim=True) / counts
    return centred.where(counts > 1, log_odds[:, None]).where(is_reported, 0).numpy()


class Deadline:
    """The time by which the search must end, which is so many `seconds` from now."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._end = time.monotonic() + seconds

    def require(self, seconds: float = 0.0) -> None:
        """Raise Unsupported unless so many more seconds are left."""
        if time.monotonic() + seconds > self._end:
            raise Unsupported(
                f"it would take over {self.seconds:g} s; allow more with --trtllm-search-timeout"
            )


class Trials:
    """Runs the model over some of an engine's rows, which are `observed`, with one fault a time."""

    def __init__(self, engine: Engine, rows: Sequence[ReportedRow], deadline: Deadline) -> None:
        self.rows = rows
        self._engine = engine
        self._deadline = deadline
        self._batches = reading.batches(engine, [reported.row for reported in rows], passes=2)
        self._index_of = {id(reported.row): index for index, reported in enumerate(rows)}
        is_recurrent = anatomy.is_recurrent(engine.model)
        self._logits_of = reading.in_one_pass if is_recurrent else reading.in_two_passes
        counts = np.concatenate([reported.is_reported.sum(1).numpy() for reported in rows])
        self.observed = Observed(
            values=np.concatenate([reported.values for reported in rows]),
            requests=np.repeat(range(len(rows)), [len(reported.steps) for reported in rows]),
            freedom=np.maximum(counts - 1, 1),
        )

    @property
    def tokens(self) -> int:
        """The number of tokens that one run reads."""
        return sum(reported.length for reported in self.rows)

    def original(self, change: Change) -> float | None:
        """Return the model's value of what a fault changes, or None if it has no such thing."""
        self._engine.adapters.use([reported.row.request.adapter for reported in self.rows])
        with AppliedProbes(self._engine, ()) as probes:
            return probes.apply(change.name, change.setting)

    @torch.no_grad()
    def run(self, change: Change | None = None) -> Array:
        """Return the model's values with a fault planted, or as it is. Any NaN becomes zero."""
        values: list[Array] = [None] * len(self.rows)
        for batch in self._batches:
            self._deadline.require()
            with AppliedProbes(self._engine, [len(row.tokens) for row in batch]) as probes:
                if change:
                    probes.apply(change.name, change.setting)
                for row, logits in zip(batch, self._logits_of(self._engine, batch), strict=True):
                    index = self._index_of[id(row)]
                    values[index] = self.rows[index].values_of(logits)
        return np.nan_to_num(np.concatenate(values), posinf=0, neginf=0)
