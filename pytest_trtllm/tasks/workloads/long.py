"""The `long` workload: prompts just under, at and over each limit of the model and options."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated

from ...core import validation as check
from ...core.errors import ConfigError
from ...core.llm import EngineInfo
from ...core.validation import Checked
from .. import length_boundaries
from ..drift.comparison import StageComparison
from ..drift.plan import Coverage, Stage
from ..drift.steps import ratio
from ..drift.workload import Workload, has_room
from ..filler import Item
from ..length_boundaries import Limit
from ..task import Context, JudgeInputs, Task, at_least
from .unbroken import UnbrokenDecode

MAX_LENGTH = 32768
# The default number of steps of the unbroken decode.
DECODE = 512
_STEPS = 24
# The prompts' lengths, relative to an edge. The first crosses it in the midst of decoding.
_OFFSETS = (-8, -1, 0, 1)
_MINIMUM_LENGTH = 4 * _STEPS


@dataclass(eq=False)
class Long(Workload, Checked):
    """Checks drift on prompts around each length at which the engine changes its behaviour.

    `max_length` caps a prompt together with its output, in tokens.
    """

    name = "long"
    probed = True
    of_length = True

    max_length: Annotated[int, at_least(_MINIMUM_LENGTH)] = MAX_LENGTH

    def prepare(self, context: Context) -> None:
        """Plan prompts around each edge, and at each quarter of the longest that fits."""
        self.edges = length_boundaries.edges(context.deployment)
        self.ceiling = length_boundaries.ceiling(context.deployment)
        room = length_boundaries.room(context.deployment, self.max_length)
        if room < _MINIMUM_LENGTH:
            raise ConfigError(
                f"{self.ceiling} leaves no room for long prompts; raise it, or leave the long "
                "suite out"
            )
        longest = room - _STEPS
        lengths = {edge.tokens + offset for edge in self.edges for offset in _OFFSETS}
        lengths |= {longest // 4, longest // 2, longest * 3 // 4, longest}
        self.items = [
            Item(f"long {length}", length, _STEPS)
            for length in sorted(lengths)
            if 0 < length <= longest
        ]

    def stages(self, info: EngineInfo, inputs: JudgeInputs) -> list[Stage]:
        """Return one stage, "limits", which sends all the prompts in one batch."""
        return [Stage("limits", [range(len(self.items))])]

    def coverage(
        self, info: EngineInfo, comparisons: Mapping[str, StageComparison], inputs: JudgeInputs
    ) -> Coverage:
        """Return which length limits the run reached, and its drift by prompt length.

        The run cannot pass if it reached none, or stopped short of an edge that it had room for.
        """
        steps_by_length = {
            item.length: request.steps
            for item, request in zip(self.items, comparisons["limits"].requests, strict=True)
            if request.steps
        }
        lengths = list(steps_by_length)
        edges = [*self.edges, *self._unplanned_edges(info, lengths)]
        if not info.block_size_known:
            edges = [edge for edge in edges if edge.must_cross]
        reached, unreached = self._split_by_reached(edges, lengths)

        furthest = max(
            (length + len(steps) for length, steps in steps_by_length.items()), default=0
        )
        notes = [f"compared up to position {furthest}; reached {_listed(reached)}"]
        if unreached:
            notes.append(f"Not reached: {_listed(unreached)}. {self._advice(info)}")
        ratios = []
        for length, steps in steps_by_length.items():
            if counted := [step for step in steps if step.counts]:
                ratios.append(f"{length} {ratio(counted):.1f}x")
        if ratios:
            notes.append(f"by prompt length: {', '.join(ratios)}")

        missed = self._missed_edges(info, edges, max(lengths, default=0))
        if not missed and not reached:
            missed = f"no limit was reached. {self._advice(info)}"
        return Coverage(notes, missed)

    def _split_by_reached(
        self, edges: Sequence[Limit], lengths: Sequence[int]
    ) -> tuple[list[Limit], list[Limit]]:
        """Return the limits that prompts of these lengths reached, and those that they did not.

        An edge is reached by prompts just under, at and just over it. The ceiling is reached by a
        prompt whose output ends at it.
        """
        ceiling = self.ceiling
        reached, unreached = [], []
        for edge in edges:
            if {edge.tokens - 1, edge.tokens, edge.tokens + 1} <= set(lengths):
                reached.append(edge)
            # A window as long as the model's positions is no edge.
            elif ceiling is None or edge.tokens != ceiling.tokens:
                unreached.append(edge)
        if ceiling:
            falls_short = max(lengths, default=0) + _STEPS + 1 < ceiling.tokens
            (unreached if falls_short else reached).append(ceiling)
        return reached, unreached

    def _missed_edges(self, info: EngineInfo, edges: Sequence[Limit], longest: int) -> str | None:
        """Return a message if the `longest` prompt is short of an edge that the engine can cross.

        Such an edge must be tested, since the engine's users will cross it. Otherwise return None.
        """
        room = self.ceiling.tokens if self.ceiling else math.inf
        needed_lengths = {}
        for edge in edges:
            needed = edge.tokens + 1 + _STEPS
            is_beyond_prompts = edge.must_cross and edge.tokens >= longest
            if is_beyond_prompts and needed < room and has_room(info, needed):
                needed_lengths[edge] = needed
        if not needed_lengths:
            return None
        return (
            f"prompts stop at {longest} tokens, short of {_listed(list(needed_lengths))}; "
            f"set max_length to {max(needed_lengths.values())} or more"
        )

    def _unplanned_edges(self, info: EngineInfo, lengths: Sequence[int]) -> list[Limit]:
        """Return the loaded engine's edges that its options did not state, so no prompt tests."""
        unplanned = []
        tested = [edge.tokens for edge in self.edges if edge.tokens in lengths]
        if not any(tokens % info.tokens_per_block == 0 for tokens in tested):
            unplanned.append(Limit("the engine's own cache block", info.tokens_per_block))
        chunk = info.settings.get("max_num_tokens")
        is_planned = any(edge.tokens == chunk for edge in self.edges)
        if info.settings.get("enable_chunked_prefill") and type(chunk) is int and not is_planned:
            unplanned.append(Limit("the unstated max_num_tokens", chunk, must_cross=True))
        return unplanned

    def _advice(self, info: EngineInfo) -> str:
        """Return a sentence that says what kept the prompts from being longer."""
        if not all(has_room(info, item.total) for item in self.items):
            return "Give the engine a longer context"
        end = Limit("the setting max_length", self.max_length)
        if self.ceiling and self.ceiling.tokens <= self.max_length:
            end = self.ceiling
        return f"Lengths come from the options, and end at {end}"


def _listed(limits: Sequence[Limit]) -> str:
    """Return the limits' names and lengths, joined by commas, or "no limit" if there are none."""
    return ", ".join(map(str, limits)) or "no limit"


def from_config(*, max_length: int | None = None, decode: int = DECODE) -> list[Task]:
    """Return the `long` suite's tasks: long prompts, and an unbroken decode of `decode` steps.

    `max_length` caps each request, in tokens; None means 32,768. A `decode` of 0 omits that task.
    """
    check.whole("decode", decode)
    if max_length is None:
        max_length = MAX_LENGTH
    tasks: list[Task] = [Long(max_length)]
    if decode:
        tasks.append(UnbrokenDecode(decode, max_length))
    return tasks
