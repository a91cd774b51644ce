"""The `long` workload: prompts just under, at and over each limit of the model and options."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from ...core import validation as check
from ...core.errors import ConfigError
from ...core.llm import EngineInfo
from ...core.validation import Checked
from ..drift.driver import Coverage, Runs, Stage
from ..drift.steps import ratio
from ..task import Context, JudgeInputs, Task, at_least
from . import length_boundaries
from .filler import Item, Workload
from .length_boundaries import Limit
from .unbroken import UnbrokenDecode

MAX_LENGTH = 32768
# The first release's, whose references still serve.
_EARLIER_LENGTH = 4608
DECODE = 512
_STEPS = 24
# The first crosses the limit in the midst of decoding.
_AROUND = (-8, -1, 0, 1)
_LEAST_LENGTH = 4 * _STEPS


@dataclass(eq=False)
class Long(Workload, Checked):
    name = "long"
    probed = of_length = True

    max_length: Annotated[int, at_least(_LEAST_LENGTH)] = MAX_LENGTH

    def prepare(self, context: Context) -> None:
        self.edges = length_boundaries.edges(context.deployment)
        self.ceiling = length_boundaries.ceiling(context.deployment)
        room = length_boundaries.room(context.deployment, self.max_length)
        if room < _LEAST_LENGTH:
            raise ConfigError(
                f"{self.ceiling} leaves no room for long prompts; raise it, or leave the long "
                "suite out"
            )
        longest = room - _STEPS
        lengths = {edge.tokens + offset for edge in self.edges for offset in _AROUND}
        lengths |= {longest // 4, longest // 2, longest * 3 // 4, longest}
        self.items = [Item(f"long {n}", n, _STEPS) for n in sorted(lengths) if 0 < n <= longest]

    def stages(self, info: EngineInfo, inputs: JudgeInputs) -> list[Stage]:
        return [Stage("limits", [range(len(self.items))])]

    def coverage(self, info: EngineInfo, runs: Runs, inputs: JudgeInputs) -> Coverage:
        pairs = zip(self.items, runs["limits"].requests, strict=True)
        ran = {item.length: request.steps for item, request in pairs if request.steps}
        lengths = list(ran)
        edges = [*self.edges, *self._found_late(info, lengths)]
        if not info.block_size_known:
            edges = [edge for edge in edges if edge.matters]
        crossed = [e for e in edges if {e.tokens - 1, e.tokens, e.tokens + 1} <= set(lengths)]
        top = self.ceiling
        # A window as long as the model's positions is no edge.
        unreached = [e for e in edges if e not in crossed and not (top and e.tokens == top.tokens)]
        if top and max(lengths, default=0) + _STEPS + 1 < top.tokens:
            unreached.append(top)
        elif top:
            crossed.append(top)
        furthest = max((length + len(steps) for length, steps in ran.items()), default=0)
        notes = [f"compared up to position {furthest}; reached {_listed(crossed)}"]
        if unreached:
            notes.append(f"Not reached: {_listed(unreached)}. {self._advice(info)}")
        counted = {length: [step for step in steps if step.counts] for length, steps in ran.items()}
        each = [f"{length} {ratio(steps):.1f}x" for length, steps in counted.items() if steps]
        notes += [f"by prompt length: {', '.join(each)}"] if each else []
        none = None if crossed else f"no limit was reached. {self._advice(info)}"
        return Coverage(notes, self._short_of(info, edges, max(lengths, default=0)) or none)

    def _short_of(self, info: EngineInfo, edges: Sequence[Limit], longest: int) -> str | None:
        """An edge that the engine has room to cross must be crossed, for its users will."""
        needed = {e: e.tokens + 1 + _STEPS for e in edges if e.matters and e.tokens >= longest}
        room = self.ceiling.tokens if self.ceiling else math.inf
        missed = [e for e, n in needed.items() if n < room and length_boundaries.fits(info, n)]
        if not missed:
            return None
        advice = f"set max_length to {max(map(needed.__getitem__, missed))} or more"
        return f"prompts stop at {longest} tokens, short of {_listed(missed)}; {advice}"

    def _found_late(self, info: EngineInfo, lengths: Sequence[int]) -> list[Limit]:
        """Edges that the options did not state, so that no prompt was made for them."""
        found = []
        planned = [edge.tokens for edge in self.edges if edge.tokens in lengths]
        if all(tokens % info.tokens_per_block for tokens in planned):
            found.append(Limit("the engine's own cache block", info.tokens_per_block))
        chunk = info.settings.get("max_num_tokens")
        known = {edge.tokens for edge in self.edges}
        if info.settings.get("enable_chunked_prefill") and type(chunk) is int:
            found += [] if chunk in known else [Limit("the unstated max_num_tokens", chunk, True)]
        return found

    def _advice(self, info: EngineInfo) -> str:
        if not all(length_boundaries.fits(info, item.total) for item in self.items):
            return "Give the engine a longer context"
        bounded = self.ceiling and self.ceiling.tokens <= self.max_length
        end = self.ceiling if bounded else Limit("the setting max_length", self.max_length)
        return f"Lengths come from the options, and end at {end}"


def _listed(found: Sequence[Limit]) -> str:
    return ", ".join(map(str, found)) or "no limit"


def from_config(*, max_length: int | None = None, decode: int = DECODE) -> list[Task]:
    check.whole("decode", decode)
    most = MAX_LENGTH if max_length is None else max_length
    tasks: list[Task] = [Long(most), *([UnbrokenDecode(decode, most)] if decode else [])]
    if max_length is None:
        notice = f"its reference ends at {_EARLIER_LENGTH:,} tokens; to go on, set max_length"
        earlier = from_config(max_length=_EARLIER_LENGTH, decode=decode)
        for task, old in zip(tasks, earlier, strict=True):
            task.earlier, old.notices = old, [notice]
    return tasks
