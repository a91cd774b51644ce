"""The `long` workload: prompts just under, at and over each limit of the model and options."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path

from ...core import validation as check
from ...core.errors import ConfigError
from ...core.llm import EngineInfo
from ...core.verdict import Verdict
from ...gates.distance import EPSILON
from ..anchoring import Walk
from ..task import Context, Task
from . import length_boundaries
from .filler import Filler, Item
from .length_boundaries import Limit
from .staged import Reach, Stage, Workload
from .unbroken import UnbrokenDecode

# Past 4,096, where many models have their window or their original length.
MAX_LENGTH = 4608
DECODE = 512
_STEPS = 24
# The first crosses the limit in the midst of decoding.
_AROUND = (-8, -1, 0, 1)
_LEAST_LENGTH = 4 * _STEPS


class Long(Workload):
    name = "long"

    def __init__(self, max_length: int = MAX_LENGTH) -> None:
        check.whole("max_length", max_length, _LEAST_LENGTH)
        self.max_length = max_length
        self.edges: Sequence[Limit] = ()
        self.ceiling: Limit | None = None

    def bind(self, context: Context) -> Long:
        bound = copy.copy(self)
        bound.edges = length_boundaries.edges(context.deployment)
        bound.ceiling = length_boundaries.ceiling(context.deployment)
        room = length_boundaries.room(context.deployment, self.max_length)
        if room < _LEAST_LENGTH:
            raise ConfigError(
                f"{bound.ceiling} leaves no room for long prompts; raise it, or leave the long "
                "suite out"
            )
        longest = room - _STEPS
        lengths = {edge.tokens + offset for edge in bound.edges for offset in _AROUND}
        lengths |= {longest // 4, longest // 2, longest * 3 // 4, longest}
        bound.items = [Item(f"long {n}", n, _STEPS) for n in sorted(lengths) if 0 < n <= longest]
        return bound

    def stages(self, info: EngineInfo, text: Filler) -> list[Stage]:
        return [Stage("limits", range(len(self.items)))]

    def reach(self, info: EngineInfo, walks: Mapping[str, Sequence[Walk]], first: Verdict) -> Reach:
        pairs = zip(self.items, walks["limits"], strict=True)
        ran = [(item.length, len(walk.seen)) for item, walk in pairs if walk.seen]
        lengths = [length for length, _ in ran]
        furthest = max(map(sum, ran), default=0)
        edges = [*self.edges, *self._found_late(info, lengths)]
        crossed = [e for e in edges if {e.tokens - 1, e.tokens, e.tokens + 1} <= set(lengths)]
        top = self.ceiling
        # A window as long as the model's positions is no edge.
        unreached = [e for e in edges if e not in crossed and not (top and e.tokens == top.tokens)]
        if top and max(lengths, default=0) + _STEPS + 1 < top.tokens:
            unreached.append(top)
        elif top:
            crossed.append(top)
        notes = [f"compared up to position {furthest}; reached {_listed(crossed)}"]
        if unreached:
            notes.append(f"Not reached: {_listed(unreached)}. {self._advice(info)}")
        figures = first.data.get("requests", ())
        if len(figures) == len(lengths) > 0:
            ratios = [(drift + EPSILON) / (floor + EPSILON) for drift, floor in figures]
            each = (f"{n} {ratio:.1f}x" for n, ratio in zip(lengths, ratios, strict=True))
            notes.append(f"by prompt length: {', '.join(each)}")
        return Reach(notes, None if crossed else f"no limit was reached. {self._advice(info)}")

    def _found_late(self, info: EngineInfo, lengths: Sequence[int]) -> list[Limit]:
        """Edges that the options did not state, so that no prompt was made for them."""
        found = []
        if all(
            edge.tokens % info.tokens_per_block for edge in self.edges if edge.tokens in lengths
        ):
            found.append(Limit("the engine's own cache block", info.tokens_per_block))
        chunk = info.settings.get("max_num_tokens")
        known = {edge.tokens for edge in self.edges}
        if info.settings.get("enable_chunked_prefill") and type(chunk) is int:
            found += [] if chunk in known else [Limit("the unstated max_num_tokens", chunk)]
        return found

    def _advice(self, info: EngineInfo) -> str:
        if not all(length_boundaries.fits(info, item.total) for item in self.items):
            return "Give the engine a longer context"
        if self.ceiling and self.ceiling.tokens <= self.max_length:
            return f"Lengths come from the options, and end at {self.ceiling}"
        return (
            f"Lengths come from the options, and end at the setting max_length ({self.max_length})"
        )


def _listed(found: Sequence[Limit]) -> str:
    return ", ".join(map(str, found)) or "no limit"


def from_config(base: Path, *, max_length: int = MAX_LENGTH, decode: int = DECODE) -> list[Task]:
    check.whole("decode", decode)
    return [Long(max_length), *([UnbrokenDecode(decode, max_length)] if decode else [])]
