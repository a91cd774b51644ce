"""What a drift task says about its plan: its stages, its cache block size and what it covered."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ...core.generation import Request

if TYPE_CHECKING:
    from .workload import Workload


@dataclass(frozen=True)
class Stage:
    """A part of a task's requests that is sent, and then judged, separately from the others.

    So a fault in one stage is not diluted by the others, and a request that two stages send is
    never counted as two pieces of evidence. The only stage of a simple task is named "".

    Each of `batches` has the indices of requests that are submitted together, and finishes before
    the next begins. The first `prefilled_steps` tokens of the oracle's output are appended to each
    prompt. `background_load` has requests that only fill the KV cache, and are not judged.
    `diagnosis`, in the form "where: likely causes", is reported if this stage fails while a stage
    without a diagnosis passes. `control` names the stage that shows how far this engine drifts on
    its plainest path, and so sets this stage's margin. A stage without `tests_decoder` leaves the
    probes and the crossing of cache blocks to another.
    """

    name: str
    batches: Sequence[Sequence[int]]
    prefilled_steps: int = 0
    diagnosis: str = ""
    background_load: Sequence[Request] = ()
    control: str | None = None
    tests_decoder: bool = True

    @property
    def indices(self) -> list[int]:
        """The indices of this stage's requests in the task, in the order of submission."""
        return [index for batch in self.batches for index in batch]


@dataclass(frozen=True)
class Coverage:
    """Whether a run reached the situation that its task is meant to test, such as eviction.

    `notes` say what was and was not reached. `missed` is the reason why the check is inconclusive,
    and is None or empty if enough was reached for a pass.
    """

    notes: Sequence[str] = ()
    missed: str | None = None


@dataclass(frozen=True)
class BlockPlan:
    """The KV cache block size that a task was planned for, and what to do about larger blocks.

    `block_size` is in tokens. Given a larger size, `workload_for` returns a new plan for it, and
    `advice_for` says how the user can record a reference for it. `coverage_rule` names the rule
    that finds the stored plan too short for such blocks. Unless `always_refit` is set, the new
    plan is only run if that rule found something. It is also run to cross a `recurrent_chunk` that
    is longer than `block_size`.
    """

    block_size: int
    workload_for: Callable[[int], Workload]
    advice_for: Callable[[int], str]
    coverage_rule: str
    always_refit: bool
    recurrent_chunk: int = 0

    def size_for(self, tokens_per_block: int) -> int:
        """Return the length to plan for: one of the engine's blocks, or enough to hold a chunk."""
        return tokens_per_block * max(1, math.ceil(self.recurrent_chunk / tokens_per_block))
